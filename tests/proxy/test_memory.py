"""Admission counts what requests hold, and keeps it within `max_memory_bytes`."""

import asyncio
import gc
import json
import tracemalloc
from collections import Counter

import pytest

from sluicegate.core.request import Chat
from sluicegate.core.settings.limits import OWN_MEMORY_BYTES
from support.backend import RESET, STALL, Ask
from support.backend.base import TEMPLATES
from support.proxy import Result, eventually, tool
from support.sockets import endless, request_bytes, send_raw, settled

MB = 1_000_000


def with_room(size):
    return {"max_memory_bytes": OWN_MEMORY_BYTES + size}


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


def forget_prompts(backend):
    backend.ask = lambda *_: Ask({}, {}, [0], "", None, None, None)


def charged(proxy):
    return proxy.metric("limit_use", resource="memory_bytes")


@pytest.mark.parametrize(
    "fields",
    [
        saying("lorem ipsum " * 100_000 + "🙂"),
        saying("lorem ipsum " * 100_000) | {"n": 16},
        {"messages": [{"role": "user", "content": "Go on."}] * 15_000},
        {"tools": [tool(f"tool_{number}", path="string", line="integer") for number in range(1000)], "n": 8},
        {"tools": [tool("one", rows={"examples": [{}] * 20_000})]},
        {"chat_template_kwargs": {"unused": [[]] * 20_000}},
    ],
    ids=["wide", "choices", "messages", "tools", "values", "variables"],
)
async def test_the_charge_is_near_what_a_replying_request_really_holds(start, cleanup, fields):
    backend, proxy = await start()
    await proxy.chat(tools=[tool("first")])  # which loads what every request needs
    arrived = []

    async def keep_nothing(request):
        while await request.content.readany():
            pass
        arrived.append(True)
        await asyncio.Event().wait()

    backend.overrides["/completion"] = keep_nothing
    request = request_bytes(**fields)
    cleanup.callback(tracemalloc.stop)
    tracemalloc.start()
    await send_raw(proxy, cleanup, request)
    await eventually(lambda: len(arrived) == fields.get("n", 1), 60)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.7 * held < await charged(proxy) < 5 * held


async def test_requests_past_the_bound_are_told_to_retry_and_one_too_large_is_not(start):
    backend, proxy = await start(**with_room(3 * MB))
    forget_prompts(backend)
    backend.say("Hi", STALL)
    waiting = []
    while not (waiting and waiting[-1].done()):
        waiting.append(asyncio.create_task(proxy.chat(**saying("x" * 200_000))))
        await eventually(lambda: backend.open_streams == len(waiting) or waiting[-1].done())
    refused = waiting.pop().result()
    assert (refused.status, refused.error["code"]) == (429, "too_many_bytes")
    assert 8 <= len(waiting) <= 14  # a prompt is kept once, and its body and history not at all
    for task in waiting:
        task.cancel()
    await settled(proxy, backend)
    assert await charged(proxy) == 0
    backend.say("ok")
    assert (await proxy.chat(**saying("x" * 200_000))).content == "ok"
    assert (await proxy.chat(**saying("x" * 2 * MB))).status == 413


async def test_large_requests_leave_room_for_ordinary_ones(start, cleanup):
    _, proxy = await start(**with_room(20 * MB))
    unfinished = request_bytes(**saying("x" * 7_400_000))[:-1]
    for _ in range(2):
        await send_raw(proxy, cleanup, unfinished)

    async def has_arrived():
        return await charged(proxy) > 14_800_000

    await eventually(has_arrived)
    assert (await proxy.chat(**saying("x" * 500_000), max_tokens=1)).status != 429
    assert (await proxy.chat(**saying("x" * 1_500_000))).status == 429


async def test_a_reply_that_fills_the_memory_is_the_one_that_ends(start):
    backend, proxy = await start(**with_room(2 * MB))
    go_on, modest = asyncio.Event(), Result()
    backend.say("Sunny", go_on, " today")
    waiting = asyncio.create_task(proxy.chat(into=modest))
    await eventually(lambda: modest.content)
    backend.script = endless
    greedy = await proxy.chat(stream=False)
    assert (greedy.status, greedy.error["code"]) == (429, "too_many_bytes")
    assert set(greedy.error["withheld_text"].split()) == {"word"}
    go_on.set()
    assert await waiting == Result("", "Sunny today", [], "stop")


async def test_a_long_whole_reply_is_the_same_once_its_events_are_joined(start):
    backend, proxy = await start()
    words = "".join(f"w{number} " for number in range(300))
    call = '<tool_call>\n{"name": "note", "arguments": {"text": "%s"}}\n</tool_call>' % words  # noqa: UP031
    backend.say(words, 0.3, call, "\n", call, 0.3)
    fields = {"tools": [tool("note", text="string")]}
    whole = await proxy.chat(stream=False, **fields)
    assert whole == await proxy.chat(**fields)
    assert (whole.content.split(), whole.parsed_calls) == (words.split(), [("note", {"text": words})] * 2)


async def test_a_body_that_was_packed_to_save_room_can_be_rendered_again(start_backend, start_proxy, cleanup):
    backends = [
        await start_backend(),
        await start_backend(template="Note. " + (TEMPLATES / "hermes.jinja").read_text()),
    ]
    proxy = await start_proxy(*backends, **with_room(4 * MB))
    await send_raw(proxy, cleanup, request_bytes(**saying("x" * 2_200_000))[:-1])
    await eventually(lambda: proxy.service.admission.is_short_of_memory)
    steps = iter([[RESET], ["ok"]])
    for backend in backends:
        backend.script = lambda _: next(steps)
    assert (await proxy.chat(**saying("Tell me. " * 1000))).content == "ok"
    first, second = (backend.asks[0].prompt for backend in backends)
    assert first != second and "Tell me. " * 999 in first and "Tell me. " * 999 in second


async def test_requests_with_the_same_tools_share_them_and_others_keep_their_own(start):
    backend, proxy = await start()
    go_on, call = asyncio.Event(), '<tool_call>\n{"name": "note", "arguments": {"text": "7"}}\n</tool_call>'
    backend.say("Hi", go_on, call)
    many = [tool(f"tool_{number}", path="string") for number in range(200)]
    sets = [[tool("note", text=kind), *many] for kind in ("string", "string", "integer")]
    replies = asyncio.gather(*(proxy.chat(tools=tools) for tools in sets))
    await eventually(lambda: backend.open_streams == 3)
    chats = [one for one in gc.get_objects() if type(one) is Chat and len(one.tools) == 201]
    assert sorted(Counter(id(chat.tools) for chat in chats).values()) == [1, 2]
    go_on.set()
    assert [len(one.calls) for one in await replies] == [1, 1, 1]


@pytest.mark.parametrize(
    "written", ["tools | tojson", "tools[0] | tojson", "tools[0].function | tojson(indent=n)"]
)
async def test_tools_that_are_nearly_the_same_each_get_their_own_text(start, written):
    backend, proxy = await start("{{ " + written + " if tools }}" + (TEMPLATES / "hermes.jinja").read_text())
    defaults = [1, 1.0, True, None, float("nan"), 1 << 70, {"a": 1, "b": 2}, {"b": 2, "a": 1}, "<|over|>", 1]
    for indent in (2, 4, 2):
        for default in defaults:
            tools = [tool("note", text={"default": default})]
            await proxy.chat(tools=tools, chat_template_kwargs={"n": indent})
            value = tools if written.startswith("tools |") else tools[0]
            expected = (
                json.dumps(value["function"], indent=indent) if "indent" in written else json.dumps(value)
            )
            assert expected in backend.asks[-1].prompt
