"""Anthropic's Messages request."""

import re
from typing import Annotated, Any, Literal, Required, TypedDict

from pydantic import Field, with_config
from pydantic_core import to_json

from sluicegate.core.errors import refusal
from sluicegate.core.request import Chat, Json
from sluicegate.core.work import checkpoint
from sluicegate.protocols.blocks import unsealed
from sluicegate.protocols.fields.request import Request
from sluicegate.protocols.media import Attachments, joined
from sluicegate.protocols.reading import (
    Echo,
    Effort,
    Fields,
    Listed,
    TokenLimit,
    ToolName,
    read_part,
    required,
)
from sluicegate.protocols.transcript import Transcript, function_tool, refuse_if_all_hosted

from .content import Content, texts_of

INVALID_JSON = "INVALID_JSON"  # the one key of an input whose text is no JSON object

# Claude Code begins its system prompt with a line that differs in every request, and so defeats any cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")


class _Block(Content):
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    tool: Json | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: _Format | None = None
    task_budget: Any = None  # a hint


@with_config(extra="ignore")
class _Message(TypedDict, total=False):
    role: Required[Literal["user", "assistant", "system"]]
    content: str | Listed[_Block]
    clear_at: Literal["next_user_message", "never"] | None
    output_config: _OutputConfig | None


class _Tool(Echo):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Listed[Json] | None = None
    strict: bool | None = None


class _ToolChange(Echo):
    name: str | None = None
    definition: _Tool | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class CountRequest(Request):
    messages: Annotated[Listed[_Message], Field(min_length=1)]
    system: str | Listed[Content] | None = None
    tools: Listed[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the older place of output_config.format

    def read(self) -> tuple[Chat, list[str], Attachments]:
        """With the types of the tools that were left out of the chat."""
        chat, tools = self.empty_chat(), _Tools()
        for position, tool in enumerate(self.tools or ()):
            tools.declare(tool, f"tools.{position}")
        attachments = Attachments(chat)
        chat.messages = self._messages(tools, attachments)
        chat.tools = tools.offered()
        chat.prefill = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
        if format := (self.output_config and self.output_config.format) or self.output_format:
            chat.answer_schema = format.schema_
        for config in (self.output_config, *(message.get("output_config") for message in self.messages)):
            chat.effort = (config.effort if config else None) or chat.effort
        self._choose_tools(chat, tools)
        refuse_if_all_hosted(hosted := list(tools.ignored.values()), chat)
        self.finish(chat)
        return chat, hosted, attachments

    def _messages(self, tools: _Tools, attachments: Attachments) -> list[Json]:
        transcript = Transcript()
        texts = (_BILLING_LINE.sub("", text) for text in texts_of(self.system, "system", attachments))
        if system := joined(filter(None, texts)):
            transcript.say("system", system)
        last_user = max((at for at, one in enumerate(self.messages) if one["role"] == "user"), default=0)
        for position, message in enumerate(self.messages):
            checkpoint()
            if message.get("clear_at") == "next_user_message" and position < last_user:
                continue
            blocks = message.get("content", "")
            if isinstance(blocks, str):
                blocks = [_Block(type="text", text=blocks)]
            if message["role"] == "assistant":
                _read_reply(blocks, f"messages.{position}.content", transcript, attachments)
            else:
                _read_input(
                    message["role"], blocks, f"messages.{position}.content", transcript, tools, attachments
                )
        return transcript.finish()

    def _choose_tools(self, chat: Chat, tools: _Tools) -> None:
        if not (choice := self.tool_choice):
            return
        chat.must_call = choice.type in ("any", "tool")
        chat.parallel_calls = not choice.disable_parallel_tool_use
        if choice.type == "none":
            chat.callable_tools = []
        elif choice.type == "tool":
            name = required(choice.name, "tool_choice.name")
            if name in tools.ignored:
                raise refusal("tool_choice", f"{name} is a built-in tool, which this server cannot run")
            chat.callable_tools, chat.parallel_calls = [name], False


class MessagesRequest(CountRequest):
    max_tokens: TokenLimit


class _Tools:
    def __init__(self) -> None:
        self.ignored: dict[str, str] = {}  # the types of built-in tools, by name
        self._declared: list[Json] = []
        self._redefined: dict[str, Json] = {}
        self._removed: set[str | None] = set()

    def declare(self, tool: _Tool, param: str) -> None:
        if function := self._function(tool, param):
            self._declared.append(function)

    def change(self, block: _Block, param: str) -> None:
        change = read_part(_ToolChange, block.tool, param)
        name = change.definition.name if change.definition else change.name
        (self._removed.add if block.type == "tool_removal" else self._removed.discard)(name)
        if change.definition and (function := self._function(change.definition, f"{param}.definition")):
            self._redefined[function["function"]["name"]] = function

    def offered(self) -> list[Json]:
        added = dict(self._redefined)
        tools = [added.pop(tool["function"]["name"], tool) for tool in self._declared]
        return [tool for tool in (*tools, *added.values()) if tool["function"]["name"] not in self._removed]

    def _function(self, tool: _Tool, param: str) -> Json | None:
        checkpoint()
        if tool.type and tool.type != "custom":
            self.ignored[tool.name or tool.type] = tool.type
            return None
        description = tool.description
        if tool.input_examples:
            examples = (f"Example input: {to_json(one).decode()}" for one in tool.input_examples)
            description = "\n".join(filter(None, (description, *examples)))
        name, schema = (
            required(tool.name, f"{param}.name"),
            required(tool.input_schema, f"{param}.input_schema"),
        )
        return function_tool(name, description, schema, tool.strict)


def _read_reply(blocks: list[_Block], param: str, transcript: Transcript, attachments: Attachments) -> None:
    for number, block in enumerate(blocks):
        at = f"{param}.{number}"
        if block.type == "tool_use":
            given = required(block.input, f"{at}.input")
            arguments = (
                text if len(given) == 1 and isinstance(text := given.get(INVALID_JSON), str) else given
            )
            transcript.call(required(block.id, f"{at}.id"), required(block.name, f"{at}.name"), arguments)
        elif block.type == "thinking":
            transcript.think(block.thinking or unsealed(block.signature))
        elif block.type != "redacted_thinking":
            transcript.say("assistant", block.said(at, attachments))


def _read_input(
    role: str,
    blocks: list[_Block],
    param: str,
    transcript: Transcript,
    tools: _Tools,
    attachments: Attachments,
) -> None:
    """Results go first, wherever they stand, since a template looks for them right after the calls."""
    texts, count = [], len(transcript.messages)
    for number, block in enumerate(blocks):
        at = f"{param}.{number}"
        if block.type == "tool_result":
            text = joined(texts_of(block.content, f"{at}.content", attachments))
            if block.is_error and text[:5].lower() != "error":  # no template has a place for the flag
                text = f"Error: {text}"
            transcript.result(required(block.tool_use_id, f"{at}.tool_use_id"), text)
        elif block.type in ("tool_addition", "tool_removal"):
            tools.change(block, f"{at}.tool")
        else:
            texts.append(block.said(at, attachments))
    if any(texts) or (role == "user" and len(transcript.messages) == count):
        transcript.say(role, joined(texts))
