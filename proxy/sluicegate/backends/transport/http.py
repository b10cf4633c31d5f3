"""A small HTTP/1.1 client that hands a reply's body to a callback, straight from the socket.

A general client wakes a task for every chunk, which costs more than all the parsing of a token.
The protocol itself is parsed by httptools.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, cast

import httptools
import orjson

from sluicegate.core.errors import BackendError, NoAnswer

from .gathering import gatherer_of

LOOK_SECONDS = 2  # the longest between looks at a timeout, so that a new one seldom needs a new timer
_MAX_HEAD_BYTES = 1 << 16
_TLS_SLICE_BYTES = 1 << 18  # what is written is encrypted, and so copied, at once
_SECOND_LOOK_SECONDS = 0.02


class Exchange:
    """One request's reply. By default the body is collected; a subclass can stream it instead."""

    max_bytes = 1 << 27  # of a collected body; the tokens of a large prompt take the most

    def __init__(self, timeout: float) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.timeout = timeout  # for the next sign of life
        self.alive_at = self.sent_at = monotonic()
        self.sent_bytes = 0
        self.paused = False
        self.connection: Connection | None = None

    def receive(self, data: bytes) -> None:
        self.alive_at = monotonic()
        self.body += data
        if len(self.body) > self.max_bytes:
            raise BackendError("the backend's reply is too large", "backend_protocol")

    def has_progressed(self, since: float) -> bool:
        return self.alive_at > max(since, self.sent_at)

    def json(self) -> Any:
        """None if the body is not JSON."""
        try:
            return orjson.loads(self.body)
        except ValueError:
            return None

    def expect_within(self, timeout: float) -> None:
        self.timeout, self.alive_at = timeout, monotonic()
        if timeout < LOOK_SECONDS and self.connection:
            self.connection.watch()

    def pause(self) -> None:
        self.paused = True
        if self.connection and not self.connection.transport.is_closing():
            self.connection.stop_gathering()
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        self.paused, self.alive_at = False, monotonic()
        if self.connection and not self.connection.transport.is_closing():
            self.connection.transport.resume_reading()

    def abort(self, reason: Exception) -> None:
        if self.connection:
            self.connection.fail(reason)

    def close(self) -> None:
        """End the exchange as it stands."""
        if self.connection:
            self.connection.succeed()

    def half_close(self) -> bool:
        """Tell the server that we are leaving, and wait for it to close. False over TLS, which cannot."""
        if not (self.connection and self.connection.transport.can_write_eof()):
            return False
        self.connection.stop_gathering()
        self.resume()
        self.connection.is_half_closed = True
        self.connection.transport.write_eof()
        return True


def grace(lateness: float) -> float:
    """A deadline that passed while our own loop stood still proves nothing: the answer may be unread."""
    return lateness + _SECOND_LOOK_SECONDS


class Stale(BackendError):
    """The connection closed before any reply, as a kept one may at the moment that it is reused."""


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, opened: set[Connection], is_tls: bool) -> None:
        self._opened, self._is_tls = opened, is_tls
        self._unsent: deque[memoryview] = deque()
        self._may_write = True
        self._loop = asyncio.get_running_loop()
        self.gatherer = gatherer_of(self._loop)
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parse = (parser := httptools.HttpResponseParser(self)).feed_data
        self._parser = parser
        self.exchange: Exchange | None = None
        self._done: asyncio.Future[None] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes = 0
        self.is_complete = self.reusable = self.is_half_closed = False
        self.idle_since = 0.0

    async def run(self, request: Sequence[bytes], exchange: Exchange) -> None:
        if self.transport.is_closing():  # as soon as it was made, so no callback is left to say so
            raise BackendError("the backend closed the connection at once", "backend_disconnected")
        self.exchange, exchange.connection = exchange, self
        self._done = self._loop.create_future()
        self._head_bytes, self.is_complete, self.reusable = 0, False, False
        if self._is_tls:
            self._unsent.extend(map(memoryview, filter(None, request)))
            self._write_slices()
        else:
            self.transport.writelines(filter(None, request))  # an empty piece would never be done
        exchange.sent_at = exchange.alive_at = monotonic()
        exchange.sent_bytes = sum(map(len, request))
        self.watch()
        try:
            await self._done
        finally:
            self.exchange = exchange.connection = None
            self._set_timer(None)
            self.stop_gathering()
            # A reply can come before all of its request has gone, as a refusal does.
            is_spoiled = self.is_half_closed or bool(self._unsent) or self.transport.get_write_buffer_size()
            self._unsent.clear()
            if not self.reusable or self.transport.is_closing() or is_spoiled:
                self.reusable = False
                self.transport.abort()  # which is how a backend learns to stop generating
            elif exchange.paused:
                self.transport.resume_reading()

    def stop_gathering(self) -> None:
        self.gatherer.remove(self)

    def _write_slices(self) -> None:
        while self._unsent and self._may_write and not self.transport.is_closing():
            piece = self._unsent.popleft()
            if rest := piece[_TLS_SLICE_BYTES:]:
                self._unsent.appendleft(rest)
            self.transport.write(piece[:_TLS_SLICE_BYTES])
            if rest:  # a fast peer never makes us pause, and other replies need their turn
                self._loop.call_soon(self._write_slices)
                return

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._loop.call_soon(self._write_slices)

    def _set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer

    def watch(self, is_second_look: bool = False) -> None:
        """Fail the exchange if it has been silent too long, or else look again when it could have been."""
        if exchange := self.exchange:
            left = exchange.timeout - (0 if exchange.paused else monotonic() - exchange.alive_at)
            if left > 0:
                self._set_timer(self._loop.call_later(min(left + 0.001, LOOK_SECONDS), self.watch))
            elif not is_second_look:
                self._set_timer(self._loop.call_later(grace(-left), self.watch, True))
            else:
                self.fail(
                    NoAnswer(f"the backend sent nothing for {exchange.timeout:g} s", "backend_timeout", 504)
                )

    def fail(self, reason: Exception) -> None:
        self.exchange = None
        if not self._done.done():
            self._done.set_exception(reason)

    def succeed(self) -> None:
        self.exchange = None
        if not self._done.done():
            self._done.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._opened.add(self)

    def data_received(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:
            self.transport.abort()
            return
        try:
            self._parse(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self.reusable = False
            self.fail(BackendError("the backend's reply is not valid HTTP", "backend_protocol"))
            return
        if pieces := self._pieces:
            body = b"".join(pieces)
            pieces.clear()
            try:
                exchange.receive(body)
            except Exception as reason:  # raised in the task that awaits the exchange
                self.fail(reason)
        elif not exchange.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.fail(BackendError("the backend's headers are too large", "backend_protocol"))
        if self.is_complete:
            self.succeed()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.exchange and not self.exchange.status:
            self.exchange.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self.exchange and (status := self._parser.get_status_code()) >= 200:
            self.exchange.status = status

    def on_message_complete(self) -> None:
        if self.exchange and self.exchange.status:
            self.is_complete, self.reusable = True, self._parser.should_keep_alive()

    def connection_lost(self, error: Exception | None) -> None:
        self._opened.discard(self)
        self.stop_gathering()
        exchange = self.exchange
        if (
            exchange
            and not error
            and exchange.status
            and not exchange.headers.keys() & {b"content-length", b"transfer-encoding"}
        ):
            self.succeed()  # such a body ends with its connection
        elif exchange:
            kind = BackendError if exchange.status or self._head_bytes else Stale
            self.fail(
                kind(
                    "the backend closed the connection before its reply was complete", "backend_disconnected"
                )
            )
