"""Gathers the tokens of many streams into one wake-up of the process.

Waking with cold caches costs several times as much as the work on a token. So while tokens of different
streams come close together, the event loop looks at its sockets only once a period, and sends what it has
read in one go. A lone stream never waits, and a loop that is already behind never rests.
"""

import asyncio
from collections.abc import Callable
from time import monotonic, sleep

from .http import Exchange

Flush = Callable[[Exchange], None]


class Pacer:
    def __init__(self, period: float) -> None:
        self._period = period
        self._last_source = 0
        self._batch: list[tuple[Flush, Exchange]] = []
        self._woke_at = 0.0

    def flush_soon(self, flush: Flush, source: Exchange) -> None:
        if id(source) == self._last_source:
            flush(source)
            return
        self._last_source = id(source)
        if not self._batch:
            asyncio.get_running_loop().call_soon(self._end_batch)
        self._batch.append((flush, source))

    def _end_batch(self) -> None:
        batch, self._batch = self._batch, []
        for flush, source in batch:
            flush(source)
        left = self._woke_at + self._period - monotonic()
        if left > 0 and (len(batch) > 1 or left > self._period / 2):
            sleep(left)  # it must block: a waiting loop would wake for the very next token
        self._woke_at = monotonic()
