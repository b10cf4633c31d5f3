"""A bounded soak on loopback, for Linux: `python tests/bench/soak.py`. Exits with 1 if a check fails.

It starts the real program under a memory cap, in front of scripted replicas, and stops all of them again.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import re
import resource
import socket
import statistics
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[1]))

from heavy import EXTREMES, KINDS, REFERRING_SCHEMA, SLOW_TEMPLATE, answer_in, chat

from support.backend import Ask, LlamaCpp
from support.proxy import THINKING_OFF, WEATHER, Proxy, Result, eventually

MIB = 1 << 20
MEMORY_CAP = 1024 * MIB
REPLICAS = 3
KILL_EVERY_SECONDS = 8
GAUGES = ("requests_in_flight", "backend_requests_in_flight", "holds_in_progress")
MOST_PAUSE, MOST_MEMORY, MOST_GROWTH, MOST_SCALING, QUICK_SECONDS = 0.05, 768, 1.5, 13, 0.5


def tokens_for(number):
    thought = ["Plan", f" {number}", "\n</th", "ink>\n\n"]
    if number % 3:
        return [*thought, "It", " is", f" {number}", " °C", " in", " Oslo."]
    opening = ["<tool_", "call>\n<function=", "weather>\n<parameter=city>\n"]
    return [*thought, *opening, f"No. {number}", "\n</parameter>\n</function>", "\n</tool_call>"]


def expected(number):
    if number % 3:
        return Result(f"Plan {number}", f"It is {number} °C in Oslo.", [], "stop")
    return Result(f"Plan {number}", "", [["weather", f'{{"city": "No. {number}"}}']], "tool_calls")


class Replica(LlamaCpp):
    """Each reply follows from its request's number, and goes on from what the prompt already holds of it."""

    def ask(self, request, body, prompt, *_):
        return Ask(body, {}, [0], str(prompt), None, None, None)

    async def complete(self, request):
        if request.content_length < 100_000:
            return await super().complete(request)
        async for _ in request.content.iter_any():  # parsing it would take a core from the proxy
            pass
        request.json = lambda: asyncio.sleep(0, {"prompt": "", "stream": True})
        return await super().complete(request)

    def routes(self):
        return super().routes() | {"/v1/completions": self.relayed}

    async def relayed(self, request):
        await request.read()
        return web.json_response({})

    def steps(self, ask):
        if self.model == "clock":
            return itertools.cycle([" tick", 0.004])
        if found := re.search(r"Write (\d+) words", ask.prompt):
            return [" word", " word", " word", " word", 0.0] * (int(found[1]) // 4)
        if ask.body.get("json_schema"):
            return ['{"a": 1}']
        if not (found := re.search(r"Request (\d+) at ([\d.]+) s", ask.prompt)):
            return ["ok"]
        tokens = tokens_for(int(found[1]))
        done = next((n for n in range(len(tokens), 0, -1) if ask.prompt.endswith("".join(tokens[:n]))), 0)
        return [step for token in tokens[done:] for step in (token, float(found[2]))]


async def run_replica(model, port):
    os.nice(0 if model == "clock" else 10)  # they stand for other machines
    replica = Replica(SLOW_TEMPLATE if model == "slow" else "always_thinks", model, context=1 << 25)
    replica.port, replica.script, replica.has_sight = int(port), replica.steps, True
    await replica.start()
    await asyncio.to_thread(sys.stdin.read)  # so that it cannot outlive the soak


def cpu_seconds(pid):
    """Without that of its children, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)


class Child:
    def __init__(self, *arguments):
        self.arguments = [str(argument) for argument in arguments]

    async def __aenter__(self):
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, *self.arguments, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )
        return self

    async def __aexit__(self, *_):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    def mebibytes(self, alone=False):
        """Resident, with its child processes unless `alone`."""
        family = (fields for fields in self._family() if not alone or int(fields[1]) != self.process.pid)
        return sum(int(fields[21]) for fields in family) * resource.getpagesize() / MIB

    def cpu_seconds(self):
        return cpu_seconds(self.process.pid)

    def _family(self):
        pid = str(self.process.pid)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = stat.read_text().rpartition(")")[2].split()
                if pid in (stat.parent.name, fields[1]):
                    yield fields


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def report(is_good, line):
    print("ok  " if is_good else "FAIL", line, flush=True)
    return is_good


async def soak(proxy, program, replicas, requests, streams):
    numbers, outcomes, memory = iter(range(requests)), Counter(), []
    kills = peak = 0

    async def client():
        for number in numbers:
            pace = 1.0 if number < streams else 0.05  # the first wave lasts until all of it is under way
            result = await proxy.chat(
                messages=[{"role": "user", "content": f"Request {number} at {pace} s"}],
                tools=[WEATHER],
                stream=number < streams or number % 5 != 0,
                **(THINKING_OFF if number % 2 else {}),
            )
            outcomes["failed" if result.error else "right" if result == expected(number) else "wrong"] += 1
            if outcomes.total() % max(1, requests // 100) == 0:
                memory.append(program.mebibytes())

    async def kill_in_turn():
        nonlocal kills
        for replica in itertools.cycle(replicas):
            await asyncio.sleep(KILL_EVERY_SECONDS)
            await eventually(lambda: all_are_up(proxy), 60)
            await replica.__aexit__()
            kills += 1
            await replica.__aenter__()

    async def watch():
        nonlocal peak
        while True:
            peak = max(peak, await proxy.metric("backend_requests_in_flight"))
            await asyncio.sleep(1)

    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(kill_in_turn()), tasks.create_task(watch())]
        await asyncio.gather(*(client() for _ in range(streams)))
        for task in background:
            task.cancel()
    seconds, resumed = time.monotonic() - began, await proxy.metric("continuations_total", reason="resume")
    quarter = len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    return [
        report(outcomes["right"] == requests, f"{requests} requests in {seconds:.0f} s: {dict(outcomes)}"),
        report(peak >= streams, f"{peak:.0f} streams at once"),
        report(resumed > 0, f"{kills} replicas killed, {resumed:.0f} replies resumed on another"),
        report(
            late < early * 1.1, f"memory: {early:.0f} MiB in the second quarter, {late:.0f} MiB in the last"
        ),
    ]


async def all_are_up(proxy):
    with contextlib.suppress(aiohttp.ClientConnectionError):
        return await proxy.metric("backend_up") == REPLICAS + 2


async def post(proxy, request):
    async def pieces():  # one large copy would pause this process, and look like the proxy's doing
        for start in range(0, len(request.body), MIB):
            yield request.body[start : start + MIB]

    headers = {"Content-Length": str(len(request.body)), **request.headers}
    async with proxy.http.post(proxy.url + request.path, data=pieces(), headers=headers) as response:
        async for _ in response.content.iter_any():
            pass
        return response.status


@dataclass
class Watch:
    pause: float = 0  # the longest in another stream
    busy_pause: float = 0  # the same by the proxy's CPU time, to which other programs add less


async def run_watcher(url, pid):
    """In a process of its own, so that sending the heavy requests cannot look like a pause of the proxy's."""
    watch, body = Watch(), chat("Tick", model="clock", stream=True).body
    is_over = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    async with (
        aiohttp.ClientSession() as http,
        http.post(url + "/v1/chat/completions", data=body) as response,
    ):
        await response.content.readany()
        print(flush=True)
        last, last_cpu = time.monotonic(), cpu_seconds(int(pid))
        async for _ in response.content.iter_any():
            gap, cpu = -last + (last := time.monotonic()), -last_cpu + (last_cpu := cpu_seconds(int(pid)))
            watch.pause, watch.busy_pause = max(watch.pause, gap), max(watch.busy_pause, min(gap, cpu))
            if is_over.done():
                return print(watch.pause, watch.busy_pause)


@contextlib.asynccontextmanager
async def another_stream(proxy, program):
    watch = Watch()
    async with Child(__file__, "--watch", proxy.url, program.process.pid) as watcher:
        await watcher.process.stdout.readline()
        yield watch
        watcher.process.stdin.close()
        watch.pause, watch.busy_pause = map(float, (await watcher.process.stdout.readline()).split())


async def cost(proxy, program, request):
    """The median CPU time of a request, with no other stream, and its status."""
    costs = []
    while len(costs) < 5 or (len(costs) < 15 and sum(costs) < 0.2):
        # New tools each time, since the proxy remembers a small set and not a large one.
        fresh = replace(request, body=request.body.replace(b'"line"', b'"l%03d"' % len(costs)))
        before = program.cpu_seconds()
        status = await post(proxy, fresh)
        costs.append(program.cpu_seconds() - before)
    return statistics.median(costs), status


def row(is_good, name, size, status, cpu, times, watch):
    pauses = f"{watch.pause * 1000:.0f} ms | {watch.busy_pause * 1000:.0f} ms"
    line = f"| {name} | {size / MIB:.1f} MiB | {status} | {cpu * 1000:.0f} ms | {times} | {pauses} |"
    return report(is_good and watch.pause <= MOST_PAUSE, line)


async def each_kind(proxy, program, kinds, extremes):
    print("     | Request | Size | Status | CPU | Times the usual | Longest pause | The same, by CPU |")
    checks = []
    for name, (usual, large) in kinds.items():
        (little, usual_status), (much, status) = [await cost(proxy, program, one) for one in (usual, large)]
        async with another_stream(proxy, program) as watch:
            await post(proxy, large)
        scales = much < MOST_SCALING * little if status == 200 else status < 500 and much < QUICK_SECONDS
        times = f"{much / little:.1f}"
        checks.append(row(usual_status == 200 and scales, name, len(large.body), status, much, times, watch))
    for name, (request, wanted) in extremes.items():
        async with another_stream(proxy, program) as watch:
            before = program.cpu_seconds()
            status = await post(proxy, request)
            cpu = program.cpu_seconds() - before
        checks.append(row(status == wanted, name, len(request.body), status, cpu, "", watch))
    return checks


async def all_at_once(proxy, program, requests):
    peak, ordinary = 0, []

    def watch_memory():  # in a thread, since it reads many files
        nonlocal peak
        while not done:
            peak = max(peak, program.mebibytes())
            time.sleep(0.05)

    async def ask_meanwhile():
        while not done:
            began = time.monotonic()
            ordinary.append((await post(proxy, chat("Hi")), time.monotonic() - began))
            await asyncio.sleep(0.05)

    done = False
    async with another_stream(proxy, program) as watch:
        meanwhile = asyncio.gather(asyncio.to_thread(watch_memory), ask_meanwhile())
        try:
            statuses = Counter(await asyncio.gather(*(post(proxy, one) for one in requests * 2)))
        finally:
            done = True
        await meanwhile
    pauses = f"{watch.pause * 1000:.0f} ms ({watch.busy_pause * 1000:.0f} ms by CPU)"
    slowest = max(seconds for _, seconds in ordinary) * 1000
    return [
        report(statuses.keys() <= {200, 400, 413, 429, 502}, f"two of each at once: {dict(statuses)}"),
        report(watch.pause <= MOST_PAUSE, f"longest pause meanwhile: {pauses}"),
        report(
            {status for status, _ in ordinary} == {200},
            f"{len(ordinary)} ordinary requests meanwhile, the slowest in {slowest:.0f} ms",
        ),
        report(peak <= MOST_MEMORY, f"peak memory: {peak:.0f} MiB"),
    ]


async def neighbours(proxy, program, match):
    kinds = {name: (make(1), make(10)) for name, make in KINDS.items() if match in name}
    extremes = {name: (make(), status) for name, (make, status) in EXTREMES.items() if match in name}
    # So that what is loaded on first use is there before, as are the two workers that stay.
    for usual in (*(usual for usual, _ in kinds.values()), answer_in(REFERRING_SCHEMA)):
        await post(proxy, usual)
    await asyncio.sleep(3)
    before = program.mebibytes(), program.mebibytes(alone=True)
    checks = await each_kind(proxy, program, kinds, extremes)
    heavy = [large for _, large in kinds.values()] + [request for request, _ in extremes.values()]
    checks += await all_at_once(proxy, program, heavy)
    await asyncio.sleep(5)
    after = program.mebibytes(), program.mebibytes(alone=True)
    for whose, was, now in zip(("with its workers", "of the proxy alone"), before, after, strict=True):
        checks.append(
            report(now <= MOST_GROWTH * was, f"memory {whose}: {was:.0f} MiB before, {now:.0f} after")
        )
    return checks


async def main(options):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    port, *ports = free_ports(REPLICAS + 3)
    async with asyncio.timeout(options.max_seconds), contextlib.AsyncExitStack() as stack:
        _, _, *replicas = [
            await stack.enter_async_context(Child(__file__, "--replica", model, number))
            for model, number in zip(["clock", "slow", *["test-model"] * REPLICAS], ports, strict=True)
        ]
        backends = [f"--backend=http://127.0.0.1:{number}" for number in ports]
        program = await stack.enter_async_context(
            Child("-m", "sluicegate", "serve", "--port", port, *backends)
        )
        resource.prlimit(program.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        proxy = Proxy(f"http://127.0.0.1:{port}", http)
        await eventually(lambda: all_are_up(proxy), 60)
        checks = await neighbours(proxy, program, options.match)
        if options.requests:
            checks += await soak(proxy, program, replicas, options.requests, options.streams)
        await asyncio.sleep(1)
        gauges = [await proxy.metric(name) for name in GAUGES]
        return all([*checks, report(not any(gauges), f"gauges at the end: {gauges}")])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=15_000, help="0 runs only the large requests")
    parser.add_argument("--match", default="", help="only the large requests whose names hold this")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--max-seconds", type=float, default=300)
    parser.add_argument("--replica", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--watch", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replica:
        uvloop.run(run_replica(*options.replica))
    elif options.watch:
        uvloop.run(run_watcher(*options.watch))
    else:
        sys.exit(0 if uvloop.run(main(options)) else 1)
