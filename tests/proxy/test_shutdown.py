"""SIGTERM, sent to the real program."""

import asyncio
import json
import sys

import aiohttp
import pytest

from support.backend import STALL
from support.proxy import THINKING_OFF, Proxy, Result, eventually

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")


@pytest.fixture
def start_program(start_backend, cleanup):
    async def start(grace):
        backend = await start_backend(template="always_thinks")
        flags = ["--backend", backend.url, "--port", "0", "--shutdown-grace", str(grace)]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "sluicegate", "serve", *flags, stderr=asyncio.subprocess.PIPE
        )
        cleanup.push_async_callback(process.wait)
        cleanup.callback(lambda: process.returncode is None and process.kill())
        while "url" not in (line := json.loads(await process.stderr.readline())):
            pass
        proxy = Proxy(line["url"], await cleanup.enter_async_context(aiohttp.ClientSession()))
        await eventually(proxy.is_ready, 30)
        return backend, proxy, process

    return start


async def begin_draining(proxy, process):
    async def is_draining():
        return not await proxy.is_ready()

    process.terminate()
    await eventually(is_draining)


async def log_at_exit(process):
    _, log = await asyncio.wait_for(process.communicate(), 30)
    assert process.returncode == 0
    return [json.loads(line) for line in log.splitlines()]


async def test_replies_finish_and_new_requests_are_turned_away(start_program):
    backend, proxy, process = await start_program(grace=600)
    gate = asyncio.Event()
    backend.say("Plan</think>Sun", gate, "ny")
    replies = asyncio.gather(proxy.chat(), proxy.chat(stream=False))
    await eventually(lambda: backend.open_streams == 2)
    await begin_draining(proxy, process)
    late = await proxy.chat()
    assert (late.status, late.error["code"]) == (503, "shutting_down")
    assert (await proxy.http.get(proxy.url + "/livez")).status == 200
    gate.set()
    assert await replies == [Result("Plan", "Sunny", [], "stop")] * 2
    assert [line["outcome"] for line in await log_at_exit(process) if "outcome" in line] == [
        "error",
        "stop",
        "stop",
    ]


async def test_replies_that_outlast_the_grace_end_with_an_error(start_program):
    backend, proxy, process = await start_program(grace=0.1)
    backend.say("Plan", STALL)
    replies = asyncio.gather(proxy.chat(), proxy.chat(**THINKING_OFF), proxy.chat(stream=False))

    async def have_begun():
        return await proxy.metric("backend_first_token_seconds_count") == 3

    await eventually(have_begun)
    process.terminate()
    streamed, held, whole = await replies
    assert [(one.status, one.error["code"]) for one in (streamed, whole)] == [
        (200, "shutting_down"),
        (503, "shutting_down"),
    ]
    assert (streamed.reasoning, held.content, held.error["withheld_text"]) == ("Plan", "", "Plan")
    assert {line["level"] for line in await log_at_exit(process)} == {"info"}
    await eventually(lambda: not backend.open_streams)


async def test_a_second_signal_does_not_wait(start_program):
    backend, proxy, process = await start_program(grace=600)
    backend.say("Plan", STALL)
    reply = asyncio.create_task(proxy.chat())
    await eventually(lambda: backend.open_streams)
    await begin_draining(proxy, process)
    process.terminate()
    await log_at_exit(process)
    with pytest.raises(aiohttp.ClientError):
        await reply
