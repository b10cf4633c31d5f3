"""What a client protocol provides. Parsing, holding and continuing are not among it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sluicegate_handlers.events import Kind, Message

from ..chat import Chat, Ending, Json, Usage
from ..errors import ApiError, invalid, refusal
from ..settings import Settings

MAX_CHOICES = 64
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 2048
MAX_TOOLS = 2048

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
TokenCount = Annotated[int, Field(gt=0, lt=1 << 31)]
Encode = Callable[[Kind, str], bytes]


class Reply(ABC):
    """One request, read into `chat`, and the writing of the reply to it. Stream methods return SSE frames."""

    api: ClassVar[str]  # the label in metrics and logs
    chat: Chat
    stream: bool
    headers: Mapping[str, str] = {}  # extra ones for the response
    model = ""  # set once the request is routed

    @abstractmethod
    def __init__(self, body: bytes, settings: Settings) -> None: ...

    @abstractmethod
    def whole(self, choices: Sequence[tuple[Message, Ending]], usage: Usage) -> Json: ...

    @abstractmethod
    def begin(self, usage: Usage) -> bytes:
        """The first frames. Only some backends have told the prompt's size by now."""

    @abstractmethod
    def encoder(self, choice: int) -> Encode:
        """Encodes one choice's reasoning, content, call, arguments and call_end events. It runs per token."""

    @abstractmethod
    def end_choice(self, choice: int, ending: Ending) -> bytes: ...

    @abstractmethod
    def end(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """The last frames of a stream that broke."""

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @staticmethod
    @abstractmethod
    def error_body(error: ApiError) -> Json: ...


class TokenCounter(Reply):
    """A request that asks only how long its prompt is."""

    @abstractmethod
    def counted(self, prompt_tokens: int) -> Json: ...


class Fields(BaseModel):
    """A request's own fields. One that is not declared is refused, since it would be ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Echo(BaseModel):
    """A part of the history. Clients send back whatever some server once gave them, so extras are let by."""

    model_config = ConfigDict(extra="ignore", defer_build=True)


Request = TypeVar("Request", bound=BaseModel)


def read_request(kind: type[Request], body: bytes) -> Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        mistakes = error.errors(include_input=False)
        # Of a union's branches, the one that got furthest says what is wrong.
        mistake = max(
            (one for one in mistakes if one["loc"][:1] == mistakes[0]["loc"][:1]),
            key=lambda one: len(one["loc"]),
        )
        steps = [
            str(step)
            for step in mistake["loc"]
            if not (isinstance(step, str) and ("[" in step or step == "str"))
        ]
        if not steps:
            raise ApiError(f"the body is not a JSON object: {mistake['msg']}", code="invalid_json") from None
        if mistake["type"] == "extra_forbidden":
            raise refusal(".".join(steps), "this field is not supported") from None
        raise invalid(".".join(steps), mistake["msg"].removeprefix("Value error, ")) from None


def check(chat: Chat) -> None:
    """The limits and rules that hold in every protocol."""
    if len(chat.stop) > MAX_STOP_STRINGS or sum(map(len, chat.stop)) > MAX_STOP_CHARACTERS:
        raise invalid(
            "stop", f"at most {MAX_STOP_STRINGS} strings, of {MAX_STOP_CHARACTERS} characters in all"
        )
    if "" in chat.stop:
        raise invalid("stop", "a stop string cannot be empty")
    if len(chat.tools) > MAX_TOOLS:
        raise invalid("tools", f"at most {MAX_TOOLS} tools")
    names = {tool["function"]["name"] for tool in chat.tools}
    if len(names) < len(chat.tools):
        raise invalid("tools", "two tools have the same name")
    if unknown := set(chat.callable_tools or ()) - names:
        raise invalid("tool_choice", f"no tool is named {min(unknown)}")
    if chat.must_call and not chat.schemas():
        raise invalid("tool_choice", "a call is required, but there are no tools")
    if not chat.messages or (chat.prefill and len(chat.messages) == 1):
        raise invalid("messages", "there must be a message to reply to")
    if chat.prefill:
        last = chat.messages[-1]
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise invalid("messages", "only an assistant's message with no tool calls can be continued")
        if last["content"] and (chat.must_call or chat.answer_schema is not None):
            raise refusal(
                "messages", "an answer that has begun cannot be held to a schema or to a forced call"
            )
