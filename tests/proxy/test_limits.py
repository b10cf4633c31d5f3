"""Each limit refuses what is past it, and lets by what coding agents send."""

import asyncio
import gc
import gzip
import json
import tracemalloc
import zlib
from compression import zstd

import pytest

from sluicegate.core.memory import MAX_VALUES
from sluicegate.protocols.base import MAX_CHOICES, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS, MAX_TOOLS
from support.backend import ERROR_FRAME, STALL, Ask
from support.proxy import QUESTION, THINKING_OFF, eventually, tool
from support.sockets import endless, request_bytes, send_raw, settled


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


async def test_an_agents_large_request_is_served(start_backend, start_proxy):
    backend = await start_backend("vllm", context=10_000_000)
    proxy = await start_proxy(backend)
    tools = [tool(f"tool_{number}", path="string", rows=nested(10)) for number in range(500)]
    table = '1,"a\\",[{}],' * MAX_VALUES  # inside a string, these are no values
    result = await proxy.chat(messages=[{"role": "user", "content": table}], tools=tools)
    assert (result.content, table in backend.asks[0].prompt) == ("ok", True)


async def test_a_body_past_the_limit_is_refused_however_it_comes(start, cleanup):
    _, proxy = await start(max_body_bytes=10_000)
    body = json.dumps({"messages": [{"role": "user", "content": "x" * 20_000}]}).encode()

    async def chunks():
        yield body

    for path in ("/v1/chat/completions", "/v1/completions"):
        for data, headers in (
            (body, {}),
            (chunks(), {}),
            (gzip.compress(body), {"Content-Encoding": "gzip"}),
        ):
            response = await proxy.http.post(proxy.url + path, data=data, headers=headers)
            assert (response.status, (await response.json())["error"]["code"]) == (413, "request_too_large")
    reader, _ = await send_raw(proxy, cleanup, request_bytes(user="x" * 20_000)[:200])
    assert b" 413 " in await reader.readline()  # with no wait for the rest
    await settled(proxy)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_a_body_of_many_blocks_arrives_whole(start_backend, start_proxy, monkeypatch, encoding):
    monkeypatch.setattr("sluicegate.server.body._BLOCK_BYTES", 1000)
    proxy = await start_proxy(backend := await start_backend(context=10_000_000))
    text = " ".join(map(str, range(100_000)))
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    data, headers = gzip.compress(body) if encoding == "gzip" else body, {"Content-Encoding": encoding}
    assert (await proxy.http.post(proxy.url + "/v1/chat/completions", data=data, headers=headers)).ok
    assert text in backend.asks[0].prompt


async def test_a_packed_body_is_read_or_refused_with_the_reason(start):
    _, proxy = await start()
    body = json.dumps({"messages": QUESTION}).encode()
    for encoding, data, status in [
        ("gzip", gzip.compress(body), 200),
        ("deflate", zlib.compress(body), 200),
        ("zstd", zstd.compress(body[:9]) + zstd.compress(body[9:]), 200),
        ("zstd", zstd.compress(body)[:-3], 400),
        ("gzip", gzip.compress(body)[:-8], 400),
        ("gzip", body, 400),
        ("br", body, 415),
    ]:
        headers = {"Content-Encoding": encoding}
        assert (
            await proxy.http.post(proxy.url + "/v1/chat/completions", data=data, headers=headers)
        ).status == status


@pytest.mark.parametrize(
    ("fields", "status"), [({}, 200), ({"n": 0}, 400), ({"tool_choice": "required"}, 400)]
)
async def test_a_large_request_is_freed_without_the_garbage_collector(start, cleanup, fields, status):
    backend, proxy = await start()
    backend.ask = lambda *_: Ask({}, {}, [0], "", None, None, None)
    body = request_bytes(messages=[{"role": "user", "content": "x" * 1_000_000}], stream=False, **fields)
    reader, writer = await send_raw(proxy, cleanup, b"")
    cleanup.callback(gc.enable)
    cleanup.callback(tracemalloc.stop)
    gc.disable()
    tracemalloc.start()
    for _ in range(12):
        writer.write(body)
        assert b" %d " % status in await reader.readuntil(b"\r\n\r\n")
    assert tracemalloc.get_traced_memory()[0] < 8_000_000


@pytest.mark.parametrize("fields", [{}, {"n": 3}, {"tool_choice": "required"}], ids=str)
@pytest.mark.parametrize("script", [["ok"], [ERROR_FRAME]], ids=["served", "failed"])
async def test_tools_are_freed_without_the_garbage_collector(start, cleanup, script, fields):
    backend, proxy = await start()
    backend.ask, backend.script = lambda *_: Ask({}, {}, [0], "", None, None, None), lambda _: script
    cleanup.callback(gc.enable)
    gc.collect()
    gc.disable()
    await proxy.chat(tools=[tool(f"tool_{number}", unusual="string") for number in range(2000)], **fields)
    await settled(proxy, backend)
    assert sum(type(one) is dict and "unusual" in one for one in gc.get_objects()) < 10


async def test_values_are_counted_exactly_wherever_strings_and_escapes_fall(start):
    backend, proxy = await start()
    backend.ask = lambda *_: Ask({}, {}, [0], "", None, None, None)
    for padding in range(3):
        text = json.dumps("x" * padding + '\\",' * 200_000 + "\\")
        for values, status in ((MAX_VALUES - 20, 200), (MAX_VALUES, 413)):
            message = f'{{"role": "user", "content": {text}, "extra": {[0] * values}}}'
            data = f'{{"messages": [{message}], "model": "test-model"}}'
            response = await proxy.http.post(proxy.url + "/v1/chat/completions", data=data)
            assert response.status == status


@pytest.mark.parametrize("ensure_ascii", [True, False])
async def test_only_one_long_text_with_an_emoji_is_past_that_limit(start, monkeypatch, ensure_ascii):
    monkeypatch.setattr("sluicegate.server.json_limits.MAX_WIDE_TEXT_BYTES", 500_000)
    backend, proxy = await start()
    backend.ask = lambda *_: Ask({}, {}, [0], "", None, None, None)
    half = 'say "hello" ' * 30_000
    for texts, status in [
        ([half * 2 + "🙂"], 413),
        (["🙂" + half * 2], 413),
        (["🙂", half * 2, "🙂"], 200),
        ([half + "🙂", "🙂" + half], 200),
    ]:
        messages = [{"role": "user", "content": text} for text in texts]
        data = json.dumps({"messages": messages}, ensure_ascii=ensure_ascii).encode()
        assert (await proxy.http.post(proxy.url + "/v1/chat/completions", data=data)).status == status


async def test_a_prompt_past_the_limit_is_refused(start):
    _, proxy = await start(max_prompt_characters=50_000)
    for size, status in ((49_000, 200), (51_000, 413)):
        assert (await proxy.chat(messages=[{"role": "user", "content": "x" * size}])).status == status


async def test_requests_past_a_limit_never_reach_the_backend(start):
    backend, proxy = await start()
    for fields, status in [
        ({"n": MAX_CHOICES + 1}, 400),
        ({"stop": [f"s{number}" for number in range(MAX_STOP_STRINGS + 1)]}, 400),
        ({"stop": "s" * (MAX_STOP_CHARACTERS + 1)}, 400),
        ({"tools": [tool(f"t{number}") for number in range(MAX_TOOLS + 1)]}, 400),
        ({"tools": [tool("deep", rows=nested(70))]}, 400),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(70)}}}, 400),
        ({"chat_template_kwargs": nested(70)}, 400),
        ({"messages": [0] * (MAX_VALUES + 1)}, 413),
        ({"messages": [""] * (MAX_VALUES * 3)}, 413),
    ]:
        assert (await proxy.chat(**fields)).status == status, list(fields)
    assert (await proxy.http.post(proxy.url + "/v1/chat/completions", data=b"[" * 100_000)).status == 400
    assert not backend.asks
    stops = [f"{number:032}" for number in range(MAX_STOP_STRINGS)]
    assert (await proxy.chat(n=MAX_CHOICES, stop=stops)).content == "ok"
    await settled(proxy, backend)


@pytest.mark.parametrize("stream", [True, False])
async def test_withheld_text_is_bounded_and_not_lost(start, stream):
    backend, proxy = await start("always_thinks", max_withheld_bytes=25_000)
    backend.script = endless
    result = await proxy.chat(stream=stream, **THINKING_OFF)
    assert (result.content, result.error["code"]) == ("", "withheld_too_large")
    assert result.error["withheld_text"].split() == ["word"] * 6000
    await settled(proxy, backend)


async def test_a_frame_may_be_far_longer_than_a_read(start):
    backend, proxy = await start()
    backend.script = lambda ask: ["é" * 500_000]
    assert (await proxy.chat()).content == "é" * 500_000


async def test_streams_past_the_limit_are_told_to_retry(start):
    backend, proxy = await start(max_streams=3)
    assert (await proxy.chat(n=4)).status == 400  # no retry could succeed
    backend.say(STALL)
    waiting = [asyncio.create_task(proxy.chat(n=2))]
    await eventually(lambda: backend.open_streams == 2)
    assert (await proxy.chat(n=2)).error["code"] == "too_many_streams"
    waiting.append(asyncio.create_task(proxy.chat(stream=False)))
    await eventually(lambda: backend.open_streams == 3)
    for path in ("/v1/chat/completions", "/v1/completions"):
        response = await proxy.http.post(proxy.url + path, json={"messages": QUESTION})
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert await proxy.is_ready()
    for task in waiting:
        task.cancel()
    await settled(proxy, backend)
    backend.say("ok")
    assert (await proxy.chat(n=3)).content == "ok"


async def test_bodies_past_the_total_are_told_to_retry(start):
    backend, proxy = await start(max_total_body_bytes=10_000)
    backend.say(STALL)

    def asking(size):
        return {"messages": [{"role": "user", "content": "x" * size}]}

    waiting = asyncio.create_task(proxy.chat(**asking(6000)))
    await eventually(lambda: backend.open_streams)
    backend.say("ok")
    packed = {
        "data": gzip.compress(json.dumps(asking(6000)).encode()),
        "headers": {"Content-Encoding": "gzip"},
    }
    for path in ("/v1/chat/completions", "/v1/completions"):
        for body in ({"json": asking(6000)}, packed):
            response = await proxy.http.post(proxy.url + path, **body)
            assert (response.status, (await response.json())["error"]["code"]) == (429, "too_many_bytes")
    assert (await proxy.chat(**asking(3000))).content == "ok"
    waiting.cancel()
    await settled(proxy, backend)
    assert (await proxy.chat(**asking(20_000))).content == "ok"
