"""The HTTP service: its routes, and the account that is kept of each request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from sluicegate.core.errors import ApiError, SetupError, forget_frames, reportable
from sluicegate.core.settings import Settings
from sluicegate.generation.capture import saving
from sluicegate.generation.validation.checker import Checker
from sluicegate.protocols.base import Reply
from sluicegate.protocols.chat.reply import ChatCompletions
from sluicegate.protocols.fields.sampling import read_default_sampling
from sluicegate.protocols.routes import PROTOCOLS
from sluicegate.routing.pool import Pool
from sluicegate.telemetry import captures
from sluicegate.telemetry.captures import Capture, CaptureFolder
from sluicegate.telemetry.metrics import Metrics
from sluicegate.telemetry.observer import Observer
from sluicegate.telemetry.otel import tracing_if_asked

from .admission import Admission, Ticket
from .chat import ChatRoute
from .cors import add_cors
from .drain import Drain
from .json_responses import error_response, json_response
from .keys import Keys
from .listing import Listing
from .passthrough import PassthroughRoute
from .reload import Reloader
from .snapshot import Snapshot

type Work = Callable[[web.Request, Snapshot, Ticket, Observer], Awaitable[web.StreamResponse]]


class Service:
    def __init__(self, settings: Settings) -> None:
        read_default_sampling(settings)
        self.metrics = Metrics()
        self.reloader = Reloader(settings, self._reconfigure, self.metrics)  # before any file is read
        self.pool = Pool(settings, self.metrics)
        self.admission = Admission(settings)
        self.checker = Checker()
        self.snapshot = self._snapshot_of(settings)
        self._drain = Drain(self.admission)
        self._captures = CaptureFolder(saving.encode, self.metrics)
        self._tracing = tracing_if_asked()
        self._new_observer = self._tracing.observer if self._tracing else Observer
        self._relay = self._handler("passthrough", ChatCompletions, PassthroughRoute(self.admission))
        self.metrics.requests_in_flight.set_function(lambda: len(self.admission.active))

    def app(self) -> web.Application:
        app = web.Application()
        add_cors(app, lambda: self.snapshot)
        for path, protocol in PROTOCOLS.items():
            app.router.add_post(
                path, self._handler(protocol.api, protocol, ChatRoute(protocol, self.admission, self.checker))
            )
        app.add_routes(Listing(lambda: self.snapshot).routes())
        app.router.add_get("/health", self._health)
        app.router.add_get("/livez", self._livez)
        app.router.add_get("/idle", self._drain.when_idle)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_route("*", "/{path:.*}", self._other)
        app.on_response_prepare.append(self._drain.on_response_prepare)
        app.cleanup_ctx.append(self._background)
        self.admission.install(app, self.metrics)
        return app

    async def _background(self, _: web.Application) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self.pool.run()), asyncio.create_task(self.reloader.run())]
        yield
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self.checker.close()
        await asyncio.to_thread(self._captures.close)
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    def _snapshot_of(self, settings: Settings) -> Snapshot:
        if not settings.capture_folder:
            return Snapshot(settings, Keys(settings), self.pool)
        captures.prepare(settings.capture_folder)
        return Snapshot(settings, Keys(settings), self.pool, saving.format_files(settings))

    async def _reconfigure(self, settings: Settings) -> None:
        read_default_sampling(settings)
        snapshot = await asyncio.to_thread(self._snapshot_of, settings)
        if self.snapshot.keys.are_needed and not (snapshot.keys.are_needed or settings.allow_anonymous):
            raise SetupError("the new settings have no client key; set allow_anonymous if that is intended")
        await self.pool.reconfigure(settings)
        self.admission.reconfigure(settings)
        self.snapshot = snapshot
        logging.getLogger("sluicegate").setLevel(settings.log_level.upper())

    def _handler(self, api: str, protocol: type[Reply], work: Work) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            snapshot, ticket, status = self.snapshot, Ticket(), None
            settings = snapshot.settings
            observer = self._new_observer(api, request.headers, self.metrics, settings.forward_headers)
            if settings.capture_folder:
                observer.capture = Capture(self._captures, settings, snapshot.format_files)
            try:
                observer.key_name = snapshot.keys.authorize(request.headers)
                self._drain.check(request)
                self.admission.enter(ticket)
                response = await work(request, snapshot, ticket, observer)
                status = response.status
            except ConnectionError:
                return web.Response(status=499)  # nobody is there to see it
            except Exception as error:
                observer.error = reportable(error)
                response = error_response(protocol, observer.error, observer.reply_headers)
                status = response.status
            finally:
                forget_frames(observer.error)
                self.admission.leave(ticket)
                observer.close(status)
            if self.admission.is_draining:
                response.force_close()  # so that the client's next try can reach another proxy
            return response

        return handle

    async def _health(self, _: web.Request) -> web.Response:
        is_ready = any(replica.ready for replica in self.pool.replicas)
        status = "draining" if self.admission.is_draining else "ok" if is_ready else "no backend is ready"
        return json_response({"status": status}, 200 if status == "ok" else 503)

    async def _livez(self, _: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        for model in self.pool.models().values():
            self.metrics.of_model(model.name, model.format.name)
            for name in self.snapshot.keys.names:
                self.metrics.add_key_series(name, model.name)
        return web.Response(body=self.metrics.exposition(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _other(self, request: web.Request) -> web.StreamResponse:
        """The paths to relay have no routes of their own, since a reload can change them."""
        is_relayed = request.path in self.snapshot.settings.passthrough
        if is_relayed and request.method == "POST":
            return await self._relay(request)
        error = ApiError("there is no such route", status=404, code="not_found")
        if request.path in PROTOCOLS or is_relayed:
            error = ApiError("this route takes POST", status=405, code="method_not_allowed")
        nearest = (protocol for path, protocol in PROTOCOLS.items() if request.path.startswith(path))
        return error_response(next(nearest, ChatCompletions), error)
