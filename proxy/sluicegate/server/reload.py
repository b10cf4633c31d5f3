"""Reads the settings again, on a signal or when one of their files has changed."""

import asyncio
import contextlib
import logging
import stat
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from sluicegate.core.errors import SetupError
from sluicegate.core.settings import Settings
from sluicegate.telemetry.metrics import Metrics
from sluicegate_handlers import FamilyError

log = logging.getLogger(__name__)

NEEDS_RESTART = ("host", "port")
_READ_FROM_FOLDERS = (".toml", ".json", ".jinja")

type Stamps = dict[Path, tuple[int, int, int]]


class Reloader:
    """`apply` takes the new settings whole, or raises and changes nothing."""

    def __init__(
        self, settings: Settings, apply: Callable[[Settings], Awaitable[None]], metrics: Metrics
    ) -> None:
        self._settings, self._apply = settings, apply
        self._paths = set(settings.paths())
        self._read = _stamps(self._paths)  # as the files were when they were last read
        self._asked = asyncio.Event()
        reloads = metrics.counter("reloads", "Times that the settings were read again.", "outcome")
        self._applied, self._failed = reloads.labels("applied"), reloads.labels("failed")
        self._is_stale = metrics.gauge("reload_failing", "1 if the last reload failed, and changed nothing.")

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        seen = self._read
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout((self._paths and self._settings.reload_interval) or None):
                    await self._asked.wait()
            before, seen = seen, await asyncio.to_thread(_stamps, self._paths)
            # A file that is still changing may be half written.
            if self._asked.is_set() or seen == before != self._read:
                self._asked.clear()
                files = {file for file, _ in seen.items() ^ self._read.items()}
                self._read = seen
                await self._reload(sorted(map(str, files)))

    async def _reload(self, changed_files: list[str]) -> None:
        old = self._settings
        try:
            new = await asyncio.to_thread(old.loaded_again)
            await self._watch({*old.paths(), *new.paths()})  # if it fails, mending a new file will do
            kept = {name: was for name in NEEDS_RESTART if (was := getattr(old, name)) != getattr(new, name)}
            new = new.model_copy(update=kept)
            await self._apply(new)
        except Exception as error:
            is_operators = isinstance(error, SetupError | FamilyError)
            fields = {"problem": str(error) if is_operators else "the proxy failed"}
            log.error(
                "reload failed, so nothing changed", exc_info=not is_operators, extra={"fields": fields}
            )
            self._failed.inc()
            self._is_stale.set(1)
            return
        self._settings = new
        await self._watch(set(new.paths()))
        self._applied.inc()
        self._is_stale.set(0)
        changed = [name for name, value in new if value != getattr(old, name)]
        log.info("reloaded", extra={"fields": {"changed": changed, "changed_files": changed_files}})
        if kept:
            log.warning("these settings change only at a restart", extra={"fields": {"settings": list(kept)}})

    async def _watch(self, paths: set[Path]) -> None:
        still = {file: stamp for file, stamp in self._read.items() if {file, file.parent} & paths}
        self._read, self._paths = await asyncio.to_thread(_stamps, paths - self._paths) | still, paths


def _stamps(paths: Iterable[Path]) -> Stamps:
    """Links are followed each time, since Kubernetes updates a mounted file by swapping one."""
    stamps = {}
    for path in paths:
        files = [path]
        with contextlib.suppress(OSError):
            files = [file for file in path.iterdir() if file.suffix.lower() in _READ_FROM_FOLDERS]
        for file in files:
            with contextlib.suppress(OSError):
                if stat.S_ISREG((found := file.stat()).st_mode):
                    stamps[file] = found.st_ino, found.st_size, found.st_ctime_ns
    return stamps
