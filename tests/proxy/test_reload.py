"""Settings that change while the proxy runs."""

import asyncio
import itertools
import json
import logging
import signal
import sys

import aiohttp
import pytest

from sluicegate.cli.serve import listening
from sluicegate.core.settings import Settings
from sluicegate.server.app import Service
from support.backend import TEMPLATES
from support.proxy import Proxy, Result, eventually

HERMES = (TEMPLATES / "hermes.jinja").read_text()


class Mount:
    """A folder that changes as a mounted Secret or ConfigMap does: by swapping one link."""

    def __init__(self, folder, files):
        self.folder, self._versions, self._files = folder, itertools.count(), {}
        folder.mkdir()
        self.update(files)

    def update(self, files):
        self._files |= files
        (version := self.folder / f"..{next(self._versions)}").mkdir()
        for name, text in self._files.items():
            (version / name).write_text(text)
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").rename(self.folder / "..data")
        for name in self._files:
            if not (self.folder / name).is_symlink():
                (self.folder / name).symlink_to(f"..data/{name}")


@pytest.fixture
def start_mounted(cleanup, tmp_path):
    """Gives the proxy, and a function that changes its files and waits for the reload's outcome."""

    async def start(config, **files):
        mount = Mount(tmp_path / "mount", {"config": config.replace("@", str(tmp_path / "mount")), **files})
        service = Service(Settings.load(config=mount.folder / "config", reload_interval=0.01))
        url = await cleanup.enter_async_context(listening(service.app(), "127.0.0.1", 0))
        proxy = Proxy(url, await cleanup.enter_async_context(aiohttp.ClientSession()))
        await eventually(proxy.is_ready)

        async def change(outcome="applied", **files):
            before = await proxy.metric("reloads_total", outcome=outcome)
            mount.update({name: text.replace("@", str(mount.folder)) for name, text in files.items()})

            async def has_reloaded():
                return await proxy.metric("reloads_total", outcome=outcome) > before

            await eventually(has_reloaded)

        return proxy, change

    return start


async def statuses(proxy, *keys):
    return [(await proxy.chat(headers={"X-Api-Key": key})).status for key in keys]


async def test_a_revoked_key_stops_working_and_its_stream_finishes(start_backend, start_mounted):
    backend, go_on, under_way = await start_backend(), asyncio.Event(), Result()
    proxy, change = await start_mounted(f'backend = "{backend.url}"\napi_key_file = "@/keys"', keys="old")
    backend.say("One", go_on, " two")
    reply = asyncio.create_task(proxy.chat(under_way, {"X-Api-Key": "old"}))
    await eventually(lambda: under_way.content)
    await change(keys="new")
    go_on.set()
    assert await statuses(proxy, "old", "new") == [401, 200]
    assert await reply == Result("", "One two", [], "stop")


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("keys", "", "holds no key"),
        ("template", "{% if %}", "not valid Jinja"),
        ("config", "prot = 1", "prot: unknown key"),
        ("config", 'backend = "URL"', "no client key"),
        ("config", 'backend = "URL"\napi_key = "new"\nfamily = "nobody"', "no family is named"),
    ],
)
async def test_a_bad_file_changes_nothing(start_backend, start_mounted, caplog, name, text, problem):
    backend = await start_backend()
    good = {"keys": "old", "template": HERMES}
    config = f'backend = "{backend.url}"\napi_key_file = "@/keys"\nchat_template = "@/template"'
    proxy, change = await start_mounted(config, **good)
    await change("failed", **{"keys": "new", name: text.replace("URL", backend.url)})
    assert await statuses(proxy, "old", "new", "") == [200, 401, 401]
    assert await proxy.metric("reload_failing") == 1
    assert problem in next(one.fields["problem"] for one in caplog.records if one.levelname == "ERROR")
    await change(config=config, **good | {"keys": "new"})
    assert (await statuses(proxy, "old", "new"), await proxy.metric("reload_failing")) == ([401, 200], 0)


async def test_a_file_that_comes_after_the_config_that_names_it_is_noticed(start_backend, start_mounted):
    config = f'backend = "{(await start_backend()).url}"\n'
    proxy, change = await start_mounted(config)
    await change("failed", config=config + 'api_key_file = "@/keys"')
    await change(keys="new")
    assert await statuses(proxy, "old", "new") == [401, 200]


async def test_families_limits_and_routes_change_and_a_port_is_said_not_to(
    start_backend, start_mounted, caplog
):
    caplog.set_level(logging.INFO, "sluicegate")
    backend, family = await start_backend(), '[thought]\nopen = "(("\nclose = "{}"'
    config = f'backend = "{backend.url}"\nfamily = "own"\nfamily_path = ["@"]\n'
    proxy, change = await start_mounted(config, **{"own.toml": family.format("))")})
    backend.say("((a))b]]c")
    assert (await proxy.chat()).content == "b]]c"
    await change(**{"own.toml": family.format("]]")})
    assert (await proxy.chat()).content == "c"
    first = next(record.fields for record in caplog.records if record.msg == "reloaded")
    assert first["changed"] == [] and any(file.endswith("own.toml") for file in first["changed_files"])
    await change(config=config + 'port = 1\nmax_streams = 1\npassthrough = ["/tokenize"]')
    assert (await proxy.chat(n=2)).status == 400
    assert (await proxy.http.post(proxy.url + "/tokenize", json={"content": "a"})).status == 200
    said = {record.msg: record.fields for record in caplog.records if hasattr(record, "fields")}
    assert said["these settings change only at a restart"] == {"settings": ["port"]}
    assert set(said["reloaded"]["changed"]) == {"max_streams", "passthrough"}


async def test_reloads_under_load_lose_no_reply(start_backend, start_mounted):
    backends = [await start_backend() for _ in range(2)]
    for backend in backends:
        backend.say("<think>Hm", 0.02, "</think>Sun", 0.02, "ny")
    config = 'backend = "{}"\nchat_template = "@/template"'
    proxy, change = await start_mounted(config.format(backends[0].url), template=HERMES)
    results, done = [], asyncio.Event()

    async def keep_asking():
        while not done.is_set():
            results.append(await proxy.chat())

    async with asyncio.TaskGroup() as clients:
        for _ in range(8):
            clients.create_task(keep_asking())
        try:
            for number in range(1, 7):
                backend, mark = backends[number // 2 % 2], f"Version {number}."
                await change(config=config.format(backend.url), template=mark + HERMES)
                await eventually(lambda b=backend, m=mark: any(m in ask.prompt for ask in b.asks))
        finally:
            done.set()
    assert [(one, one.error) for one in results if one != Result("Hm", "Sunny", [], "stop")] == []


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="there is no SIGHUP here")
async def test_sighup_reloads_the_program(start_backend, tmp_path):
    (keys := tmp_path / "keys").write_text("old")
    flags = f"--backend={(await start_backend()).url}", f"--api-key-file={keys}", "--reload-interval=0"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sluicegate", "serve", "--port=0", *flags, stderr=asyncio.subprocess.PIPE
    )

    async def logged(message):
        async with asyncio.timeout(60):
            while (line := json.loads(await process.stderr.readline()))["message"] != message:
                pass
        return line

    try:
        async with aiohttp.ClientSession() as http:
            proxy = Proxy((await logged("listening"))["url"], http)
            await eventually(proxy.is_ready, 60)
            keys.write_text("new")
            process.send_signal(signal.SIGHUP)
            await logged("reloaded")
            assert await statuses(proxy, "old", "new") == [401, 200]
    finally:
        process.terminate()
        await process.communicate()
