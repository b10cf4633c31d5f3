"""A bounded soak on loopback, for Linux: `python tests/bench/soak.py`. Exits with 1 if a check fails.

It starts the real program under a memory cap, in front of scripted replicas, and stops all of them again.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import resource
import socket
import statistics
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.backend import Ask, LlamaCpp
from support.proxy import THINKING_OFF, WEATHER, Proxy, Result, eventually, tool

MIB = 1 << 20
MEMORY_CAP = 1024 * MIB
REPLICAS = 3
KILL_EVERY_SECONDS = 8
GAUGES = ("requests_in_flight", "backend_requests_in_flight", "holds_in_progress")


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
        return Ask(body, {}, [0], prompt, None, None, None)

    def steps(self, ask):
        if self.model == "clock":
            return itertools.cycle([" tick", 0.002])
        if not (found := re.search(r"Request (\d+) at ([\d.]+) s", ask.prompt)):
            return ["ok"]
        tokens = tokens_for(int(found[1]))
        done = next((n for n in range(len(tokens), 0, -1) if ask.prompt.endswith("".join(tokens[:n]))), 0)
        return [step for token in tokens[done:] for step in (token, float(found[2]))]


async def run_replica(model, port):
    replica = Replica("always_thinks", model)
    replica.port, replica.script = int(port), replica.steps
    await replica.start()
    await asyncio.to_thread(sys.stdin.read)  # so that it cannot outlive the soak


class Child:
    def __init__(self, *arguments):
        self.arguments = [str(argument) for argument in arguments]

    async def __aenter__(self):
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, *self.arguments, stdin=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
        )
        return self

    async def __aexit__(self, *_):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    def mebibytes(self, field="VmRSS"):
        return (
            int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])
            / 1024
        )

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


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
        return await proxy.metric("backend_up") == REPLICAS + 1


def chat_body(**fields):
    return json.dumps({"model": "test-model"} | fields).encode()


def agent_request(scale):
    """A coding agent's history: at scale 1, 40 tools and 40 tool results."""
    source = 'def read(path):\n    return {"path": path, "rows": [1, 2, 3]}  # <b>naïve</b>\n' * 140
    messages = [{"role": "user", "content": "Fix the bug."}]
    for number in range(40 * scale):
        call = {"id": f"call_{number}", "function": {"name": "tool_0", "arguments": '{"path": "a.py"}'}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": source})
    tools = [tool(f"tool_{number}", path="string", line="integer") for number in range(40 * scale)]
    return chat_body(messages=messages, tools=tools)


def packed_gibibyte():
    packer = zlib.compressobj()
    first, later = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + later * 1023


async def post(proxy, body, headers=None):
    async def pieces():  # one large copy would pause this process, and look like the proxy's doing
        for start in range(0, len(body), MIB):
            yield body[start : start + MIB]

    url, headers = proxy.url + "/v1/chat/completions", {"Content-Length": str(len(body)), **(headers or {})}
    async with proxy.http.post(url, data=pieces(), headers=headers) as response:
        await response.read()
        return response.status


async def cost(proxy, program):
    sizes, costs, statuses = [], [], set()
    for scale, rounds in ((1, 50), (10, 10)):
        body = agent_request(scale)
        await post(proxy, body)
        before = program.cpu_seconds()
        statuses.update([await post(proxy, body) for _ in range(rounds)])
        sizes.append(len(body) / MIB)
        costs.append((program.cpu_seconds() - before) / rounds * 1000)
    line = f"CPU: {costs[0]:.0f} ms for {sizes[0]:.2f} MiB, {costs[1]:.0f} ms for {sizes[1]:.1f} MiB"
    return [report(statuses == {200} and costs[1] < 15 * costs[0], line)]


@contextlib.asynccontextmanager
async def gaps_in_another_stream(proxy):
    gaps, body = [], chat_body(model="clock", messages=[{"role": "user", "content": "Tick"}], stream=True)

    async def listen():
        async with proxy.http.post(proxy.url + "/v1/chat/completions", data=body) as response:
            last = time.monotonic()
            async for _ in response.content.iter_any():
                gaps.append(-last + (last := time.monotonic()))

    listening = asyncio.create_task(listen())
    await eventually(lambda: gaps)
    yield gaps
    seen = len(gaps)
    await eventually(lambda: len(gaps) > seen)
    listening.cancel()


async def extremes(proxy, program):
    message = {"role": "user", "content": "x"}
    cases = {
        "an agent's request": (agent_request(10), None, 200),
        "the largest request": (agent_request(50), None, 200),
        "the longest message": (chat_body(messages=[message | {"content": "x" * 30 * MIB}]), None, 200),
        "the most messages": (chat_body(messages=[message] * 80_000), None, 200),
        "the most mistakes": (chat_body(messages=[{}] * 120_000), None, 400),
        "too many bytes": (b" " * 64 * MIB, None, 413),
        "1 GiB when unpacked": (packed_gibibyte(), {"Content-Encoding": "deflate"}, 413),
        "too many values": (b'{"messages": [' + b"[]," * 10_000_000 + b"[]]}", None, 413),
        "too deep": (b'{"messages": ' + b"[" * 200_000, None, 400),
    }
    checks = []
    for name, (body, headers, wanted) in cases.items():
        async with gaps_in_another_stream(proxy) as gaps:
            began = time.monotonic()
            status = await post(proxy, body, headers)
            seconds = time.monotonic() - began
        line = f"{name} ({len(body) / MIB:.1f} MiB): {status} in {seconds * 1000:.0f} ms"
        line += f"; another stream paused for {max(gaps) * 1000:.0f} ms at most"
        checks.append(report(status == wanted and max(gaps) < 1 and (status == 200 or seconds < 2), line))
    for name in ("the longest message", "1 GiB when unpacked", "too many values"):
        body, headers, wanted = cases[name]
        statuses = {await post(proxy, body, headers) for _ in range(30)}
        line = f"{name}, 30 times over: {statuses}, and then {program.mebibytes():.0f} MiB in use"
        checks.append(report(statuses == {wanted}, line))
    most = program.mebibytes("VmHWM")
    return [*checks, report(most * MIB < MEMORY_CAP, f"peak memory: {most:.0f} MiB of {MEMORY_CAP // MIB}")]


async def main(options):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    port, *ports = free_ports(REPLICAS + 2)
    async with asyncio.timeout(options.max_seconds), contextlib.AsyncExitStack() as stack:
        _, *replicas = [
            await stack.enter_async_context(Child(__file__, "--replica", model, number))
            for model, number in zip(["clock", *["test-model"] * REPLICAS], ports, strict=True)
        ]
        backends = [f"--backend=http://127.0.0.1:{number}" for number in ports]
        program = await stack.enter_async_context(
            Child("-m", "sluicegate", "serve", "--port", port, *backends)
        )
        resource.prlimit(program.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        proxy = Proxy(f"http://127.0.0.1:{port}", http)
        await eventually(lambda: all_are_up(proxy), 60)
        checks = (
            await soak(proxy, program, replicas, options.requests, options.streams)
            if options.requests
            else []
        )
        await eventually(lambda: all_are_up(proxy), 60)
        checks += await cost(proxy, program) + await extremes(proxy, program)
        await asyncio.sleep(1)
        gauges = [await proxy.metric(name) for name in GAUGES]
        return all([*checks, report(not any(gauges), f"gauges at the end: {gauges}")])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000, help="0 runs only the large requests")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--max-seconds", type=float, default=900)
    parser.add_argument("--replica", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replica:
        uvloop.run(run_replica(*options.replica))
    else:
        sys.exit(0 if uvloop.run(main(options)) else 1)
