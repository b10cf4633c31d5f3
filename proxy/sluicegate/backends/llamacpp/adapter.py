"""llama.cpp's own `/completion`."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import orjson

from sluicegate.backends.base import PROMPT, Backend, Completion, Encoded, Identity
from sluicegate.backends.constraints import grammar_of
from sluicegate.backends.failures import frame_failure
from sluicegate.backends.prompt_text import inside_quotes
from sluicegate.backends.stream import FrameReader, Stream
from sluicegate.core.errors import SetupError
from sluicegate.core.request import Json
from sluicegate.core.segments import MediaKind, Segment, Verbatim
from sluicegate.core.token import Logprob, Token
from sluicegate.model.model import Markers
from sluicegate.model.prompt.control_tokens import ControlTokens, look_alikes_in
from sluicegate.model.tokenizer_files import TokenizerFiles

from .fields import FIELDS
from .prompt import as_json, encoded
from .schema import fitted

# The last frame would otherwise repeat the whole prompt.
_FIELDS = ("content", "stop", "stop_type", "tokens_predicted", "tokens_evaluated", "timings")
_MODALITIES: Mapping[MediaKind, str] = {"image": "vision", "audio": "audio"}
_ANY_SEED = (1 << 32) - 1


class LlamaCpp(Backend):
    kind = "llamacpp"
    path = "/completion"
    frees_slot_late = True
    sampling_names: ClassVar[Mapping[str, str]] = {
        **Backend.sampling_names,
        "repetition_penalty": "repeat_penalty",
    }
    own_fields = FIELDS
    clamps_limit = True
    dialects = frozenset({"grammar"})
    max_top_logprobs = 100
    _media_marker = ""

    async def identify(self) -> Identity:
        props = await self.fetch("/props")
        if "bos_token" not in props:
            raise SetupError(
                "this llama.cpp server has no model of its own; in router mode, its kind is llamacpp-router"
            )
        files = TokenizerFiles(
            "the backend",
            props.get("chat_template"),
            props.get("chat_template_tool_use"),
            {name: props.get(name) or "" for name in ("bos_token", "eos_token")},
        )
        name = props.get("model_alias") or props.get("model_path") or "model"
        name = name.replace("\\", "/").rpartition("/")[2] if name.endswith(".gguf") else name
        context, modalities = props["default_generation_settings"].get("n_ctx"), props.get("modalities") or {}
        senses = frozenset(kind for kind, sense in _MODALITIES.items() if modalities.get(sense))
        return Identity(self.wanted_model or name, context, files=files, details=senses)

    def media_problem(self, kind: MediaKind) -> str | None:
        senses = self.identity.details
        if isinstance(senses, frozenset) and kind in senses:
            return None
        return f"this model takes no {kind} input; if it has a projector for that, give llama-server --mmproj"

    @property
    def encoding(self) -> object:
        return super().encoding, self.identity.details

    async def _learn_media_marker(self) -> None:
        """Each process has a random one, and a restart or a reload may fall between two health checks."""
        self._media_marker = (await self.fetch("/props")).get("media_marker") or "<__media__>"

    async def _tokens(self, text: str, **options: bool) -> list[Any]:
        tokens: list[Any] = (await self.fetch("/tokenize", {"content": text, **options}))["tokens"]
        return tokens

    async def _ids_by_text(self, text: str) -> dict[str, int]:
        tokens = await self._tokens(text, with_pieces=True)
        return {token["piece"]: token["id"] for token in tokens if isinstance(token["piece"], str)}

    async def prepare(self, identity: Identity, markers: Markers) -> None:
        self.identity, self.markers = identity, markers
        self._verbatim_ids: dict[str, bytes] = {}
        self.adds_bos = (await self._tokens("a", add_special=True))[0] != (await self._tokens("a"))[0]
        pieces = await self._ids_by_text(
            "\n".join([markers.written, *markers.shown, *markers.files.special_tokens.values()])
        )
        marked = [
            piece for piece in pieces if len(piece) > 2 and not (piece[0].isalnum() or piece[0].isspace())
        ]
        ids = {token: pieces[token] for token in await self._control_among(marked)}
        end_ids = frozenset(ids[token] for token in markers.ends if token in ids)
        self.control = ControlTokens(ids, end_ids, markers.written, self._control_among)
        # Control tokens vanish from the stream unless they are listed. The EOS token may well vanish.
        hidden = markers.ends & {markers.files.special_tokens.get("eos_token")}
        self._preserved = sorted(markers.shown - hidden)

    async def _control_among(self, candidates: Collection[str]) -> set[str]:
        """A control token is one token, which it is not when parsed as text.

        Tokens such as `<tool_call>` are often "user-defined" instead, and are one token either way.
        """
        text = "\n".join(candidates)
        single = {
            piece: token for piece, token in (await self._ids_by_text(text)).items() if piece in candidates
        }
        as_text = set(await self._tokens(text, parse_special=False)) if single else ()
        shaped = look_alikes_in(text)
        return {
            piece
            for piece, token in single.items()
            if token not in as_text or (piece in shaped and self.markers.is_structural(piece))
        }

    async def count(self, prompt: Sequence[Encoded]) -> int:
        if prompt[0].attached:
            return await self._count_with_media(prompt)
        if any(part.has_ids for part in prompt):  # a control token, too, is one id that cuts the text there
            stand_in = self.markers.files.special_tokens.get("eos_token") or min(self.control.known)
            parts = orjson.loads(b"".join(self._json(prompt)))
            text = "".join(part if isinstance(part, str) else stand_in for part in parts)
            prompt = [Encoded(inside_quotes(text))]
        return len(
            (await self.fetch("/tokenize", {"content": PROMPT, "add_special": True}, prompt))["tokens"]
        )

    async def _count_with_media(self, prompt: Sequence[Encoded]) -> int:
        """`/tokenize` takes none, so the model reads the prompt, and then has it in its cache."""
        await self._learn_media_marker()
        body = {"prompt": PROMPT, "n_predict": 1, "response_fields": ["tokens_evaluated"]}
        reply = await self.exchange(self.path, body, prompt, may_wait=True)
        match answer := reply.json():
            case {"tokens_evaluated": int(size)} | {"error": {"n_prompt_tokens": int(size)}}:
                return size
        raise self.failure(reply.status, answer)

    async def encode(self, segments: Sequence[Segment], is_start: bool) -> Encoded:
        for text in {one.text for one in segments if isinstance(one, Verbatim)} - self._verbatim_ids.keys():
            newline = await self._tokens("\n")  # after one, no tokenizer puts a space before the text
            ids = (await self._tokens("\n" + text, parse_special=False))[len(newline) :]
            ids = ids or await self._tokens(text, parse_special=False)
            self._verbatim_ids[text] = b'",%b,"' % orjson.dumps(ids)[1:-1]
        return await super().encode(segments, is_start)

    def _encode(self, segments: Sequence[Segment], is_start: bool) -> Encoded:
        return encoded(segments, self._verbatim_ids, is_start)

    def _json(self, prompt: Sequence[Encoded]) -> list[bytes]:
        return as_json(prompt, self._media_marker)

    async def complete(self, completion: Completion, stream: Stream) -> None:
        if completion.prompt[0].attached:
            await self._learn_media_marker()
        await super().complete(completion, stream)

    def fit_schema(self, schema: Json) -> Json:
        return fitted(schema)

    def body(self, completion: Completion, limit: int | None) -> Json:
        body: Json = self.sampling(completion) | {
            "prompt": PROMPT,
            "stream": True,
            "preserved_tokens": self._preserved,
            "response_fields": _FIELDS,
            "return_progress": True,  # tells the cached tokens, even of a stream that we then stop
        }
        if "seed" in body:
            body["seed"] %= _ANY_SEED
        if body.get("top_k", 0) < 0:
            body["top_k"] = 0
        for window in ("repeat_last_n", "dry_penalty_last_n"):
            if body.get(window) == -1:  # the whole context, which only older servers understand
                body[window] = self.identity.context or 0
        if completion.top_logprobs is not None:
            body["n_probs"] = completion.top_logprobs or 1
        if limit:
            body["n_predict"] = limit
        if completion.constraint.schema is not None:
            body["json_schema"] = completion.constraint.schema
        elif completion.constraint.choices:
            body["grammar"] = grammar_of(completion.constraint.choices)
        elif completion.constraint.grammar:
            body["grammar"] = completion.constraint.grammar
        return body

    def reader(self, completion: Completion) -> FrameReader:
        top = completion.top_logprobs
        return self.read if top is None else functools.partial(self._read_with_logprobs, top)

    def _read_with_logprobs(self, top: int, frame: Any, stream: Stream) -> Sequence[Token]:
        tokens = self.read(frame, stream)
        for token in tokens:
            token.logprobs = [logprob_of(one, top) for one in frame.get("completion_probabilities") or ()]
        return tokens

    def read(self, frame: Any, stream: Stream) -> Sequence[Token]:
        if "error" in frame:
            raise frame_failure(frame)
        stream.prompt_tokens = int(frame.get("tokens_evaluated") or 0)
        if "prompt_progress" in frame:
            stream.cached_tokens = int(frame["prompt_progress"]["cache"])
            return ()
        count = frame.get("tokens_predicted", stream.produced + 1) - stream.produced
        stream.produced += count
        if frame["stop"]:
            stream.timings = frame.get("timings")
            stream.cached_tokens = int((stream.timings or {}).get("cache_n", 0))
            stream.end(cut=frame.get("stop_type") == "limit")
        return (Token(frame["content"], frame.get("tokens", ()), count),)


def logprob_of(entry: Json, top: int = 0) -> Logprob:
    likeliest = [logprob_of(one) for one in (entry.get("top_logprobs") or ())[:top]]
    return Logprob(str(entry["token"]), float(entry["logprob"]), bytes(entry.get("bytes") or ()), likeliest)
