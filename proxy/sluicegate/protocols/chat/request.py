"""OpenAI's Chat Completions request."""

from typing import Annotated, Any, Literal, Required, TypedDict, cast

from pydantic import Field, with_config

from sluicegate.core.errors import invalid, refusal
from sluicegate.core.request import Chat, Json, past_call
from sluicegate.core.work import paced
from sluicegate.protocols.base import MAX_CHOICES, MAX_TOOLS
from sluicegate.protocols.fields.request import Request
from sluicegate.protocols.media import Attachments, joined
from sluicegate.protocols.parts import Part
from sluicegate.protocols.reading import Echo, Fields, Listed, ToolName, TopLogprobs, read_part

_Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]


class _Part(Part):
    thinking: str | Listed[_Part] | None = None


# An agent sends these by the hundred, and a mapping is several times cheaper to make than a model.
class _PastFunction(TypedDict, total=False):
    name: Required[str]
    arguments: str | Json | None


class _PastCall(TypedDict, total=False):
    id: str | None
    function: Required[_PastFunction]


@with_config(extra="ignore")
class _Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool", "function"]]
    content: str | Listed[_Part] | None
    name: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: Listed[_PastCall] | None
    tool_call_id: str | None
    refusal: str | None
    audio: Any
    images: Any
    function_call: _PastFunction | None


class _Function(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    parameters: Json | None
    strict: bool | None


class _Tool(TypedDict):
    function: _Function


class _Declared(Echo):
    tools: Annotated[list[_Tool], Field(fail_fast=True)]
    functions: Annotated[list[_Function], Field(fail_fast=True)]


class _Name(Echo):
    name: str


class _NamedTool(Echo):
    function: _Name


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Listed[_NamedTool]


class _ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: _Name | None = None
    allowed_tools: _AllowedTools | None = None


class _StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # a hint


class ChatRequest(Request):
    messages: Listed[_Message]
    stream_options: _StreamOptions | None = None
    n: _Choices | None = None
    n_cmpl: _Choices | None = None  # llama.cpp's
    tools: Listed[Json] | None = None  # kept as they came, since templates write them out
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    # The older form of the last three.
    functions: Listed[Json] | None = None
    function_call: Literal["auto", "none"] | _Name | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    n_probs: TopLogprobs | None = None  # llama.cpp's

    def read(self) -> tuple[Chat, Attachments]:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("add_generation_prompt", "cannot be true along with continue_final_message")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        chat = self.empty_chat()
        attachments = Attachments(chat)
        chat.messages = [_message(at, one, attachments) for at, one in enumerate(paced(self.messages))]
        chat.tools = self._tools()
        chat.parallel_calls = self.parallel_tool_calls is not False and not self.functions
        chat.prefill = bool(self.continue_final_message)
        chat.add_generation_prompt = chat.prefill or self.add_generation_prompt is not False
        chat.n = self.n or self.n_cmpl or 1
        chat.top_logprobs = self.top_logprobs or self.n_probs or (0 if self.logprobs else None)
        self._choose_tools(chat)
        self.finish(chat)
        return chat, attachments

    def _tools(self) -> list[Json]:
        if self.tools and self.functions:
            raise invalid("functions", "cannot be sent along with tools")
        tools, functions = self.tools or [], self.functions or []
        for position, tool in enumerate(tools):
            if tool.get("type") != "function":
                raise refusal(f"tools.{position}.type", "only function tools are supported")
        if tools or functions:  # any more are refused later
            read_part(_Declared, {"tools": tools[:MAX_TOOLS], "functions": functions[:MAX_TOOLS]}, "")
        return tools or [{"type": "function", "function": function} for function in functions]

    def _choose_tools(self, chat: Chat) -> None:
        match self.tool_choice or self.function_call:
            case "none":
                chat.callable_tools = []
            case "required":
                chat.must_call = True
            case _ToolChoice(type="function", function=_Name(name=name)) | _Name(name=name):
                chat.callable_tools, chat.must_call, chat.parallel_calls = [name], True, False
            case _ToolChoice(type="allowed_tools", allowed_tools=_AllowedTools(mode=mode, tools=tools)):
                chat.callable_tools, chat.must_call = (
                    [tool.function.name for tool in tools],
                    mode == "required",
                )
            case _ToolChoice(type=kind):
                raise invalid(f"tool_choice.{kind}", "is required for this type")


def _message(position: int, message: _Message, attachments: Attachments) -> Json:
    role = message["role"]
    if message.get("audio") or message.get("images"):
        name = "audio" if message.get("audio") else "images"
        raise refusal(f"messages.{position}.{name}", "this field is not supported")
    content, thought = message.get("content") or message.get("refusal") or "", ""
    if not isinstance(content, str):
        content, thought = _texts(content, f"messages.{position}.content", role == "assistant", attachments)
    neutral: Json = {"role": "tool" if role == "function" else role, "content": content}
    if speaker := message.get("name"):
        neutral["name"] = speaker
    if reasoning := message.get("reasoning_content") or message.get("reasoning") or thought:
        neutral["reasoning_content"] = reasoning
    if call_id := message.get("tool_call_id"):
        neutral["tool_call_id"] = call_id
    elif role == "function":  # the older form, where a result follows its call and neither has an id
        neutral["tool_call_id"] = f"call_{position - 1}_0"
    older = message.get("function_call")
    if calls := message.get("tool_calls") or (older and [_PastCall(function=older)]):
        neutral["tool_calls"] = [
            past_call(
                call.get("id") or f"call_{position}_{number}",
                call["function"]["name"],
                call["function"].get("arguments") or {},
            )
            for number, call in enumerate(calls)
        ]
    return cast(Json, message) if neutral == message else neutral  # so that a history is in memory once


def _texts(parts: list[_Part], param: str, may_think: bool, attachments: Attachments) -> tuple[str, str]:
    """The text of a message's parts, and that of the thoughts which some clients put among them."""
    texts, thoughts = [], []
    for number, part in enumerate(parts):
        if may_think and part.type in ("thinking", "reasoning"):
            thought = part.thinking or part.text or ""
            thoughts.append(
                thought if isinstance(thought, str) else _texts(thought, param, False, attachments)[0]
            )
        else:
            texts.append(part.said(f"{param}.{number}", attachments))
    return joined(texts), "\n".join(thoughts)
