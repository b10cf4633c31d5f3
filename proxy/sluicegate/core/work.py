"""Runs synchronous work that may be long, so that it does not hold up other replies.

What work will cost is seldom known beforehand: a template may take a second over 100 KB. So work begins in
the quickest place that its size allows. If it outstays that place, it is stopped and begun again in the next.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from operator import length_hint
from time import monotonic, thread_time

from . import allocator

LARGE_REQUEST_BYTES = 1 << 18
HEAVY_BYTES = 1 << 24
FEW_ITEMS = 256
_LOOP_SECONDS = 0.005  # for which one piece of work, or one burst of requests, may keep the event loop
_LONG_SECONDS = 0.1  # for which one may keep other long work waiting
_SECONDS_BETWEEN_LOOKS = 0.001
_TURNS_TO_ACCEPT = 32

# One thread each: more would only share the interpreter's lock, and multiply the memory in use.
_LONG_THREAD, _HEAVY_THREAD = ThreadPoolExecutor(1, "long-work"), ThreadPoolExecutor(1, "heavy-work")
_long_runs: set[_Run] = set()  # under way or waiting
_heavy_runs: set[_Run] = set()


class Abandoned(BaseException):
    """The work should stop. Code that handles its own failures must let this pass."""


class OutOfTime(Exception):
    """The work needed more seconds of CPU than it was given."""


class _Displaced(OutOfTime):
    """The work has had its share of a thread that other work is waiting for."""


@dataclass(slots=True, eq=False)
class _Run:
    seconds: float
    loop: asyncio.AbstractEventLoop | None = None  # to give way to, if this is another thread
    # In CPU time, so that a busy machine does not make cheap work look dear. That clock is slow to read, and
    # most work is over before its first look, so it starts there.
    began: float | None = None
    gives_way_at: float = 0
    is_wanted: bool = True

    def __call__[Result](self, work: Callable[..., Result], arguments: tuple[object, ...]) -> Result:
        _current.run = self
        try:
            return work(*arguments)
        except Abandoned:
            pass  # raising in here would keep all that the work had built
        finally:
            _current.run = None
        raise OutOfTime if self.began and thread_time() - self.began > self.seconds else _Displaced

    async def on[Result](
        self, thread: Executor | None, work: Callable[..., Result], arguments: tuple[object, ...]
    ) -> Result:
        self.loop = asyncio.get_running_loop()
        try:
            return await self.loop.run_in_executor(thread, self, work, arguments)
        finally:
            self.is_wanted = False

    def look(self) -> None:
        now = thread_time()
        self.began = self.began or now
        spent = now - self.began
        is_in_the_way = spent > _LONG_SECONDS and self in _long_runs and len(_long_runs) > 1
        if is_in_the_way or spent > self.seconds or not self.is_wanted:
            raise Abandoned
        if self.loop and now > self.gives_way_at:
            # The loop needs the interpreter's lock anew for every socket, and would wait for it each time.
            has_turned, self.gives_way_at = threading.Event(), now + _LOOP_SECONDS
            self.loop.call_soon_threadsafe(self.loop.call_soon, has_turned.set)  # with a poll in between
            has_turned.wait(0.1)


class _Current(threading.local):
    run: _Run | None = None


_current = _Current()
_next_look = 0.0  # shared, since only one thread runs at a time and a global is quick to read


def checkpoint() -> None:
    """Long work calls this often, and gets `Abandoned` if it should stop."""
    global _next_look
    if monotonic() > _next_look:
        if run := _current.run:
            run.look()
        _next_look = monotonic() + _SECONDS_BETWEEN_LOOKS


def after_checkpoint[Value](value: Value) -> Value:
    if monotonic() > _next_look:
        checkpoint()
    return value


def paced[Item](items: Iterable[Item]) -> Iterable[Item]:
    """The same items, with a checkpoint at each if there are many."""
    return map(after_checkpoint, items) if length_hint(items) > FEW_ITEMS else items


async def compute[Result](
    size: int, work: Callable[..., Result], *arguments: object, seconds: float = math.inf, room: int = 0
) -> Result:
    """`size` is that of the input, in bytes. Work that calls `checkpoint` must be safe to run again.

    `room` is the memory to have ready, for work that copies a very long text.
    """
    if room:
        work, arguments = _with_room, (room, work, *arguments)
    if size <= LARGE_REQUEST_BYTES:
        try:
            return _Run(min(seconds, _LOOP_SECONDS))(work, arguments)
        except OutOfTime:
            pass
    if size <= HEAVY_BYTES:
        _long_runs.add(run := _Run(seconds))
        try:
            return await run.on(_LONG_THREAD, work, arguments)
        except _Displaced:
            pass
        finally:
            _long_runs.remove(run)
    _heavy_runs.add(run := _Run(seconds))
    try:
        return await run.on(_HEAVY_THREAD, work, arguments)
    finally:
        _heavy_runs.remove(run)


def has_long_work() -> bool:
    return bool(_long_runs or _heavy_runs)


def _with_room[Result](size: int, work: Callable[..., Result], *arguments: object) -> Result:
    allocator.make_room(size)
    return work(*arguments)


async def apart[Result](work: Callable[..., Result], *arguments: object, seconds: float) -> Result:
    """Run work that no request may hold up. If this is cancelled, it stops at its next checkpoint."""
    return await _Run(seconds).on(None, work, arguments)


class Turns:
    """Spreads a burst of quick work over several turns of the event loop, so that streams go on."""

    def __init__(self) -> None:
        self._ends_at = math.inf  # of this turn's share
        self._queue = asyncio.Lock()
        self._has_accepted = False

    def note_connection(self) -> None:
        """uvloop accepts one in a turn. At that pace, a health probe would wait behind a whole burst."""
        self._has_accepted = True

    async def take(self) -> None:
        if self._has_accepted or self._queue.locked() or monotonic() > self._ends_at:
            async with self._queue:
                for _ in range(_TURNS_TO_ACCEPT):
                    self._has_accepted = False
                    await asyncio.sleep(0)
                    if not self._has_accepted:
                        break
        if self._ends_at == math.inf:
            self._ends_at = monotonic() + _LOOP_SECONDS
            asyncio.get_running_loop().call_soon(self._turned)

    def _turned(self) -> None:
        self._ends_at = math.inf
