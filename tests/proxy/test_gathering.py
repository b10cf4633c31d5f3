"""A busy proxy reads its streams on a tick. The tick here is held back, so that no test depends on a time."""

import asyncio
import ssl
import time

import pytest
import trustme

from sluicegate.backends.transport import gathering
from support.backend import RESET, STALL, LlamaCpp
from support.proxy import THINKING_OFF, WEATHER, Result, eventually
from support.sockets import endless, request_bytes, send_raw, settled, until_still

INTERVAL = 0.01
WARM_UP = ["a", 3 * INTERVAL, "b"]  # a stream is gathered once it is an interval old


@pytest.fixture
async def ticks(monkeypatch):
    """The proxy is busy, and its ticks come only when the test lets them."""
    due = []
    monkeypatch.setattr(gathering.Gatherer, "is_busy", lambda *_: True)
    monkeypatch.setattr(gathering.Gatherer, "_schedule", lambda gatherer: due.append(gatherer._tick))
    return due


async def ticking(ticks, until):
    async def has_happened():
        for tick in [ticks.pop() for _ in ticks[:]]:
            tick()
        return until()

    await eventually(has_happened)


async def gathered_reply(backend, proxy, *later, **fields):
    """A reply whose later steps have been sent by the backend, and not read."""
    gate, result = asyncio.Event(), Result()
    backend.script = lambda _: [*WARM_UP, gate, *later]
    reading = asyncio.create_task(proxy.chat(into=result, **fields))
    await eventually(lambda: result.content == "ab")
    gate.set()
    await asyncio.sleep(0.05)
    return reading, result


def test_the_process_is_busy_from_a_thousand_tokens_a_second():
    gatherer = gathering.Gatherer(None)
    start = gathering.monotonic()
    rates = [900, 1100, 800, 600, 900]
    assert [gatherer.is_busy(rate, start + second) for second, rate in enumerate(rates, 1)] == [
        *(False, True, True, False, False)
    ]


@pytest.mark.parametrize("with_tls", [False, True])
async def test_tokens_wait_for_the_tick_and_nothing_else_does(
    start_proxy, cleanup, tmp_path, ticks, with_tls
):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    backend = await LlamaCpp().start(ssl_context=context if with_tls else None)
    cleanup.push_async_callback(backend.stop)
    url = backend.url.replace("http", "https") if with_tls else backend.url
    proxy = await start_proxy(url, stream_interval=INTERVAL, backend_ca_file=tmp_path / "ca.pem")
    reading, result = await gathered_reply(backend, proxy, "c", "d")

    backend.script = lambda _: ["New", STALL]
    other = Result()
    leaving = asyncio.create_task(proxy.chat(into=other))
    await eventually(lambda: other.content == "New")
    leaving.cancel()
    await eventually(lambda: backend.open_streams == 0)
    assert await proxy.is_ready() and result.content == "ab"

    await ticking(ticks, reading.done)
    assert result == Result("", "abcd", [], "stop")
    backend.say("ok")
    assert (await proxy.chat()).content == "ok"  # on the connection that was gathered
    await settled(proxy, backend)


async def test_a_tick_serves_every_group_of_streams(start, ticks, monkeypatch):
    monkeypatch.setattr(gathering, "_GROUP_SIZE", 2)
    backend, proxy = await start(stream_interval=INTERVAL)
    replies = [await gathered_reply(backend, proxy, str(number)) for number in range(5)]
    replies.pop(2)[0].cancel()
    assert [result.content for _, result in replies] == ["ab"] * 4
    ticks.pop()()
    assert [(await reading).content for reading, _ in replies] == ["ab0", "ab1", "ab3", "ab4"]
    await settled(proxy, backend)


async def test_an_interval_of_zero_gathers_nothing(start, ticks):
    backend, proxy = await start(stream_interval=0)
    reading, _ = await gathered_reply(backend, proxy, "c")
    assert ((await reading).content, ticks) == ("abc", [])


async def test_a_client_that_leaves_a_gathered_stream_frees_it_at_once(start, ticks):
    backend, proxy = await start(stream_interval=INTERVAL)
    reading, _ = await gathered_reply(backend, proxy, "c", STALL)
    assert ticks
    reading.cancel()
    await settled(proxy, backend)


async def test_a_gathered_stream_that_breaks_loses_no_token(start, ticks):
    backend, proxy = await start(stream_interval=INTERVAL)
    reading, result = await gathered_reply(backend, proxy, "c", RESET)
    await ticking(ticks, reading.done)
    assert (result.content, result.error["code"]) == ("abc", "backend_disconnected")


async def test_a_hold_that_waits_for_a_tick_is_measured_without_that_wait(start, ticks):
    backend, proxy = await start(stream_interval=1)
    gate, result = asyncio.Event(), Result()
    backend.script = lambda _: ["a", 1.1, "b <tool", gate, "s"]
    reading = asyncio.create_task(proxy.chat(into=result, tools=[WEATHER]))
    await eventually(lambda: result.content.startswith("ab"))
    began = time.monotonic()
    gate.set()
    await asyncio.sleep(0.3)
    assert "<" not in result.content
    await ticking(ticks, reading.done)
    assert result.content == "ab <tools"
    assert await proxy.metric("hold_duration_seconds_count") == 1
    assert await proxy.metric("hold_duration_seconds_sum") < time.monotonic() - began - 0.25


async def test_a_held_reply_never_waits_for_a_tick(start, ticks):
    backend, proxy = await start("always_thinks", stream_interval=INTERVAL)
    backend.script = lambda _: [*WARM_UP, 3 * INTERVAL, "c"]
    assert ((await proxy.chat(**THINKING_OFF)).content, ticks) == ("abc", [])


async def test_a_client_that_is_behind_still_holds_back_its_backend(start, cleanup, monkeypatch):
    monkeypatch.setattr(gathering.Gatherer, "is_busy", lambda *_: True)
    backend, proxy = await start(stream_interval=INTERVAL)
    backend.script = lambda ask: (step for part in ([*WARM_UP, 3 * INTERVAL], endless(ask)) for step in part)
    reader, _ = await send_raw(proxy, cleanup, request_bytes())
    await until_still(lambda: backend.tokens_sent)
    stalled_at = backend.tokens_sent
    while backend.tokens_sent == stalled_at:
        assert await reader.read(1 << 20)
