"""The way of a chat request, from its body to the start of its reply."""

from compression import zstd

from aiohttp import web

from sluicegate.core.memory import Weight
from sluicegate.core.request import Chat
from sluicegate.core.settings import Settings
from sluicegate.core.work import compute
from sluicegate.generation.constraints.contract import Contract
from sluicegate.generation.driver import ReplyContext
from sluicegate.generation.prompts import Prompts, Reread
from sluicegate.generation.validation.checker import Checker
from sluicegate.protocols.base import Reply, TokenCounter
from sluicegate.routing.lease import Lease
from sluicegate.telemetry.observer import Observer

from .admission import Admission, Ticket
from .body import fingerprint_of, read_body
from .delivery import Streamed, Whole
from .json_limits import checked_values
from .json_responses import json_response
from .many_values import MANY_VALUES
from .snapshot import Snapshot


class ChatRoute:
    def __init__(self, protocol: type[Reply], admission: Admission, checker: Checker) -> None:
        self._protocol, self._admission, self._checker = protocol, admission, checker

    async def __call__(
        self, request: web.Request, snapshot: Snapshot, ticket: Ticket, observer: Observer
    ) -> web.StreamResponse:
        with ticket:
            body = await read_body(request, snapshot.settings, ticket)
            observer.keep_request(body)
            values, weight, fingerprint = await compute(len(body), _measured, body)
            if values > MANY_VALUES:
                await self._admission.many_values.enter(ticket)
            reply, prompts = await self._read(body, weight, snapshot, ticket, bool(observer.capture))
            del body  # `prompts` has it, if it is needed again
            chat = reply.chat
            self._admission.claim_streams(ticket, chat.n)
            lease = await Lease.take(snapshot.pool, chat.model, request.headers, chat, fingerprint)
        with lease:
            with ticket:
                reply.model = observer.model = lease.replica.model_name
                if omitted := (await lease.run(prompts.on)).omitted:
                    reply.headers = {**reply.headers, "X-Sluicegate-Omitted-Media": ", ".join(omitted)}
                if isinstance(reply, TokenCounter):
                    headers = {**observer.reply_headers, **reply.headers}
                    return json_response(reply.counted(await lease.run(prompts.count)), headers=headers)
                if contract := Contract.of(chat):
                    await self._checker.refuse_unusable(contract)
            self._admission.many_values.leave(ticket)
            schemas = contract.schemas if contract else chat.schemas()
            shared = ReplyContext(
                chat, schemas, contract, prompts, snapshot.settings, self._checker, observer
            )
            return await (Streamed if reply.stream else Whole)(shared, reply, lease, ticket).deliver(request)

    async def _read(
        self, body: bytes, weight: Weight, snapshot: Snapshot, ticket: Ticket, is_captured: bool
    ) -> tuple[Reply, Prompts]:
        settings, reread = snapshot.settings, None
        reply = await self._parse(body, weight, settings, ticket)
        kept = len(body) if is_captured else 0
        if len(snapshot.pool.replicas) > 1:
            kept, reread = await self._rereader(body, weight, settings, ticket, may_pack=not is_captured)
        ticket.hold(body=kept)
        prompts = Prompts(reply.chat, weight, ticket, settings.template_timeout, reread)
        prompts.keeps_segments = is_captured
        return reply, prompts

    async def _parse(self, body: bytes, weight: Weight, settings: Settings, ticket: Ticket) -> Reply:
        ticket.hold(parsed=weight.parsed, work=weight.to_parse)
        room = weight.slow_copy(len(body)) * 3 // 2  # the text is made narrow at first
        reply = await compute(len(body), self._protocol, body, settings, room=room)
        ticket.hold(work=0, repeated=reply.kept_bytes)
        # What is fetched is joined, and then written in base64.
        reply.claim = lambda size: ticket.hold(media=ticket.parts.get("media", 0) + 3 * size)
        await reply.complete(settings)
        return reply

    async def _rereader(
        self, body: bytes, weight: Weight, settings: Settings, ticket: Ticket, may_pack: bool
    ) -> tuple[int, Reread]:
        """Keeps the body, for a replica that needs another prompt. Also gives the size of what it keeps."""
        if is_packed := may_pack and self._admission.is_short_of_memory:
            body = await compute(len(body), zstd.compress, body, 1)

        async def reread() -> Chat:
            whole = await compute(weight.size, zstd.decompress, body) if is_packed else body
            return (await self._parse(whole, weight, settings, ticket)).chat

        return len(body), reread


def _measured(body: bytes) -> tuple[int, Weight, int]:
    return checked_values(body), Weight.of(body), fingerprint_of(body)
