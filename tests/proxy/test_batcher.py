import asyncio

from sluicegate.backends.batcher import Batcher
from support.proxy import Result


async def test_writes_wait_for_the_end_of_the_loops_turn_unless_the_stream_is_alone():
    batcher, flushed = Batcher(), []
    first, second = object(), object()
    for source in (first, second):
        batcher.flush_soon(flushed.append, source)
    assert flushed == []
    await asyncio.sleep(0)
    batcher.flush_soon(flushed.append, second)
    assert flushed == [first, second, second]


async def test_gathered_streams_each_get_their_own_text_on_reused_connections(start):
    backend, proxy = await start()
    backend.script = lambda ask: [f" {ask.body['seed']}", 0.001] * 20

    async def client(seed):
        return [await proxy.chat(seed=seed) for _ in range(3)]

    results = await asyncio.gather(*map(client, range(16)))
    assert results == [[Result("", f" {seed}" * 20, [], "stop")] * 3 for seed in range(16)]
