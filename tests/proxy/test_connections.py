"""Silent clients, too many clients, and a log that nobody reads."""

import asyncio
import json
import logging
import os
import sys

import pytest

from sluicegate.server import connections
from sluicegate.telemetry import logs
from support.proxy import Result, eventually
from support.sockets import request_bytes, send_raw, settled

HALF_A_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: proxy\r\n"
PROBE = b"GET /livez HTTP/1.1\r\nHost: proxy\r\n\r\n"


@pytest.mark.parametrize("sent", [b"", HALF_A_HEAD, PROBE + HALF_A_HEAD], ids=["nothing", "half", "second"])
async def test_a_connection_with_no_whole_request_is_dropped(start, cleanup, sent):
    _, proxy = await start(idle_timeout=0.2)
    reader, _ = await send_raw(proxy, cleanup, sent)
    assert (await asyncio.wait_for(reader.read(), 20)).count(b" 200 ") == sent.count(b"livez")


async def test_a_body_that_never_comes_times_out(start, cleanup):
    _, proxy = await start(idle_timeout=0.2)
    reader, _ = await send_raw(proxy, cleanup, request_bytes()[:-5])
    assert b" 408 " in await reader.readline()
    await settled(proxy)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_slow_steady_reader_gets_its_whole_reply(start, cleanup, stream):
    backend, proxy = await start(idle_timeout=1)
    backend.script = lambda _: ["word " * 1_200_000, "end"]
    reader, _ = await send_raw(proxy, cleanup, request_bytes(stream=stream, headers="Connection: close\r\n"))
    reply = bytearray()
    while piece := await reader.read(1 << 16):
        reply += piece
        await asyncio.sleep(0.03)
    assert reply.count(b"word ") >= 1_199_999 and b'"finish_reason":"stop"' in reply


async def test_malformed_http_is_refused_and_logs_no_error(start, cleanup, caplog):
    _, proxy = await start()
    reader, _ = await send_raw(proxy, cleanup, HALF_A_HEAD + b"Long: " + b"x" * 9000 + b"\r\n\r\n")
    assert b" 400 " in await reader.readline()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_a_slow_steady_upload_is_served_and_takes_no_stream_meanwhile(start, cleanup):
    _, proxy = await start(idle_timeout=1, max_streams=1)
    request = request_bytes()
    reader, writer = await send_raw(proxy, cleanup, request[:-30])
    await eventually(lambda: proxy.service.admission.active)
    assert (await proxy.chat()).content == "ok"
    for byte in request[-30:]:
        await asyncio.sleep(0.05)
        writer.write(bytes([byte]))
    assert b" 200 " in await reader.readline()


async def test_a_lack_of_descriptors_sheds_only_new_clients(start, cleanup, monkeypatch):
    backend, proxy = await start()
    monkeypatch.setattr(connections, "_sockets", lambda: 6)
    go_on, results = asyncio.Event(), [Result() for _ in range(3)]
    backend.say("Sunny", go_on, " today")
    streams = asyncio.gather(*(proxy.chat(into=one) for one in results))
    await eventually(lambda: all(one.content for one in results))
    reader, _ = await send_raw(proxy, cleanup, b"")
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert b" 503 " in head and json.loads(body)["error"]["code"] == "too_many_connections"
    go_on.set()
    assert [one.content for one in await streams] == ["Sunny today"] * 3
    assert await proxy.metric("connections_shed_total") == 1


async def test_silent_connections_make_room_for_one_that_speaks(start, cleanup, monkeypatch):
    _, proxy = await start()
    monkeypatch.setattr(connections, "_sockets", lambda: 6)
    monkeypatch.setattr(connections, "_SECONDS_TO_SPEAK", 0.01)
    silent = [await send_raw(proxy, cleanup, b"") for _ in range(3)]
    await asyncio.sleep(0.1)
    assert (await proxy.chat()).content == "ok"
    assert await silent[0][0].read() == b""


async def test_an_unread_log_loses_lines_and_counts_them(start, monkeypatch):
    _, proxy = await start()
    monkeypatch.setattr(logs, "MAX_BACKLOG_BYTES", 10_000)
    monkeypatch.setattr(logs, "dropped_lines", 0)
    monkeypatch.setattr(logging.root, "handlers", [])
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:  # noqa: PTH123
        with open(writing, "w") as stderr, monkeypatch.context() as patched:  # noqa: PTH123
            patched.setattr(sys, "__stderr__", stderr)
            with logs.never_blocking():
                for number in range(5000):
                    logging.getLogger("sluicegate.test").warning("line", extra={"fields": {"number": number}})
                dropped = await proxy.metric("log_lines_dropped_total")
                read = asyncio.get_running_loop().run_in_executor(None, pipe.readlines)
                await asyncio.sleep(0.1)
        lines = [json.loads(line) for line in await read]
    numbers = [line["number"] for line in lines if line["message"] == "line"]
    assert dropped > 0 and len(numbers) + dropped == 5000 and numbers == sorted(numbers)
    assert sum(line["lines"] for line in lines if line["message"] == "log lines were dropped") == dropped
