"""Shares the process's file descriptors between clients and backends, so that they never run out."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, cast
lazy import resource  # not on Windows

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from sluicegate.core.errors import Overloaded
from sluicegate.core.settings import Settings
from sluicegate.core.work import Turns
from sluicegate.protocols.chat.reply import ChatCompletions

_PLENTY = 1 << 16
_SECONDS_TO_SPEAK = 1


def allow_open_files() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _PLENTY if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def _sockets() -> int:
    """The descriptors that are left by the program's own files, its workers and its health checks."""
    limit = _PLENTY if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(2, limit - limit // 32 - 32)


def stream_limit(settings: Settings) -> int:
    return min(settings.max_streams, _sockets() // 2)


class Connections:
    def __init__(self, settings: Settings, turns: Turns) -> None:
        self.settings, self._turns = settings, turns
        self.open: set[web.RequestHandler] = set()
        self.on_shed: Callable[[], None] = lambda: None
        self._silent_since: dict[web.RequestHandler, float] = {}  # the oldest first

    @property
    def limit(self) -> int:
        """Each stream's socket to its backend is set aside. An idle connection takes memory too."""
        return min(_sockets() - stream_limit(self.settings), max(1024, 4 * self.settings.max_streams))

    def _accept(self, server: web.Server) -> asyncio.Protocol:
        self._turns.note_connection()
        if len(self.open) >= self.limit:
            self.on_shed()
            if not self._drop_a_silent_one():
                return _Refusal()
        connection = _Connection(server, self.settings.idle_timeout, self._forget)
        self.open.add(connection)
        self._silent_since[connection] = monotonic()
        return connection

    def protocol_factory(self, server: web.Server) -> Callable[[], asyncio.Protocol]:
        """For a listener. A middleware could note each request too, but at several times the cost."""
        make_request = server.request_factory

        def make_noted_request(message: Any, payload: Any, protocol: Any, *rest: Any) -> web.BaseRequest:
            self._silent_since.pop(protocol, None)
            return make_request(message, payload, protocol, *rest)

        server.request_factory = make_noted_request
        return lambda: self._accept(server)

    def _forget(self, connection: web.RequestHandler) -> None:
        self.open.discard(connection)
        self._silent_since.pop(connection, None)

    def _drop_a_silent_one(self) -> bool:
        """Or else those that never send a request would keep out the rest, and the health probes."""
        oldest = next(iter(self._silent_since), None)
        if not oldest or monotonic() - self._silent_since[oldest] < _SECONDS_TO_SPEAK:
            return False
        self._forget(oldest)
        oldest.force_close()
        return True


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, patience: float, on_lost: Callable[[_Connection], None]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=patience,  # for the whole head of a request, also the first
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # `read_body` does it, within the limits
            read_bufsize=1 << 16,
        )
        self._on_lost = on_lost

    def log_exception(self, *args: Any, **kw: Any) -> None:
        if not isinstance(kw.get("exc_info"), HttpProcessingError):  # that client has been told, with a 400
            super().log_exception(*args, **kw)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._on_lost(self)
        super().connection_lost(exc)


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        body = orjson.dumps(ChatCompletions.error_body(Overloaded()))
        cast(asyncio.Transport, transport).write(
            b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        transport.close()
