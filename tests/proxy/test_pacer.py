import asyncio

import pytest

from sluicegate.backends.pacer import Pacer
from support.proxy import Result


@pytest.fixture
def rests(monkeypatch):
    """The clock stands still, and rests are noted in place of being taken."""
    taken = []
    monkeypatch.setattr("sluicegate.backends.pacer.monotonic", lambda: 100.0)
    monkeypatch.setattr("sluicegate.backends.pacer.sleep", taken.append)
    return taken


async def flush_in_turns(pacer, *turns):
    flushed = []
    for sources in turns:
        for source in sources:
            pacer.flush_soon(flushed.append, source)
        await asyncio.sleep(0)
    return "".join(flushed)


async def test_busy_streams_are_sent_before_each_rest(rests):
    assert await flush_in_turns(Pacer(0.5), "ab", "cab", "ab") == "abcabab"
    assert rests == [0.5, 0.5]


@pytest.mark.parametrize(("period", "turns"), [(0.5, ["a", "aa", "a"]), (0, ["ab", "ab", "ab"])])
async def test_a_lone_stream_or_a_period_of_zero_never_rests(rests, period, turns):
    assert await flush_in_turns(Pacer(period), *turns) == "".join(turns)
    assert rests == []


async def test_gathered_streams_each_get_their_own_text_on_reused_connections(start):
    backend, proxy = await start()
    backend.script = lambda ask: [f" {ask.body['seed']}", 0.001] * 20

    async def client(seed):
        return [await proxy.chat(seed=seed) for _ in range(3)]

    results = await asyncio.gather(*map(client, range(16)))
    assert results == [[Result("", f" {seed}" * 20, [], "stop")] * 3 for seed in range(16)]
