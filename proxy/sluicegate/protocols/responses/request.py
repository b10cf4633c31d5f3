"""OpenAI's Responses request. Nothing is stored, so each one carries its whole history."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, with_config

from sluicegate.core.errors import refusal
from sluicegate.core.request import Chat, Json
from sluicegate.core.work import checkpoint
from sluicegate.protocols.blocks import unsealed
from sluicegate.protocols.fields.request import Request
from sluicegate.protocols.fields.thinking import Reasoning
from sluicegate.protocols.media import Attachments, joined
from sluicegate.protocols.parts import Part
from sluicegate.protocols.reading import Fields, Listed, TopLogprobs, required
from sluicegate.protocols.transcript import Transcript, refuse_if_all_hosted

from . import free_text
from .tools import ToolChoice, Tools, flat_name

_STATELESS = "nothing is stored here, so send the whole history in input"


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")
    # The rest are hints.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Fields):
    format: _Format | None = None
    verbosity: str | None = None  # a hint


@with_config(extra="ignore")
class _Item(TypedDict, total=False):
    type: str  # "message", if it is left out
    role: Literal["system", "developer", "user", "assistant"] | None
    content: str | Listed[Part] | None
    summary: Listed[Part] | None
    encrypted_content: str | None
    call_id: str | None
    name: str | None
    namespace: str | None
    arguments: str | Json | None
    input: str | None
    output: str | Listed[Part] | None
    tools: Listed[Json] | Json | None
    reasoning: Reasoning | None
    text: _Text | None


class ResponsesRequest(Request):
    input: str | Listed[_Item] | None = None
    instructions: str | None = None
    tools: Listed[Json] | None = None  # kept as they came, since the response repeats them
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    include: Listed[str] | None = None
    top_logprobs: TopLogprobs | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    store: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    max_tool_calls: int | None = None  # a hint, since it counts only hosted tools
    previous_response_id: Any = None
    conversation: Any = None

    def read(self) -> tuple[Chat, Tools, Attachments]:
        if self.previous_response_id or self.conversation:
            raise refusal("previous_response_id" if self.previous_response_id else "conversation", _STATELESS)
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        chat = self.empty_chat()
        chat.parallel_calls = self.parallel_tool_calls is not False
        chat.top_logprobs = (self.top_logprobs or 0) if has_logprobs else None
        _configure(chat, self.reasoning, self.text, "")
        tools, transcript, attachments = Tools(), Transcript(), Attachments(chat)
        tools.declare(self.tools or [], "tools")
        if self.instructions:
            transcript.say("system", self.instructions)
        items = [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for position, item in enumerate(items or ()):
            checkpoint()
            at, kind, declared = f"input.{position}", item.get("type"), item.get("tools")
            if kind == "additional_tools" and isinstance(declared, list):
                tools.declare(declared, f"{at}.tools")
            elif kind == "configuration_update":
                if declared:
                    raise refusal(f"{at}.tools", "declare tools in tools, or in an additional_tools item")
                _configure(chat, item.get("reasoning"), item.get("text"), f"{at}.")
            else:
                _read_item(item, at, transcript, attachments)
        chat.messages, chat.tools = transcript.finish(), list(tools.functions.values())
        tools.choose(self.tool_choice, chat)
        refuse_if_all_hosted(tools.ignored, chat)
        self.finish(chat)
        return chat, tools, attachments


def _configure(chat: Chat, reasoning: Reasoning | None, text: _Text | None, prefix: str) -> None:
    if reasoning and reasoning.effort:
        chat.effort = reasoning.effort
    if text and (format := text.format):
        if format.type == "json_schema":
            chat.answer_schema = required(format.schema_, f"{prefix}text.format.schema")
        else:
            chat.answer_schema = {"type": "object"} if format.type == "json_object" else None


def _read_item(item: _Item, at: str, transcript: Transcript, attachments: Attachments) -> None:
    def text(content: str | list[Part] | None, field: str) -> str:
        if not isinstance(content, list):
            return content or ""
        return joined(part.said(f"{at}.{field}.{number}", attachments) for number, part in enumerate(content))

    match kind := item.get("type", "message"):
        case "message":
            transcript.say(required(item.get("role"), f"{at}.role"), text(item.get("content"), "content"))
        case "reasoning":
            transcript.think(
                text(item.get("content"), "content")
                or unsealed(item.get("encrypted_content"))
                or text(item.get("summary"), "summary")
            )
        case "function_call" | "custom_tool_call":
            name = flat_name(required(item.get("name"), f"{at}.name"), item.get("namespace"))
            arguments = (
                item.get("arguments") if kind == "function_call" else {free_text.KEY: item.get("input") or ""}
            )
            transcript.call(required(item.get("call_id"), f"{at}.call_id"), name, arguments or {})
        case "function_call_output" | "custom_tool_call_output":
            transcript.result(item.get("call_id"), text(item.get("output"), "output"))
        case "web_search_call":
            pass  # another server's; it holds no results, and the answer that came of it follows
        case "item_reference":
            raise refusal(at, _STATELESS)
        case _:
            raise refusal(f"{at}.type", f"items of type {kind[:40]} are not supported")
