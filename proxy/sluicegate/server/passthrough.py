"""Relays the backend's own routes that the operator has allowed, for clients that need no parsing."""

from time import monotonic

from aiohttp import web

from sluicegate.backends.failures import failure
from sluicegate.backends.transport.http import Exchange
from sluicegate.core.errors import ApiError
from sluicegate.core.settings import Settings
from sluicegate.core.work import compute
from sluicegate.routing.lease import Lease
from sluicegate.routing.replica import Replica
from sluicegate.telemetry.observer import Observer

from .admission import Admission, Ticket
from .body import fingerprint_of, read_body
from .client_stream import ClientStream, reset
from .relayed_body import model_in, with_fields
from .snapshot import Snapshot

_ANOTHER_MAY_DO_BETTER = (401, 403, 429, 500, 502, 503, 504)


class _Relay(Exchange):
    def __init__(self, stream: ClientStream, settings: Settings, observer: Observer) -> None:
        super().__init__(settings.first_token_timeout)
        self.max_bytes = settings.max_frame_bytes
        self._stream, self._settings, self._observer = stream, settings, observer

    def receive(self, data: bytes) -> None:
        if self.status in _ANOTHER_MAY_DO_BETTER:
            super().receive(data)
            return
        self.begin()
        self.alive_at = monotonic()
        self._stream.add(data)
        self._stream.flush(self)

    def begin(self) -> None:
        if not self._stream.response:
            kind = self.headers.get(b"content-type", b"application/json").decode("ascii", "replace")
            headers = {"Content-Type": kind, "X-Accel-Buffering": "no", **self._observer.reply_headers}
            self._stream.open(web.StreamResponse(status=self.status, headers=headers))
            self.expect_within(self._settings.idle_timeout)


class PassthroughRoute:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    async def __call__(
        self, request: web.Request, snapshot: Snapshot, ticket: Ticket, observer: Observer
    ) -> web.StreamResponse:
        settings = snapshot.settings
        stream = ClientStream(request, settings)

        async def attempt(replica: Replica) -> None:
            exchange = _Relay(stream, settings, observer)
            with observer.relaying(replica.model_name, replica.endpoint.name) as headers:
                await replica.endpoint.send(request.path, [body], exchange, headers)
                if exchange.status in _ANOTHER_MAY_DO_BETTER:
                    raise failure(exchange.status, exchange.json())
            exchange.begin()

        try:
            with ticket:
                body = await read_body(request, settings, ticket)
                self._admission.claim_streams(ticket, 1)
                name = await compute(len(body), model_in, body)
                fingerprint = await compute(len(body) // 16, fingerprint_of, body)
                with await Lease.take(snapshot.pool, name, request.headers, fingerprint=fingerprint) as lease:
                    # An alias means nothing to the backend, and an adapter may need more than its name.
                    if (fields := lease.replica.backend.model_fields()) != {"model": name}:
                        body = await compute(len(body), with_fields, body, fields)
                    ticket.reply_bytes = stream.unsent_bytes
                    with stream:
                        await lease.run(attempt, may_retry=lambda: not stream.response)
        except ApiError as error:
            if not stream.response:
                raise
            observer.error = error
            reset(request)  # nothing else can tell the client that a relayed body is not whole
            return stream.response
        return await stream.close()
