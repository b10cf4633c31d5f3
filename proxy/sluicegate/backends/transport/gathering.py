"""Reads a busy process's streams on a tick, and not as each token arrives.

A read and a write cost several times what parsing a token does, and both cost the same for a few tokens as
for one. A gathered connection is paused, so that nothing wakes the process, and is read here instead.
"""

import asyncio
import functools
import selectors
import socket
from collections.abc import Callable
from time import monotonic
from typing import Protocol

BUSY_TOKENS_PER_SECOND = 1000
_QUIET_SHARE = 0.7  # of that rate, so that a load near it does not flap
_WINDOW_SECONDS = 0.1
FLOOD_BYTES = 1 << 15  # a stream that gives this much at a time has nothing to gain
_GROUP_SIZE = 64  # streams that are read before new requests and probes get a turn
_Group = getattr(selectors, "PollSelector", selectors.SelectSelector)  # neither takes a descriptor


class Source(Protocol):
    transport: asyncio.Transport

    def data_received(self, data: bytes) -> None: ...


class Gatherer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.writes: list[Callable[[], None]] | None = None  # to add to, while a tick's data is parsed
        self._is_busy = False
        self._tokens, self._counted_since = 0, monotonic()
        # None under TLS, where only its transport can read. The socket is borrowed from the transport.
        self._groups_of: dict[Source, tuple[selectors.BaseSelector, socket.socket] | None] = {}
        self._groups: list[selectors.BaseSelector] = []
        self._interval = self._tick_at = 0.0
        self._is_ticking = False

    def is_busy(self, tokens: int, now: float) -> bool:
        """Count some more tokens."""
        self._tokens += tokens
        if (seconds := now - self._counted_since) >= _WINDOW_SECONDS:
            share = self._tokens / seconds / BUSY_TOKENS_PER_SECOND
            self._is_busy, self._tokens, self._counted_since = (
                share >= (_QUIET_SHARE if self._is_busy else 1),
                0,
                now,
            )
        return self._is_busy

    def add(self, source: Source, interval: float) -> None:
        if source in self._groups_of or (transport := source.transport).is_closing():
            return
        transport.pause_reading()
        self._groups_of[source], self._interval = None, interval
        if not transport.get_extra_info("sslcontext"):
            raw = transport.get_extra_info("socket")
            borrowed = socket.socket(raw.family, raw.type, fileno=raw.fileno())
            borrowed.setblocking(False)
            (group := self._group_with_room()).register(borrowed, selectors.EVENT_READ, (source, borrowed))
            self._groups_of[source] = group, borrowed
        if not self._is_ticking:
            self._is_ticking, self._tick_at = True, monotonic()
            self._schedule()

    def remove(self, source: Source) -> None:
        """Due before its transport is closed, paused or used for anything else."""
        if source in self._groups_of:
            if place := self._groups_of.pop(source):
                group, borrowed = place
                group.unregister(borrowed)
                borrowed.detach()
            if not source.transport.is_closing():
                source.transport.resume_reading()

    def _group_with_room(self) -> selectors.BaseSelector:
        for group in self._groups:
            if len(group.get_map()) < _GROUP_SIZE:
                return group
        self._groups.append(_Group())
        return self._groups[-1]

    def _schedule(self) -> None:
        now = monotonic()
        self._tick_at = max(self._tick_at + self._interval, now)
        self._loop.call_later(self._tick_at - now, self._tick)

    def _tick(self) -> None:
        is_busy = self.is_busy(0, monotonic())
        for source in [one for one, place in self._groups_of.items() if not (place and is_busy)]:
            self.remove(source)
        self._groups = [group for group in self._groups if group.get_map()]
        self._read_from(0)

    def _read_from(self, number: int) -> None:
        """A group is asked what it has only now, so that no token misses a whole round by a moment."""
        if number < len(self._groups) and (group := self._groups[number]).get_map():
            self._serve([key.data for key, _ in group.select(0)])
        if number + 1 < len(self._groups):
            self._loop.call_soon(self._read_from, number + 1)
        elif self._groups_of:
            self._schedule()
        else:
            self._is_ticking = False

    def _serve(self, ready: list[tuple[Source, socket.socket]]) -> None:
        """All the reads, then all the parsing, then all the writes: each stays in the processor's caches."""
        received = [(one, _read(borrowed)) for one, borrowed in ready if not one.transport.is_closing()]
        self.writes = []
        for source, data in received:
            if data:
                source.data_received(data)
            else:  # its transport sees to the end
                self.remove(source)
        writes, self.writes = self.writes, None
        for write in writes:
            write()


def _read(borrowed: socket.socket) -> bytes:
    try:
        return borrowed.recv(2 * FLOOD_BYTES)
    except OSError:
        return b""


@functools.lru_cache(4)
def gatherer_of(loop: asyncio.AbstractEventLoop) -> Gatherer:
    """Load is a property of the event loop, whatever is served on it."""
    return Gatherer(loop)
