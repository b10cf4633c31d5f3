"""A request's prompt, rendered and encoded once for all of its choices."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import orjson

from sluicegate.backends.base import Backend, Encoded
from sluicegate.core.errors import ApiError
from sluicegate.core.memory import SMALL_BYTES, Account, Weight
from sluicegate.core.request import Chat
from sluicegate.core.segments import MediaKind, Segment
from sluicegate.core.work import OutOfTime, compute
from sluicegate.model.model import Model
from sluicegate.model.prompt.builder import Rendering
from sluicegate.model.prompt.control_tokens import ControlTokens
from sluicegate.model.prompt.media import omitted_kinds, with_media
from sluicegate.model.prompt.shared_tools import SharedTools, shared
from sluicegate.routing.replica import Replica
from sluicegate_handlers.pattern_time import PatternTimeout

from .truncation import truncated

type Reread = Callable[[], Awaitable[Chat]]

_TOOL_BYTES = 100  # for each choice, in its parser


class Prompt(NamedTuple):
    """What a replica's model and backend were when it was rendered for them."""

    encoded: Encoded
    opening: str
    held: bool
    model: Model
    omitted: Sequence[MediaKind]  # a note stands in the place of these
    segments: Sequence[Segment] = ()  # only for a capture

    @property
    def memory(self) -> int:
        encoded = self.encoded
        texts = [one for one in self.segments if isinstance(one, str)] + [one.base64 for one in encoded.media]
        return len(encoded.data) + len(encoded.attached) + sum(map(sys.getsizeof, [self.opening, *texts]))


class Prompts:
    """There is one, unless the request moves to a replica with another template or another protocol.

    Only its first rendering uses `chat`, whose history is then let go. `reread` gives it again, if it can.
    """

    keeps_segments = False

    def __init__(
        self, chat: Chat, weight: Weight, account: Account, max_seconds: float, reread: Reread | None
    ) -> None:
        self._chat, self._weight, self._account, self._reread = chat, weight, account, reread
        self._max_seconds = max_seconds
        self._rendered: dict[object, Prompt] = {}
        self._lock = asyncio.Lock()

    async def on(self, replica: Replica) -> Prompt:
        model, backend = replica.model, replica.backend
        backend.check(self._chat)
        if (key := (model, backend.encoding)) not in self._rendered:
            async with self._lock:
                if key not in self._rendered:
                    self._rendered[key] = await self._fitted(model, backend)
                    await self._let_history_go()
        return self._rendered[key]

    async def count(self, replica: Replica) -> int:
        """The prompt's tokens."""
        return await replica.backend.count([(await self.on(replica)).encoded])

    async def _fitted(self, model: Model, backend: Backend) -> Prompt:
        if self._rendered and not self._reread:
            raise model_changed()
        chat = await self._reread() if self._rendered and self._reread else self._chat
        prompt, context = await self._render(chat, model, backend), backend.identity.context
        is_short = len(prompt.encoded.data) < (context or 0) and not chat.media  # no token is under a byte
        if is_short or not (chat.truncates and context):
            return prompt

        async def rendered(part: Chat) -> Prompt:
            return prompt if part is chat else await self._render(part, model, backend)

        async def count(part: Chat) -> int:
            return await backend.count([(await rendered(part)).encoded])

        return await rendered(await truncated(chat, context, count))

    async def _render(self, chat: Chat, model: Model, backend: Backend) -> Prompt:
        omitted = omitted_kinds(chat, backend.media_problem)
        text_size = max(0, self._weight.size - sum([len(one.base64) for one in chat.media]))
        if working := self._weight.to_render(text_size):
            self._account.hold(work=working)
        room = 3 * self._weight.slow_copy(text_size)
        try:
            rendering = await compute(
                text_size, _rendered, model, chat, backend.control, seconds=self._max_seconds, room=room
            )
        except OutOfTime:
            problem = f"the chat template needs more than {self._max_seconds:g} s for this request"
            raise ApiError(problem, code="template_timeout") from None
        except PatternTimeout as cause:
            raise pattern_timeout(cause) from None
        self._account.hold(work=max(working, 2 * sys.getsizeof(rendering.text)))
        opening, held = rendering.opening, rendering.held
        segments = await backend.control.segments(rendering.text)
        del rendering
        if chat.media:
            segments = list(with_media(segments, chat, omitted))
        encoded = await backend.encode(segments, is_start=True)
        return Prompt(encoded, opening, held, model, omitted, segments if self.keeps_segments else ())

    async def _let_history_go(self) -> None:
        """The prompt holds it now, and a reply may last for minutes."""
        chat = self._chat
        del chat.messages[: -1 if chat.prefill else None], chat.media[:]
        rest = self._weight.parsed
        if self._weight.size > SMALL_BYTES:
            with contextlib.suppress(orjson.JSONEncodeError):  # for a number of more than 64 bits
                rest = await compute(self._weight.size // 16, self._left_of_chat)
        self._account.hold(
            work=0,
            media=0,
            parsed=rest + chat.n * len(chat.tools) * _TOOL_BYTES,
            prompts=sum([prompt.memory for prompt in self._rendered.values()]),
        )

    def _left_of_chat(self) -> int:
        """In bytes."""
        chat = self._chat
        own = replace(chat, tools=[]) if isinstance(chat.tools, SharedTools) else chat
        return Weight.of(orjson.dumps(own, default=str)).parsed


def _rendered(model: Model, chat: Chat, control: ControlTokens) -> Rendering:
    chat.tools = chat.tools and shared(chat.tools)
    return model.render(chat, control)


def pattern_timeout(cause: PatternTimeout) -> ApiError:
    return ApiError(str(cause), status=502, code="response_template_timeout")


def model_changed() -> ApiError:
    return ApiError("the model's format changed during the reply", status=502, code="model_changed")
