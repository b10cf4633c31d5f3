"""Puts off writes to clients until every backend socket that is ready has been read.

Each write runs much kernel code and wakes a client, so doing them together costs less than doing them
between the parsing of one token and the next. No write waits for a token that has not arrived.
"""

import asyncio
from collections.abc import Callable

from .http import Exchange

Flush = Callable[[Exchange], None]


class Batcher:
    def __init__(self) -> None:
        self._last_source = 0
        self._batch: list[tuple[Flush, Exchange]] = []

    def flush_soon(self, flush: Flush, source: Exchange) -> None:
        if id(source) == self._last_source:  # a lone stream would only pay for another turn of the loop
            flush(source)
            return
        self._last_source = id(source)
        if not self._batch:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._batch.append((flush, source))

    def _flush_all(self) -> None:
        batch, self._batch = self._batch, []
        for flush, source in batch:
            flush(source)
