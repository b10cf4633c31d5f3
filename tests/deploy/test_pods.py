"""The command, environment, probes and hooks of the rendered manifests, around a real proxy."""

import asyncio
import re
import subprocess
import sys

import pytest

from deploy.pod import Pod
from deploy.programs import DEPLOY, free_ports, helm, kustomize, program
from support.backend import BACKENDS, STALL
from support.proxy import Result, eventually

KEYS = {"api-key": "for-clients", "backend-api-key": "for-the-backend"}
AUTHORIZED = {"Authorization": "Bearer for-clients"}


def gateway(backend, root, **values):
    documents = helm(backends=[backend.url], **values)
    port = next(port for port in free_ports(2) if port != backend.port)
    return Pod(documents, root, {8000: port}, {"keys": KEYS})


def sidecar(example, backend, root, secrets=None):
    documents = kustomize(DEPLOY / "examples" / example)
    port = next(port for port in free_ports(2) if port != backend.port)
    pod = Pod(documents, root, {8800: port, {"llamacpp": 8080, "tgi": 80}[example]: backend.port}, secrets)
    assert pod.spec["containers"][0]["ports"] == [{"containerPort": backend.port}]
    if model := pod.environment.get("SLUICEGATE_TOKENIZER"):  # as if the hub had given it
        assert pod.environment["HF_HOME"].startswith(str(root))
        cached = root / pod.environment["HF_HOME"] / "hub" / f"models--{model.replace('/', '--')}"
        for folder in ("refs", "snapshots"):
            (cached / folder).mkdir(parents=True)
        (cached / "refs/main").write_text("0" * 40)
        backend.write_tokenizer(cached / "snapshots" / ("0" * 40))
    return pod


@pytest.mark.parametrize("way", ["llamacpp", "tgi", "gateway"])
async def test_the_proxy_starts_before_its_backend(way, tmp_path, cleanup):
    backend = BACKENDS["tgi" if way == "tgi" else "llamacpp"](key=KEYS["backend-api-key"])
    (backend.port,) = free_ports(1)
    if way == "gateway":
        pod = gateway(
            backend, tmp_path, secrets={"apiKey": {"name": "keys"}, "backendApiKey": {"name": "keys"}}
        )
    else:
        pod = sidecar(way, backend, tmp_path, {"sluicegate": KEYS})
    proxy = await pod.start(cleanup)
    assert (await pod.probe("liveness"), await pod.probe("readiness")) == (True, False)

    cleanup.push_async_callback((await backend.start()).stop)
    await eventually(lambda: pod.probe("readiness"), 60)
    backend.say("<think>Plan</think>Sunny")
    assert await proxy.chat(headers=AUTHORIZED) == Result("Plan", "Sunny", [], "stop")
    assert (await proxy.chat()).status == 401


async def half_a_reply(pod, backend, cleanup):
    proxy = await pod.start(cleanup)
    await eventually(lambda: pod.probe("readiness"), 60)
    gate, result = asyncio.Event(), Result()
    backend.say("Sun", gate, "ny")
    reading = asyncio.create_task(proxy.chat(into=result))
    await eventually(lambda: result.content)
    return gate, reading


async def test_the_backends_hook_waits_for_the_sidecars_streams(start_backend, tmp_path, cleanup):
    program("curl")
    backend = await start_backend()
    pod = sidecar("llamacpp", backend, tmp_path)
    gate, reading = await half_a_reply(pod, backend, cleanup)
    async with pod.pre_stop() as hook:
        with pytest.raises(subprocess.TimeoutExpired):
            await asyncio.to_thread(hook.wait, 0.5)
        gate.set()
    await backend.stop()
    assert await reading == Result("", "Sunny", [], "stop")


async def test_the_gateway_finishes_its_streams_after_sigterm(start_backend, tmp_path, cleanup):
    backend = await start_backend()
    pod = gateway(backend, tmp_path, shutdown={"delaySeconds": 0})
    gate, reading = await half_a_reply(pod, backend, cleanup)
    async with pod.pre_stop():
        assert await pod.probe("readiness")
    pod.process.terminate()

    async def is_unready():
        return not await pod.probe("readiness")

    await eventually(is_unready)
    gate.set()
    assert await reading == Result("", "Sunny", [], "stop")
    assert await asyncio.to_thread(pod.process.wait, 30) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="the process's metrics come from /proc")
async def test_a_thousand_streams_fit_in_the_memory_request(start_backend, tmp_path, cleanup):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    backend = await start_backend()
    pod = gateway(backend, tmp_path, settings={"log_level": "error"})
    proxy = await pod.start(cleanup)
    await eventually(lambda: pod.probe("readiness"), 60)

    async def resident_mib():
        async with proxy.http.get(proxy.url + "/metrics") as response:
            return float(re.search(r"\nprocess_resident_memory_bytes (.+)", await response.text())[1]) / 2**20

    idle, reply = await resident_mib(), "word " * 800
    backend.script = lambda ask: [reply, STALL]
    backend.encode = lambda text, *_: [0]  # or the scripted backend would take longer than the proxy
    messages, results = [{"role": "user", "content": "word " * 3200}], [Result() for _ in range(1000)]
    readers = [asyncio.create_task(proxy.chat(into=result, messages=messages)) for result in results]
    await eventually(lambda: all(result.content for result in results), 120)
    busy = await resident_mib()
    for reader in readers:
        reader.cancel()
    await asyncio.wait(readers)
    print(f"resident: {idle:.0f} MiB idle, {busy:.0f} MiB with 1,000 streams")
    assert busy < int(pod.container["resources"]["requests"]["memory"].removesuffix("Mi"))
    assert (
        sidecar("llamacpp", backend, tmp_path).container["resources"]["requests"]["memory"]
        == (pod.container["resources"]["requests"]["memory"])
    )
