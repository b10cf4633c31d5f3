"""What every backend's adapter provides, and the parts that they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import orjson

from sluicegate.core.errors import CONTEXT_OVERFLOW, ApiError, BackendError, refusal
from sluicegate.core.request import SAMPLING_FIELDS, UNCONSTRAINED, Chat, Constraint, Json
from sluicegate.core.segments import Media, MediaKind, Segment, Verbatim
from sluicegate.core.settings import Settings
from sluicegate.core.token import Token
from sluicegate.core.work import compute
from sluicegate.model.model import Markers
from sluicegate.model.prompt.control_tokens import ControlTokens
from sluicegate.model.tokenizer_files import TokenizerFiles

from .constraints import ever_looser
from .failures import OVERFLOW, failure, refused, stated_context
from .fields import OwnField
from .prompt_text import as_text, inside_quotes
from .stream import FrameReader, Framing, Listener, Stream
from .transport.endpoint import Endpoint
from .transport.http import Exchange
from .transport.sse import EventStream

PROMPT = orjson.Fragment(b"\0")  # stands for the prompt in a request's body; no JSON has this byte
LOAD_SECONDS = 600  # for a request that may have to wait while a model loads
KNOWN_FIELDS: dict[str, OwnField] = {}  # of every adapter that has been imported


@dataclass(frozen=True)
class Identity:
    """What a backend is serving. When it changes, everything else is discovered again."""

    model: str
    context: int | None = None
    hub_id: str | None = None
    files: TokenizerFiles | None = None  # if the backend itself gives the template
    details: object = None  # whatever else the adapter's own state depends on


@dataclass(frozen=True, slots=True)
class Encoded:
    """Segments in an adapter's own JSON, without the outer quotes or brackets, so that more can follow."""

    data: bytes
    has_ids: bool = False
    media: Sequence[Media] = ()  # in the order of their places in `data`
    attached: bytes = b""  # or the media as JSON, ready to be sent beside the text


@dataclass(slots=True)
class Completion:
    """One request for raw text."""

    prompt: Sequence[Encoded]  # the rendered prompt, and then the turn so far
    sampling: Json
    max_tokens: int | None = None
    stop_token_ids: Sequence[int] = ()
    constraint: Constraint = UNCONSTRAINED
    headers: Mapping[str, str] = frozendict()
    top_logprobs: int | None = None
    generated: int = 0  # the tokens of the reply that earlier requests gave


class Backend(ABC):
    kind: ClassVar[str]
    path: ClassVar[str]
    # The backend's own name for each of the common sampling fields that it honours.
    sampling_names: ClassVar[Mapping[str, str]] = {name: name for name in SAMPLING_FIELDS}
    own_fields: ClassVar[Mapping[str, OwnField]] = frozendict()
    max_tokens_at_once: ClassVar[int | None] = None
    frees_slot_late: ClassVar[bool] = False
    clamps_limit: ClassVar[bool] = False  # so that only the prompt can overflow the context
    loads_on_demand: ClassVar[bool] = False  # then `identify` and `prepare` may load the model
    reserved_tokens: ClassVar[int] = 1  # of the context, which a reply cannot ask for
    dialects: frozenset[str] = frozenset()  # of "grammar" and "regex", those that a client may write in
    max_top_logprobs: int | None = None  # None if it gives no logprobs at all
    needs_exact_limit = False  # it is known to refuse a token limit that overshoots the context

    def __init_subclass__(cls) -> None:
        for name, field in cls.own_fields.items():
            if KNOWN_FIELDS.setdefault(name, field) != field:
                raise TypeError(f"two adapters give the field {name} different meanings")

    def __init__(self, endpoint: Endpoint, model: str | None = None) -> None:
        self.endpoint = endpoint
        self.wanted_model = model
        self.identity = Identity("")
        self.markers = Markers(TokenizerFiles(), frozenset(), frozenset(), "")
        self.control = ControlTokens()
        self.adds_bos = False

    @abstractmethod
    async def identify(self) -> Identity:
        """Also the health check: raises unless the backend can serve."""

    @abstractmethod
    async def count(self, prompt: Sequence[Encoded]) -> int:
        """How many tokens a prompt becomes."""

    @abstractmethod
    def body(self, completion: Completion, limit: int | None) -> Json:
        """With `PROMPT` in the prompt's place."""

    def read(self, frame: Any, stream: Stream) -> Sequence[Token]:
        """A frame's tokens, for an adapter whose frames can be read one by one."""
        raise NotImplementedError

    def model_fields(self) -> Json:
        """What selects this model in a request."""
        return {"model": self.identity.model}

    def path_for(self, completion: Completion) -> str:
        return self.path

    def reader(self, completion: Completion) -> FrameReader | None:
        """What reads this one request's frames, if `read` does not."""
        return None

    def framing(self, max_bytes: int) -> Framing:
        return EventStream(max_bytes)

    def fit_schema(self, schema: Json) -> Json | None:
        """As much of a schema as this backend is known to take. None if it is better sent none."""
        return schema

    def stream(self, listener: Listener, settings: Settings) -> Stream:
        return Stream(self.read, listener, settings, self.frees_slot_late)

    async def own_files(self) -> TokenizerFiles | None:
        """The tokenizer's config, if the backend serves it on request."""
        return None

    @abstractmethod
    async def prepare(self, identity: Identity, markers: Markers) -> None:
        """Learn how this backend treats the model's tokens."""

    async def listed(self) -> list[str]:
        """The names of the models that it serves, if there can be several. It loads none of them."""
        return []

    def media_problem(self, kind: MediaKind) -> str | None:
        """Why the model cannot take this kind of media here, if it cannot."""
        return f"this model takes no {kind} input on a {self.kind} backend"

    def check(self, chat: Chat) -> None:
        """Refuse what would change the result, and cannot be honoured here."""
        lacking = f"this model's backend ({self.kind}) does not support it"
        for name, value in chat.sampling.items():
            # Of a common field, zero and empty are what leaving it out means.
            matters = KNOWN_FIELDS[name].matters(value) if name in KNOWN_FIELDS else value
            if matters and name not in self.sampling_names and name not in self.own_fields:
                raise refusal(name, lacking)
        for dialect in ("grammar", "regex") if chat.answer_constraint else ():
            if getattr(chat.answer_constraint, dialect) and dialect not in self.dialects:
                raise refusal(dialect, lacking)
        if chat.top_logprobs is not None:
            if self.max_top_logprobs is None:
                raise refusal("logprobs", lacking)
            if chat.top_logprobs > self.max_top_logprobs:
                raise refusal("top_logprobs", f"this model's backend gives at most {self.max_top_logprobs}")

    @property
    def encoding(self) -> object:
        """Replicas of one model can share an encoded prompt if this is equal."""
        return self.kind, self.adds_bos

    async def encode(self, segments: Sequence[Segment], is_start: bool) -> Encoded:
        """`is_start` says that nothing comes before these segments."""
        size = sum(
            [
                len(one.base64 if isinstance(one, Media) else one)
                for one in segments
                if not isinstance(one, Verbatim)
            ]
        )
        return await compute(size, self._encode_with_one_bos, segments, is_start)

    def _encode_with_one_bos(self, segments: Sequence[Segment], is_start: bool) -> Encoded:
        if is_start and self.adds_bos and isinstance(first := segments[0], str):
            bos = self.markers.files.special_tokens.get("bos_token", "")
            segments = [first.removeprefix(bos), *segments[1:]]
        return self._encode(segments, is_start)

    def _encode(self, segments: Sequence[Segment], is_start: bool) -> Encoded:
        return Encoded(inside_quotes(as_text(segments)))

    def _json(self, prompt: Sequence[Encoded]) -> list[bytes]:
        return [b'"', *[part.data for part in prompt], b'"']

    def _pieces(self, body: Json, prompt: Sequence[Encoded]) -> list[bytes]:
        first, *others = orjson.dumps(body).split(b"\0")
        return [first] + [piece for other in others for piece in (*self._json(prompt), other)]

    def sampling(self, completion: Completion) -> Json:
        """The fields that this backend honours, by its own names."""
        fields = dict(completion.sampling)
        if fields.get("seed") == -1:  # it asks for any, but is a seed like others to some backends
            del fields["seed"]
        if "min_tokens" in fields:
            least = max(0, fields["min_tokens"] - completion.generated)
            fields["min_tokens"] = min(least, completion.max_tokens or least)
        names, own = self.sampling_names, self.own_fields
        return {
            names.get(name, name): value for name, value in fields.items() if name in names or name in own
        }

    async def complete(self, completion: Completion, stream: Stream) -> None:
        """Stream a completion to its proven end, or raise. No error changes how other requests are made.

        If the backend refuses a schema, it is asked again with less of it, and the caller validates the rest.
        """
        whole = completion.constraint.schema
        if whole is None:
            return await self._within_context(completion, stream)
        tried: list[Json | None] = []
        for schema in map(self.fit_schema, ever_looser(whole)):
            if schema in tried:
                continue
            tried.append(schema)
            stream.is_loosened = schema != whole
            try:
                return await self._within_context(replace(completion, constraint=Constraint(schema)), stream)
            except ApiError as error:
                if error.status != 400 or error.code == CONTEXT_OVERFLOW or stream.produced:
                    raise
                last_refusal = error
        raise last_refusal

    async def _within_context(self, completion: Completion, stream: Stream) -> None:
        """Some backends refuse a token limit that overshoots the context, where users expect it clamped."""
        limit = min(filter(None, (completion.max_tokens, self.max_tokens_at_once)), default=None)
        if self.needs_exact_limit:
            limit = await self._fitted(completion.prompt, limit, self.identity.context)
        try:
            return await self._stream(completion, stream, limit)
        except ApiError as error:
            if error.code != CONTEXT_OVERFLOW or stream.produced:
                raise
            schema = completion.constraint.schema
            if schema and OVERFLOW.search(orjson.dumps(schema).decode()):  # it may only be quoting that
                raise refused(error.message) from None
            context = None if self.clamps_limit else stated_context(error) or self.identity.context
            if (fitted := await self._fitted(completion.prompt, limit, context)) == limit:
                raise
        await self._stream(completion, stream, fitted)

    async def _fitted(self, prompt: Sequence[Encoded], limit: int | None, context: int | None) -> int | None:
        """The limit, lowered to what the context has left. If nothing is left, the backend will say so."""
        used = sum(len(part.data) for part in prompt) + 1  # no token is shorter than a byte, but for the BOS
        if not context or (limit and used + limit + self.reserved_tokens <= context):
            return limit
        try:
            used = await self.count(prompt)
        except BackendError as error:
            if error.code != "backend_no_route":
                raise
        left = context - used
        room = max(left - self.reserved_tokens, left // 2)
        return min(room, limit or room) if room > 0 else limit

    async def _stream(self, completion: Completion, stream: Stream, limit: int | None) -> None:
        if stream.is_stopped:
            return
        body = self._pieces(self.body(completion, limit), completion.prompt)
        stream.status, stream.body = 0, bytearray()
        stream.frames = self.framing(stream.max_bytes)
        stream.read = self.reader(completion) or stream.read
        try:
            await self.endpoint.send(self.path_for(completion), body, stream, completion.headers)
        except BackendError:
            if not (stream.ended or stream.is_stopped):
                raise
        if stream.status != 200:
            raise self.failure(stream.status, stream.json())
        if not (stream.ended or stream.is_stopped):
            raise BackendError("the backend's stream ended before the reply did", "backend_disconnected")

    def failure(self, status: int, body: Any) -> ApiError:
        return failure(status, body)

    async def exchange(
        self, path: str, body: Json | None = None, prompt: Sequence[Encoded] = (), may_wait: bool = False
    ) -> Exchange:
        """GET, or POST if there is a body. `may_wait` is for a request that queues or loads a model."""
        reply = Exchange(LOAD_SECONDS if may_wait else 10 if body is None else 60)
        await self.endpoint.send(path, None if body is None else self._pieces(body, prompt), reply)
        return reply

    async def fetch(self, path: str, body: Json | None = None, prompt: Sequence[Encoded] = ()) -> Any:
        """The answer to a request of the proxy's own, whose refusal is therefore the backend's fault."""
        reply = await self.exchange(path, body, prompt)
        if reply.status == 200:
            return reply.json()
        error = self.failure(reply.status, reply.json())
        if reply.status in (404, 405, 501) and error.code != "backend_no_model":
            raise BackendError(f"the backend has no {path}", "backend_no_route")
        raise error if isinstance(error, BackendError) else BackendError(f"{path}: {error.message}")
