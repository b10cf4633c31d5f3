"""The proxy's CPU, memory and delay beside SMG's and nginx's, as Markdown tables. `make bench` runs it.

Every figure is a median. The programs that are compared take turns, so that drift hits them alike.
"""

import argparse
import asyncio
import bisect
import itertools
import re
import resource
import statistics
import tempfile
import time
from pathlib import Path

import orjson
import shares
import uvloop
import workloads
from chart import ratio_chart
from rig import APIS, Load, Rig

PER_REQUEST = {"tokens": 16, "rate": 0, "streams": 1}
LOADS = {
    "stream": Load(),
    "json": Load("json"),
    "json-long": Load("json", 8000, 500, 8),
    "prose-long": Load("prose", 8000, 500, 8),
    "tiny": Load(**PER_REQUEST, requests=200, body="tiny"),
    "agent": Load(**PER_REQUEST, requests=60, body="agent"),
    "single": Load(streams=1),
}
# As shares of SMG's cost.
TARGETS = {"tiny": 0.75, "agent": 1 / 16, "single": 0.85, "memory": 0.4}
GATHERED_TARGET, UNGATHERED_TARGET = 0.5, 0.85
UNGATHERED = ["--stream-interval", "0"]
WIDE_LOADS = {
    "a 5 MB history": Load(**PER_REQUEST, requests=5, body="history"),
    "300 tools": Load(**PER_REQUEST, requests=20, body="tools"),
    "3,800 typed control tokens": Load(**PER_REQUEST, requests=20, body="typed"),
    "prose, for comparison": Load("prose", 100_000, 0, 1),
    "CJK and emoji": Load("cjk", 100_000, 0, 1),
    "text dense with `<`": Load("angles", 100_000, 0, 1),
    "64 stop strings": Load("prose", 100_000, 0, 1, body="stops"),
    "a 1 MB argument": Load("json", 250_000, 0, 1),
    "a hold of 100k tokens": Load("held", 100_000, 0, 1, body="held"),
}
LONG_REPLY = Load("prose", 9000, 0, 1)
FEATURE_LOADS = {
    "a 50 KB image": Load(**PER_REQUEST, requests=40, body="small image"),
    "a 5 MB image": Load(**PER_REQUEST, requests=4, body="large image"),
    "a long reply, for comparison": LONG_REPLY,
    "the same with 5 `top_logprobs`": Load("prose", 9000, 0, 1, body="logprobs"),
}


def unit(load):
    return "ms a request" if load.requests > 1 else "µs a token"


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def table(*heads):
    print()
    row(*heads)
    print("|---" * len(heads) + "|")


async def medians(options, measurements, load=None):
    """A load of requests takes a fraction of a second, so it gets more rounds."""
    rounds = []
    for number in range(options.rounds * (5 if load and load.requests > 1 else 1)):
        way = -1 if number % 2 else 1  # so that none is always first
        rounds.append([await measure() for measure in measurements[::way]][::way])
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


async def peers(rig, options):
    proxies = [await rig.start(name) for name in ("nginx", "smg", "sluicegate")]
    ungathered = await rig.start("sluicegate", flags=UNGATHERED)
    table("Load", "Unit", "nginx", "SMG", "Sluicegate", "Of SMG", "Target")
    ratios = []

    def report(name, target, in_unit, nginx, smg, ours):
        row(name, in_unit, nginx, smg, ours, ours / smg, target)
        ratios.append((name.replace("`", ""), ours / smg, target))

    for name in options.loads:
        load, contenders = LOADS[name], proxies + [ungathered] * (name not in TARGETS)
        nginx, smg, *ours = await medians(
            options, [lambda p=p, n=load: rig.measure(p, n) for p in contenders], load
        )
        report(f"`{name}`", TARGETS.get(name, GATHERED_TARGET), unit(load), nginx, smg, ours[0])
        if ours[1:]:
            report(f"`{name}`, ungathered", UNGATHERED_TARGET, unit(load), nginx, smg, ours[1])
    report("`memory`", TARGETS["memory"], "MB resident", *(proxy.resident_mb() for proxy in proxies))
    if options.chart:
        options.chart.write_text(ratio_chart(ratios), encoding="utf-8")
    for proxy in (*proxies, ungathered):
        proxy.close()


async def change(rig, options):
    """This checkout beside another build. Each has its default settings."""
    if not options.before:
        return
    proxies = [await rig.start("sluicegate", program=one) for one in (options.before, None)]
    ungathered = await rig.start("sluicegate", flags=UNGATHERED)
    table("Load", "Unit", "Before", "Now", "Now / before", "Ungathered / before")
    for name in options.loads:
        load, contenders = LOADS[name], proxies + [ungathered] * (name not in TARGETS)
        before, now, *other = await medians(
            options, [lambda p=p, n=load: rig.measure(p, n) for p in contenders], load
        )
        row(f"`{name}`", unit(load), before, now, now / before, other[0] / before if other else "")
    before, now = (proxy.resident_mb() for proxy in proxies)
    row("`memory`", "MB resident", before, now, now / before, "")
    for proxy in (*proxies, ungathered):
        proxy.close()


async def profile(rig, options):
    """It runs only if it is asked for, since it needs `perf`."""
    variables, columns = {"PYTHONPERFSUPPORT": "1"}, {}
    for name, flags in (("json", []), ("json", UNGATHERED), ("tiny", []), ("agent", [])):
        proxy = await rig.start("sluicegate", flags=flags, variables=variables)
        await rig.measure(proxy, LOADS[name])
        async with shares.sampled(proxy.child.pid) as columns[f"`{name}`" + ", ungathered" * bool(flags)]:
            await medians(options, [lambda p=proxy, n=name: rig.measure(p, LOADS[n])])
        proxy.close()
    table("Share of the CPU, %", *columns)
    for part in shares.NAMES:
        row(part, *(round(column[part]) for column in columns.values()))


async def paths(rig, options):
    proxies = {kind: await rig.start("sluicegate", kind) for kind in ("llamacpp", "tgi", "vllm")}
    ways = [("llamacpp", api) for api in ("chat", "messages", "responses", "whole")] + [
        ("tgi", "chat"),
        ("vllm", "chat"),
    ]
    table("Of chat on llama.cpp", "Messages", "Responses", "Not streamed", "TGI", "vLLM")
    for name in ("stream", "agent"):
        load = LOADS[name]
        chat, *others = await medians(
            options, [lambda k=k, a=a, n=load: rig.measure(proxies[k], n, a) for k, a in ways], load
        )
        row(f"`{name}`", *(round(other / chat, 2) for other in others))


class Listener(asyncio.Protocol):
    """Keeps when each piece of a reply arrived, and does nothing else while the load runs."""

    def __init__(self):
        self.pieces, self.times, self.closed = [], [], asyncio.Event()

    def data_received(self, data):
        self.pieces.append(data)
        self.times.append(time.monotonic_ns())

    def connection_lost(self, _):
        self.closed.set()

    def delays_ms(self):
        ends = list(itertools.accumulate(map(len, self.pieces)))
        stamps = re.finditer(rb" t(\d+)e", b"".join(self.pieces))
        return [(self.times[bisect.bisect_left(ends, stamp.end())] - int(stamp[1])) / 1e6 for stamp in stamps]


async def delays(rig, proxy, load):
    """From the backend's write to the client's read: the median, the 99th percentile, and the CPU's share."""
    await rig.script(load)
    body = orjson.dumps(workloads.request("tool", 0))
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    listeners, cpu, began = [], proxy.cpu_seconds(), time.monotonic()
    for _ in range(load.streams):
        transport, listener = await asyncio.get_running_loop().create_connection(
            Listener, "127.0.0.1", proxy.port
        )
        transport.write(head % len(body) + body)
        listeners.append(listener)
        await asyncio.sleep(0.002)
    for listener in listeners:
        await listener.closed.wait()
    share = (proxy.cpu_seconds() - cpu) / (time.monotonic() - began)
    found = [delay for listener in listeners for delay in listener.delays_ms()]
    if len(found) != load.streams * load.tokens:
        raise SystemExit(f"{proxy.name} lost tokens")
    percentiles = statistics.quantiles(found, n=100)
    return percentiles[49], percentiles[98], share


async def crowd(rig, options):
    proxies = {name: await rig.start(name) for name in ("nginx", "sluicegate")}
    table("Load", "Proxy", "Delay at p50, ms", "At p99, ms", "Share of a core", "MB resident")
    for streams, rate, tokens in ((1, 100, 200), (64, 100, 400), (8, 500, 1500), (options.crowd, 40, 300)):
        load = Load("clock", tokens, rate, streams)
        rounds = [
            {name: await delays(rig, proxy, load) for name, proxy in proxies.items()}
            for _ in range(options.rounds)
        ]
        for name, proxy in proxies.items():
            figures = [
                round(statistics.median(one), 2) for one in zip(*(each[name] for each in rounds), strict=True)
            ]
            row(f"{load.streams} at {load.rate} tokens/s", name, *figures, proxy.resident_mb())


async def start(rig, options):
    async def seconds(backend):
        began = time.monotonic()
        (await rig.start("sluicegate", backend, warm=False)).close()
        return time.monotonic() - began

    table("From launch to a first reply", "llama.cpp", "TGI", "vLLM")
    row(
        "seconds",
        *await medians(options, [lambda k=kind: seconds(k) for kind in ("llamacpp", "tgi", "vllm")]),
    )


async def wide(rig, options):
    usual, holding = await rig.start("sluicegate"), await rig.start("sluicegate", "always-thinks")
    table("Input", "CPU", "Unit")
    for name, load in WIDE_LOADS.items():
        proxy = holding if load.kind == "held" else usual
        row(name, *await medians(options, [lambda p=proxy, n=load: rig.measure(p, n)]), unit(load))


async def features(rig, options):
    plain = await rig.start("sluicegate")
    table("Input", "Unit", "Chat", "Not streamed", "Messages", "Responses")
    for name, load in FEATURE_LOADS.items():
        apis = [api for api in APIS if api != "messages" or load.body != "logprobs"]
        costs = await medians(options, [lambda a=api, n=load: rig.measure(plain, n, a) for api in apis])
        row(name, unit(load), *(dict(zip(apis, costs, strict=True)).get(api, "") for api in APIS))

    with tempfile.TemporaryDirectory() as folder:
        capture = ["--capture-folder", f"{folder}/captures"]
        proxies = [
            plain,
            await rig.start("sluicegate", variables={"OTEL_EXPORTER_OTLP_ENDPOINT": rig.mock_url}),
            await rig.start("sluicegate", flags=capture),
            await rig.start("sluicegate", flags=[*capture, "--capture-sample", "1"]),
        ]
        table("Load", "Unit", "Plain", "Tracing", "Capture, none saved", "Capture, all saved")
        for name, load in (
            ("`tiny`", LOADS["tiny"]),
            ("`agent`", LOADS["agent"]),
            ("a long reply", LONG_REPLY),
        ):
            row(
                name,
                unit(load),
                *await medians(options, [lambda p=p, n=load: rig.measure(p, n) for p in proxies]),
            )
        for proxy in proxies[1:]:
            proxy.close()

    before = plain.cpu_seconds()
    for _ in range(200):
        async with rig.http.get(f"http://127.0.0.1:{plain.port}/metrics") as response:
            await response.read()
    print(f"\nA scrape of /metrics: {(plain.cpu_seconds() - before) / 200 * 1e3:.2f} ms")


PARTS = {part.__name__: part for part in (peers, change, paths, crowd, start, wide, features, profile)}


async def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument(
        "--parts", nargs="+", choices=PARTS, default=[part for part in PARTS if part != "profile"]
    )
    arguments.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="for the peers")
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments.add_argument("--before", type=Path, help="the `sluicegate` program of another build")
    arguments.add_argument("--crowd", type=int, default=2000, help="the most streams at once")
    options = arguments.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with Rig() as rig:
        for part in options.parts:
            await PARTS[part](rig, options)


if __name__ == "__main__":
    uvloop.run(main())
