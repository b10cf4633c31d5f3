"""`sluicegate serve`: the proxy, until a signal stops it."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from sluicegate.core import allocator
from sluicegate.core.errors import SetupError
from sluicegate.core.settings import Settings
from sluicegate.server.admission import CONNECTIONS
from sluicegate.server.app import Service
from sluicegate.server.connections import allow_open_files
from sluicegate.telemetry import logs

log = logging.getLogger(__name__)

# The kernel would take megabytes for each slow client, which count as ours and hide whether it is reading.
_UNSENT_IN_KERNEL = 1 << 17


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Serve an application, and give its URL."""
    # Without handler_cancellation, a backend would go on generating for a client that has left.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        assert runner.server
        connections = app.get(CONNECTIONS)
        accept = connections.protocol_factory(runner.server) if connections else runner.server
        try:
            listener = await asyncio.get_running_loop().create_server(accept, host, port, backlog=2048)
        except OSError as error:
            raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        with contextlib.closing(listener):
            for one in listener.sockets if hasattr(socket, "TCP_NOTSENT_LOWAT") else ():
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_IN_KERNEL)
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.sockets[0].getsockname()[1]}"
    finally:
        await runner.cleanup()


async def until_signal() -> None:
    received = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        with contextlib.suppress(NotImplementedError):  # on Windows, Ctrl-C raises instead
            asyncio.get_running_loop().add_signal_handler(number, received.set)
    await received.wait()


async def serve(settings: Settings) -> None:
    allow_open_files()
    allocator.tune()
    sys.setswitchinterval(0.0005)  # how long the event loop waits for a thread to yield, at each socket
    with logs.never_blocking():
        await _serve(settings)


async def _serve(settings: Settings) -> None:
    service = Service(settings)
    if hasattr(signal, "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, service.reloader.ask)
    gc.freeze()  # the collector need not walk the imported modules again
    async with listening(service.app(), settings.host, settings.port) as url:
        log.info("listening", extra={"fields": {"url": url}})
        await until_signal()
        log.info("draining", extra={"fields": {"grace_seconds": settings.shutdown_grace}})
        waits = [asyncio.create_task(service.admission.drain()), asyncio.create_task(until_signal())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)  # a second signal does not wait
