"""Long work holds up nobody else, and stops when it is no longer wanted. No test here measures a speed."""

import asyncio
import contextlib
import gc
import json
import threading

import pytest

from sluicegate.core.work import (
    HEAVY_BYTES,
    LARGE_REQUEST_BYTES,
    OutOfTime,
    Turns,
    checkpoint,
    compute,
)
from sluicegate.generation.validation import checker
from sluicegate.server import many_values
from sluicegate_handlers.pattern_time import Allowance
from support.backend.base import TEMPLATES
from support.proxy import eventually
from support.sockets import settled

LOOPING = (
    "{% for _ in range(steps | default(0)) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    + (TEMPLATES / "hermes.jinja").read_text()
)
FOR_EVER = {"chat_template_kwargs": {"steps": 99_999}}
COMMAS = {"user": "1," * 150_000}
ENDLESS_TEXT = '"' + "a" * 60 + '!"'


def spin(threads):
    while True:
        threads.add(threading.current_thread().name)
        checkpoint()


async def are_threads_free():
    """Work on the one thread would move to the other, to make way."""
    return all(
        [await asyncio.wait_for(compute(size, bool, 1), 20) for size in (HEAVY_BYTES, HEAVY_BYTES + 1)]
    )


@contextlib.asynccontextmanager
async def meanwhile(*work):
    tasks = [asyncio.create_task(one) for one in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_quick_work_needs_no_thread():
    assert await compute(100_000, threading.current_thread) is threading.current_thread()


async def test_heavy_work_holds_up_no_lighter_work_and_stops_when_cancelled():
    threads = set()
    async with meanwhile(compute(0, spin, threads), compute(0, spin, threads)) as heavy:
        await eventually(lambda: len(threads) == 3, 60)
        assert await compute(LARGE_REQUEST_BYTES + 1, sum, [1, 2]) == 3
        assert not any(task.done() for task in heavy)
    assert await are_threads_free()


@pytest.mark.parametrize("seconds", [0.001, 0.05, 0.2])
async def test_work_ends_when_its_time_is_up(seconds):
    with pytest.raises(OutOfTime):
        await compute(0, spin, set(), seconds=seconds)


async def test_a_burst_lets_other_callbacks_run():
    turns, order = Turns(), []

    async def request():
        await turns.take()
        order.append("request")
        asyncio.get_running_loop().call_soon(order.append, "stream")
        threading.Event().wait(0.01)

    await asyncio.gather(*(request() for _ in range(4)))
    assert order == ["request", "stream"] * 4


async def test_a_template_that_runs_too_long_is_stopped(start):
    _, proxy = await start(LOOPING, template_timeout=0.2)
    result = await proxy.chat(**FOR_EVER)
    assert (result.status, result.error["code"]) == (400, "template_timeout")
    assert (await proxy.chat()).content == "ok"


async def test_rendering_delays_nobody_and_stops_when_its_client_leaves(start):
    backend, proxy = await start(LOOPING, template_timeout=600)
    async with meanwhile(proxy.chat(**FOR_EVER)) as (slow,):
        await eventually(lambda: proxy.service.admission.active)
        assert ((await proxy.chat()).content, slow.done()) == ("ok", False)
    await settled(proxy, backend)
    assert await are_threads_free()


@pytest.fixture
def many(monkeypatch):
    """The fields of a request that counts as having a great many values."""
    monkeypatch.setattr("sluicegate.server.chat.MANY_VALUES", 100)
    monkeypatch.setattr(many_values, "_LONGEST_TURN", 600)
    monkeypatch.setattr(many_values, "_AFTERMATH_SECONDS", 0)
    return COMMAS | {"metadata": {"rows": [0] * 200}}


@pytest.mark.parametrize("slow_one_leaves", [True, False])
async def test_requests_with_a_great_many_values_take_short_turns(start, monkeypatch, many, slow_one_leaves):
    monkeypatch.setattr(many_values, "_LONGEST_TURN", 600 if slow_one_leaves else 0.1)
    backend, proxy = await start(LOOPING, template_timeout=600)
    gc.set_threshold(*(thresholds := many_values._THRESHOLDS))  # an earlier test's loop may have ended first
    async with meanwhile(proxy.chat(**many, **FOR_EVER)) as (slow,):
        await eventually(lambda: gc.get_threshold() != thresholds)
        behind = asyncio.create_task(proxy.chat(**many))
        assert (await proxy.chat(**COMMAS)).content == "ok"  # those in a text are no values
        if slow_one_leaves:
            assert not (await asyncio.wait([behind], timeout=0.5))[0]
            slow.cancel()
        assert (await behind).content == "ok"
    await settled(proxy, backend)
    await eventually(lambda: gc.get_threshold() == thresholds)


async def test_one_that_waits_for_a_server_gives_up_its_turn(start, many):
    backend, proxy = await start()
    asked = asyncio.Event()

    async def never(_):
        asked.set()
        await asyncio.Event().wait()

    backend.overrides["/tokenize"] = never
    async with meanwhile(proxy.chat(**many, messages=[{"role": "user", "content": "<|new|>"}])):
        await asked.wait()
        assert (await asyncio.wait_for(proxy.chat(**many), 20)).content == "ok"


async def test_rendering_stops_at_shutdown(start):
    _, proxy = await start(LOOPING, template_timeout=600, shutdown_grace=0.3)
    slow = asyncio.create_task(proxy.chat(**FOR_EVER))
    await eventually(lambda: proxy.service.admission.active)
    await proxy.service.admission.drain()
    assert (await slow).error["code"] == "shutting_down"
    assert await are_threads_free()


@pytest.fixture
async def schemas(monkeypatch):
    monkeypatch.setattr(checker, "MAX_SECONDS", 600)
    with contextlib.closing(checker.Checker()) as made:
        yield made


async def test_slow_schemas_hold_up_no_quick_one(schemas):
    slow = (schemas.text_problem({"pattern": "^(a|aa)+$", "title": str(n)}, ENDLESS_TEXT) for n in range(6))
    async with meanwhile(*slow) as tasks:
        await asyncio.sleep(0)
        assert await schemas.text_problem({"type": "string"}, '"a"') is None
        assert "does not match" in await schemas.text_problem({"pattern": "^b"}, '"a"')
        assert not any(task.done() for task in tasks)


async def test_a_slow_check_stops_when_its_request_ends(schemas):
    async with meanwhile(schemas.text_problem({"pattern": "^(a|aa)+$"}, ENDLESS_TEXT)):
        await asyncio.sleep(0)
        await schemas.text_problem({"pattern": "a"}, '"a"')  # by now the other has had its trial
        await asyncio.sleep(0.05)
    long_but_finite = schemas.text_problem(
        {"items": {"type": "integer"}}, str([*range(30_000), None]).replace("None", "null")
    )
    assert "$[30000]" in await asyncio.wait_for(long_but_finite, 60)


async def test_a_known_schema_waits_for_nothing(schemas):
    for schema in ({"pattern": "a+", "maximum": 1 << 70}, {"type": "word"}):
        verdict = await schemas.schema_problem(schema)
        with pytest.raises(StopIteration) as at_once:
            schemas.schema_problem(dict(schema)).send(None)
        assert at_once.value.value == verdict
        assert (verdict is None) == ("pattern" in schema)


BACKTRACKS = "(?:a|aa)+!"


@pytest.mark.parametrize(
    ("anchor", "thought", "question"),
    [
        ("assistant", {"open_pattern": BACKTRACKS}, "Hi"),
        (
            "assistant",
            {"open": "[", "content": "xml-inline", "content_args": {"tag_pattern": f"(?P<key>{BACKTRACKS})"}},
            "Hi",
        ),
        (BACKTRACKS, {"open": "<t>"}, "a" * 90 + "?!"),
    ],
    ids=["delimiter", "tag", "anchor"],
)
async def test_a_response_templates_endless_regex_fails_only_its_own_request(
    start, tmp_path, anchor, thought, question
):
    file = tmp_path / "response.json"
    fields = {"thinking": thought | {"close": "]"}, "content": {}}
    file.write_text(json.dumps({"start_anchor_pattern": anchor, "fields": fields}))
    backend, proxy = await start("plain", response_template=file)
    backend.say("[" + "a" * 90 + "?!]")
    result = await proxy.chat(messages=[{"role": "user", "content": question}])
    assert (result.error["code"], "a" in result.content) == ("response_template_timeout", False)
    backend.say("Fine")
    assert (await proxy.chat()).content == "Fine"


def test_a_regex_is_not_blamed_for_time_in_which_it_did_not_run():
    timeouts = []

    def search(seconds):
        timeouts.append(seconds)
        if len(timeouts) < 3:
            raise TimeoutError
        return "found"

    assert Allowance().run(search) == "found"
