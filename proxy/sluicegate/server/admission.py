"""How much may be in flight at once: replies, and the memory that their requests hold."""

import asyncio
import gc
import itertools
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from sluicegate.core import allocator
from sluicegate.core.errors import ApiError, invalid, shutting_down, too_large
from sluicegate.core.settings import Settings
from sluicegate.core.settings.limits import OWN_MEMORY_BYTES
from sluicegate.core.work import Turns
from sluicegate.telemetry import logs
from sluicegate.telemetry.metrics import Metrics

from .connections import Connections, stream_limit
from .many_values import ManyValues

_STREAM_BYTES = 40_000  # two sockets, a parser, and the tasks that join them
# Large requests leave room for ordinary ones, and those leave room for replies to grow.
_LARGE_HOLDING = 4 << 20
_SHARE_FOR_LARGE, _SHARE_FOR_NEW = 3 / 4, 15 / 16
_SWEEP_SECONDS = 0.25
_COUNTED_AT_ONCE = 32
_SWEEPS_TO_GIVE_BACK = 8


class Ticket:
    """One request's share of what is in flight. Work within `with ticket` ends in an error at `cut_off`."""

    admission: Admission  # set as it enters

    def __init__(self) -> None:
        self.streams = self.body_bytes = self.bytes = 0
        self.parts: dict[str, int] = {}
        self.reply_bytes: Callable[[], int] | None = None  # what the reply holds by now
        self._ending: Callable[[], ApiError] | None = None
        self._task: asyncio.Task[object] | None = None  # the one that is in a `with` block

    def hold(self, **parts: int) -> None:
        """Give the bytes that these parts of the request take from now on. More may be refused."""
        held = self.parts | parts
        if more := sum(held.values()) - self.bytes:
            self.admission.claim_memory(self, more)
        self.parts = held

    def __enter__(self) -> None:
        if self._ending:
            raise self._ending()
        self._task = asyncio.current_task()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        # With another cancellation left, the client has gone too.
        if self._ending and task and not task.uncancel() and failure is asyncio.CancelledError:
            raise self._ending() from None

    def cut_off(self, ending: Callable[[], ApiError] = shutting_down) -> None:
        if self._task and not self._ending:
            self._task.cancel()
        self._ending = ending


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.active: set[Ticket] = set()
        self.idle = asyncio.Event()
        self.idle.set()
        self.is_draining = False
        self.turns, self.many_values = Turns(), ManyValues()
        self.connections = Connections(settings, self.turns)
        self.reconfigure(settings)
        self._streams = self._body_bytes = self._bytes = 0
        self._has_freed = False  # since memory was last given back
        self._peak = 0  # since garbage was last collected

    def reconfigure(self, settings: Settings) -> None:
        self._settings = self.connections.settings = settings
        self._room = settings.max_memory_bytes - OWN_MEMORY_BYTES
        self._stream_limit = stream_limit(settings)

    def install(self, app: web.Application, metrics: Metrics) -> None:
        """Keep watch while the application runs, and show the use of each limit."""
        connections = app[CONNECTIONS] = self.connections
        app.cleanup_ctx.append(self._keep_sweeping)
        use = metrics.gauge("limit_use", "How much of a limited resource is in use.", "resource")
        limit = metrics.gauge("limit", "How much of a resource may be in use.", "resource")
        for resource, used, most in (
            ("memory_bytes", lambda: self._bytes, lambda: self._room),
            ("streams", lambda: self._streams, lambda: self._stream_limit),
            ("connections", lambda: len(connections.open), lambda: connections.limit),
        ):
            use.labels(resource).set_function(used)
            limit.labels(resource).set_function(most)
        connections.on_shed = metrics.counter("connections_shed", "Connections closed for lack of room.").inc
        dropped = metrics.counter("log_lines_dropped", "Log lines lost because their reader was behind.")
        dropped.labels().set_function(lambda: logs.dropped_lines)

    @property
    def is_short_of_memory(self) -> bool:
        return self._bytes > self._room // 4

    def enter(self, ticket: Ticket) -> None:
        """It takes no stream yet, so that slow uploads cannot use them up."""
        ticket.admission = self
        self.active.add(ticket)
        self.idle.clear()
        if self.is_draining:
            raise shutting_down()
        self._check_streams(1)

    def claim_streams(self, ticket: Ticket, streams: int) -> None:
        self._check_streams(streams)
        ticket.hold(streams=streams * _STREAM_BYTES)
        self._streams += streams
        ticket.streams += streams

    def _check_streams(self, more: int) -> None:
        limit = self._stream_limit
        if more > limit:
            raise invalid("n", f"the limit is {limit} replies in flight")
        if self._streams + more > limit:
            raise ApiError(f"the limit is {limit} replies in flight", status=429, code="too_many_streams")

    def claim_body(self, ticket: Ticket, size: int) -> None:
        """`size` is what has arrived of the request's body."""
        others, limit = self._body_bytes - ticket.body_bytes, self._settings.max_total_body_bytes
        if limit and others and others + size > limit:
            raise ApiError(
                f"the limit is {limit} bytes of requests in flight", status=429, code="too_many_bytes"
            )
        ticket.hold(body=size)
        self._body_bytes, ticket.body_bytes = others + size, size

    def claim_memory(self, ticket: Ticket, more: int) -> None:
        if more > 0:
            needed = ticket.bytes + more
            most = self._room * (_SHARE_FOR_LARGE if needed > _LARGE_HOLDING else _SHARE_FOR_NEW)
            if needed > most:  # no retry could succeed
                problem = f"the request would take about {needed} bytes, more than max_memory_bytes allows"
                raise too_large(problem)
            if self._bytes + more > most:
                raise _out_of_memory()
        ticket.bytes += more
        self._bytes += more

    def leave(self, ticket: Ticket) -> None:
        """Due for every request, whether or not it got in."""
        self.active.discard(ticket)
        self._streams -= ticket.streams
        self._body_bytes -= ticket.body_bytes
        self._bytes -= ticket.bytes
        self._has_freed = True
        ticket.reply_bytes = None
        self.many_values.leave(ticket)
        if not self.active:
            self.idle.set()

    async def drain(self) -> None:
        """Take no more requests, give replies the grace period, and end the rest with an error."""
        self.is_draining = True
        for patience in (self._settings.shutdown_grace, 2):
            try:
                async with asyncio.timeout(patience):
                    await self.idle.wait()
            except TimeoutError:
                for ticket in self.active:
                    ticket.cut_off()

    async def _keep_sweeping(self, _: web.Application) -> AsyncIterator[None]:
        async def sweep() -> None:
            for number in itertools.count():
                await asyncio.sleep(_SWEEP_SECONDS)
                await self._count_replies()
                self._peak = max(self._peak, self._bytes)
                if self._has_freed and number % _SWEEPS_TO_GIVE_BACK == 0:
                    if self._peak > self._room // 16 and not self.active:
                        self._peak = 0
                        gc.collect()  # with nobody to stall; the few objects that it frees pin whole arenas
                    self._has_freed = False
                    if not await asyncio.to_thread(allocator.give_back):
                        self._has_freed = True

        task = asyncio.create_task(sweep())
        yield
        task.cancel()
        await asyncio.wait([task])

    async def _count_replies(self) -> None:
        """Counting at each token would cost too much. If memory has run out, the largest replies end."""
        for some in itertools.batched(list(self.active), _COUNTED_AT_ONCE, strict=False):
            for ticket in some:
                if ticket.reply_bytes:  # None once it has left
                    more = (size := ticket.reply_bytes()) - ticket.parts.get("reply", 0)
                    ticket.parts["reply"] = size
                    ticket.bytes += more
                    self._bytes += more
            await asyncio.sleep(0)
        if (excess := self._bytes - self._room) > 0:
            replying = (ticket for ticket in self.active if "reply" in ticket.parts)
            for ticket in sorted(replying, key=lambda ticket: -ticket.parts["reply"]):
                ticket.cut_off(_out_of_memory)
                if (excess := excess - ticket.bytes) <= 0:
                    break


def _out_of_memory() -> ApiError:
    return ApiError("the requests in flight take all of max_memory_bytes", status=429, code="too_many_bytes")


CONNECTIONS = web.AppKey("connections", Connections)
