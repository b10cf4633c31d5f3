"""A streamed response that plain callbacks can write to.

Bytes go from the backend's socket callback straight to the client's transport, and no task wakes for them.
"""

import asyncio
import contextlib
import math
import socket
import struct
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Self

from aiohttp import HttpVersion11, web

from sluicegate.backends.transport.http import Exchange
from sluicegate.core.settings import Settings

# asyncio's own marks: `drain` waits from above the first until below the second.
_BEHIND_BYTES, _CAUGHT_UP_BYTES = 1 << 16, 1 << 14


class ClientStream:
    """Written to within a `with` block, and then closed. A client that is gone cancels its handler."""

    def __init__(
        self, request: web.Request, settings: Settings, keep_alive: Callable[[], bytes] | None = None
    ) -> None:
        self.response: web.StreamResponse | None = None
        self._pending: list[bytes] = []
        self.add = self._pending.append
        self._request, self._settings, self._keep_alive = request, settings, keep_alive
        self._transport: asyncio.Transport | None = None  # set once the headers are out
        self._is_chunked = request.version >= HttpVersion11
        self._paused: list[Exchange] = []
        self._task: asyncio.Task[None] | None = None  # sends the headers, or waits for a slow client
        self._timer: asyncio.TimerHandle | None = None
        self._sent_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def open(self, response: web.StreamResponse) -> None:
        """Until this is called, a failure can still get its own HTTP status."""
        self.response = response
        if not self._is_chunked:
            response.force_close()  # only that can end the body, even if the client asks for keep-alive
        self._task = asyncio.create_task(self._send_headers(response), eager_start=True)
        self._sent_at = monotonic()
        if self._keep_alive:
            self._break_silence(self._keep_alive)

    async def _send_headers(self, response: web.StreamResponse) -> None:
        with contextlib.suppress(ConnectionError):
            await response.prepare(self._request)
            self._transport = self._request.transport

    def flush(self, source: Exchange | None) -> None:
        """Send what was added. If the client is behind, stop reading from `source` until it catches up."""
        transport, data = self._transport, b"".join(self._pending)
        if not data or transport is None or transport.is_closing():
            return
        self._pending.clear()
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        self._sent_at = monotonic()
        if transport.get_write_buffer_size() > _BEHIND_BYTES and source and not source.paused:
            source.pause()
            self._paused.append(source)
            if len(self._paused) == 1:
                self._task = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        with contextlib.suppress(ConnectionError):
            await _within_patience(self._request.writer.drain(), self._request, self._settings)
            while self._paused:
                self._paused.pop().resume()

    def _break_silence(self, keep_alive: Callable[[], bytes]) -> None:
        interval = self._settings.keep_alive_seconds
        if (left := self._sent_at + interval - monotonic()) <= 0 and not self._paused:
            self.add(keep_alive())
            self.flush(None)
        wait = max(left, 0.001) if left > 0 else interval
        self._timer = asyncio.get_running_loop().call_later(wait, self._break_silence, keep_alive)

    def unsent_bytes(self) -> int:
        return sum(map(len, self._pending)) + _buffered(self._request)

    async def close(self) -> web.StreamResponse:
        assert self.response and self._task
        await self._task
        if not self._transport:
            raise ConnectionResetError("the client has left")
        is_behind = self.unsent_bytes() >= _CAUGHT_UP_BYTES
        ending = self.response.write_eof(b"".join(self._pending))
        await (_within_patience(ending, self._request, self._settings) if is_behind else ending)
        return self.response


async def send_whole(request: web.Request, response: web.Response, settings: Settings) -> web.Response:
    """Left to aiohttp, a large body would wait for ever on a stuck client, and a shutdown would not wait."""
    if (response.content_length or 0) > _BEHIND_BYTES:
        await response.prepare(request)
        await _within_patience(response.write_eof(), request, settings)
    return response


async def _within_patience(
    sending: Coroutine[Any, Any, None], request: web.Request, settings: Settings
) -> None:
    """A client may be as slow as it likes, so long as it takes something in each `idle_timeout`."""
    task, unsent = asyncio.create_task(sending, eager_start=True), math.inf
    try:
        while not task.done():
            before, unsent = unsent, _buffered(request)
            if unsent >= before:
                reset(request)
                raise ConnectionResetError("the client stopped reading")
            await asyncio.wait([task], timeout=settings.idle_timeout)
        task.result()
    finally:
        task.cancel()


def _buffered(request: web.Request) -> int:
    return request.transport.get_write_buffer_size() if request.transport else 0


def reset(request: web.Request) -> None:
    """Break the connection. To an HTTP/1.0 client, a plain close would look like the end of a whole body."""
    if transport := request.transport:
        with contextlib.suppress(OSError):
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.abort()
