"""The backend's own routes, for clients that need no parsing."""

import asyncio
import json

import pytest
from aiohttp import web

from support.backend import RESET, STALL
from support.proxy import eventually
from support.sockets import request_bytes, send_raw, settled

TRACE = {"x-request-id": "abc", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}


async def echo(request):
    return web.Response(body=await request.read(), status=418, headers={"Set-Cookie": "backend=1"})


async def test_a_raw_client_streams_under_an_alias(start):
    backend, proxy = await start(kind="vllm", aliases=["best"])
    gate, body = asyncio.Event(), {"model": "best", "prompt": "Go", "stream": True}
    backend.say("<think>", gate, "Plan")
    async with proxy.http.post(proxy.url + "/v1/completions", json=body) as response:
        first = await response.content.readuntil(b"\n\n")
        gate.set()
        rest = await response.content.read()
    assert response.content_type == "text/event-stream"
    assert b'"text": "<"' in first and b'"text": "Plan"' in rest and rest.endswith(b"data: [DONE]\n\n")
    assert backend.asks[0].body == body | {"model": "test-model"}
    await settled(proxy, backend)


async def test_a_body_and_a_status_pass_unchanged(start):
    backend, proxy = await start(kind="vllm")
    backend.overrides["/v1/embeddings"] = echo
    body = b'{"model": "test-model",  "input": [1.0, "%b"]}' % (b"x" * 1_000_000)
    response = await proxy.http.post(proxy.url + "/v1/embeddings", data=body)
    assert (response.status, await response.read(), "Set-Cookie" in response.headers) == (418, body, False)


@pytest.mark.parametrize(
    ("allowed", "reached"),
    [
        ({}, {"/v1/completions", "/v1/embeddings"}),
        ({"passthrough": "/tokenize"}, {"/tokenize"}),
        ({"passthrough": "none"}, set()),
    ],
)
async def test_only_the_allowed_paths_are_exposed(start, cleanup, allowed, reached):
    backend, proxy = await start(**allowed)
    paths = ["/v1/completions", "/v1/embeddings", "/tokenize", "/slots", "/v1/completions/../../slots"]
    backend.overrides = dict.fromkeys(paths, echo)
    backend.paths.clear()
    for path in paths:
        reader, _ = await send_raw(proxy, cleanup, request_bytes(path))
        assert (await reader.readline()).split()[1] == (b"418" if path in reached else b"404")
        assert (await proxy.http.get(proxy.url + path)).status == (405 if path in reached else 404)
    assert set(backend.paths) - {"/props"} == reached


async def test_only_the_request_id_and_the_trace_are_forwarded(start):
    backend, proxy = await start(kind="vllm")
    headers = TRACE | {"Authorization": "Bearer mine", "Cookie": "a=1", "X-Conversation-Id": "7"}
    await proxy.chat(headers=headers)
    response = await proxy.http.post(proxy.url + "/v1/completions", json={"prompt": "Go"}, headers=headers)
    assert response.headers["X-Request-Id"] == "abc"
    own = ("host", "content-type", "content-length")
    sent = [
        {name.lower(): value for name, value in ask.headers.items() if name.lower() not in own}
        for ask in backend.asks
    ]
    assert sent == [TRACE] * 2


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{oops", b'{"a":' + b"[" * 300 + b"]" * 300 + b"}"], ids=range(4)
)
async def test_a_body_that_cannot_be_routed_is_refused(start, body):
    _, proxy = await start(kind="vllm")
    assert (await proxy.http.post(proxy.url + "/v1/completions", data=body)).status == 400


async def test_a_busy_replica_is_passed_over(start_backend, start_proxy):
    backends = [await start_backend("vllm") for _ in range(2)]
    proxy = await start_proxy(*backends)
    replies = [web.Response(status=429), ["ok"], web.Response(status=429), web.Response(status=429)]
    for backend in backends:
        backend.script = lambda ask: replies.pop(0)
    for status in (200, 429):
        assert (await proxy.http.post(proxy.url + "/v1/completions", json={"prompt": "Go"})).status == status
    await settled(proxy, *backends)


@pytest.mark.parametrize("fault", [RESET, STALL], ids=["reset", "stall"])
@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_a_cut_reply_breaks_the_connection(start, cleanup, fault, version):
    backend, proxy = await start(kind="vllm", idle_timeout=0.3)
    backend.say("Sunny", 0.01, fault)
    reader, _ = await send_raw(proxy, cleanup, request_bytes("/v1/completions", version, prompt="Go"))
    with pytest.raises(ConnectionResetError):
        await reader.read()
    await settled(proxy, backend)
    assert await proxy.metric("requests_total", api="passthrough", outcome="error") == 1


@pytest.mark.parametrize("before", ["", "Sunny"])
async def test_a_raw_client_that_leaves_frees_its_backend(start, cleanup, before):
    backend, proxy = await start(kind="vllm")
    backend.say(before, STALL)
    reader, writer = await send_raw(proxy, cleanup, request_bytes("/v1/completions", prompt="Go"))
    await (reader.readuntil(b"data:") if before else eventually(lambda: backend.open_streams))
    writer.close()
    await settled(proxy, backend)
    assert await proxy.metric("requests_total", api="passthrough", outcome="cancelled") == 1


async def test_a_replica_that_fails_is_passed_over(start_backend, start_proxy):
    backends = [await start_backend("vllm") for _ in range(2)]
    proxy = await start_proxy(*backends, passthrough=["/v1/completions"] * 2)
    replies = [web.Response(status=500), ["ok"]]
    for backend in backends:
        backend.script = lambda ask: replies.pop(0)
    assert (await proxy.http.post(proxy.url + "/v1/completions", json={"prompt": "Go"})).status == 200
    assert await proxy.metric("backend_failures_total", reason="backend_error") == 1


@pytest.mark.parametrize("indent", [None, 1])
async def test_a_prompt_of_very_many_ids_arrives_whole_under_the_models_own_name(start, indent):
    backend, proxy = await start(kind="vllm")
    backend.overrides["/v1/completions"] = echo
    ids = list(range(150_000))
    fields = {"prompt": [ids, [1.5, *ids, -2]], "suffix": f"{ids[:99]}, é", "stop": {"model": "inner"}}
    response = await proxy.http.post(proxy.url + "/v1/completions", data=json.dumps(fields, indent=indent))
    assert json.loads(await response.read()) == fields | {"model": "test-model"}
    response = await proxy.http.post(proxy.url + "/v1/completions", json={"prompt": [[]] * 200_000})
    assert response.status == 413


@pytest.mark.parametrize("flaw", [b",", b"1 2,", b"07,", b"\f1,"])
async def test_a_flaw_among_many_token_ids_is_refused_and_blames_no_backend(start, flaw):
    _, proxy = await start(kind="vllm")
    body = b'{"prompt": [' + b"1," * 100_000 + flaw + b"1," * 100_000 + b"1]}"
    response = await proxy.http.post(proxy.url + "/v1/completions", data=body)
    assert (response.status, (await response.json())["error"]["code"]) == (400, "invalid_json")
    assert await proxy.metric("backend_failures_total") == 0
