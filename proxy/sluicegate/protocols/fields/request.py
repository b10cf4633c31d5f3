"""The fields that every protocol has, or takes as extensions."""

from typing import Annotated, Literal

from pydantic import Field

from sluicegate.core.request import Chat, Json
from sluicegate.protocols.reading import Listed, TokenLimit, first_given

from .answer import Answer
from .sampling import Sampling
from .thinking import Thinking

_TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
_THINKING_FIELDS, _ANSWER_FIELDS = frozenset(Thinking.model_fields), frozenset(Answer.model_fields)


class Request(Sampling, Thinking, Answer):
    model: str | None = None
    stream: bool | None = None
    n_predict: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    max_output_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    max_new_tokens: TokenLimit | None = None
    stop: str | Listed[str] | None = None
    stop_sequences: Listed[str] | None = None
    stop_token_ids: Annotated[list[_TokenId], Field(max_length=128)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    documents: Listed[Json] | None = None  # vLLM's, for templates that cite sources
    prompt_cache_key: str | None = None
    session_id: str | None = None

    def empty_chat(self) -> Chat:
        """The protocol adds its messages and tools, and then calls `finish`."""
        limits = (self.n_predict, self.max_completion_tokens, self.max_output_tokens, self.max_tokens)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        documents = {"documents": self.documents} if self.documents else {}
        return Chat(
            [],
            self.model,
            variables=documents | (self.chat_template_kwargs or {}),
            max_tokens=first_given(*[limit for limit in (*limits, self.max_new_tokens) if limit != -1]),
            stop=[text for text in (*stop, *(self.stop_sequences or ())) if text],
            stop_token_ids=self.stop_token_ids or [],
            affinity_key=self.prompt_cache_key or self.session_id or None,
            truncates=self.truncation == "auto",
            sampling=self.sampling(),
        )

    def finish(self, chat: Chat) -> None:
        given = self.model_fields_set
        if chat.effort or not given.isdisjoint(_THINKING_FIELDS):
            self.set_thinking(chat)
        if not given.isdisjoint(_ANSWER_FIELDS):
            self.constrain(chat)
