"""Builds the prompt for a chat: the thinking switch, the closing of a thought, and the prefill."""

import json
from typing import Any, NamedTuple

from sluicegate.core.errors import ApiError, invalid, too_large
from sluicegate.core.request import Chat, Json
from sluicegate.core.settings import THINKING_SWITCHES, ModelSettings
from sluicegate_handlers import ReplyFormat, detect

from .control_tokens import ESCAPE, ControlTokens, unescaped
from .history import History
from .sample import Sample
from .shared_tools import escaped_tools
from .template import ChatTemplate, PromptTooLarge, TemplateFailure


class Rendering(NamedTuple):
    text: str  # escaped where the client wrote it
    opening: str  # the part of the assistant's turn that it holds
    held: bool = False  # the proxy closed a thought, and the model may think all the same


class PromptBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        history: History,
        sample: Sample,
        format: ReplyFormat,
        settings: ModelSettings,
    ) -> None:
        self._template, self._history, self._sample = template, history, sample
        self._format, self._settings, self._default_thinking = format, settings, settings.default_thinking
        self._writes_calls = format.writer().writes_calls
        self._thought = thought = format.thought
        rewritten = thought and sample.rewrites(f"{thought.open[0]}Thought{thought.close[0]}Answer")
        self._past_thought = thought if rewritten else None
        self._makes_tags_of_keys = any(
            f"{start}{key}" in sample.text for start in ("<", "<|") for key in detect.ARGUMENTS
        )

    def build(self, chat: Chat, control: ControlTokens) -> Rendering:
        typed = [chat.messages, chat.variables, chat.answer_schema]  # the last only for its depth
        messages, variables, _ = control.escaped(typed)
        tools = escaped_tools(chat.tools, control) if chat.tools else []
        if self._past_thought or self._makes_tags_of_keys:
            messages = [
                self._suited(given, message, control) if message["role"] == "assistant" else message
                for given, message in zip(chat.messages, messages, strict=True)
            ]
        prefill = self._prefill_of(chat, control) if chat.prefill else None
        thinking = self._thinking(chat, prefill)
        variables = self._variables(chat, thinking, variables)
        closing = thinking is False and self._switch_off(variables)
        text = self._render(messages[:-1] if prefill else messages, tools, variables, chat)
        opening = self._opening(text)
        added = ""
        if thinking is False and self._format.parser({}, opening).thinking and self._thought:
            writer = self._format.writer(opening)
            writer.next_message()
            added, closing = writer.text, True
        if prefill:
            added += self._write_prefill(prefill, opening + added)
        is_begun = prefill and (prefill["content"] or prefill.get("reasoning_content"))
        held = closing and not is_begun and self._thought is not None and self._thought.hold != "never"
        return Rendering(text + added, unescaped(opening + added), held)

    def _suited(self, given: Json, message: Json, control: ControlTokens) -> Json:
        """An assistant's escaped message, suited to what this template does with it."""
        if thought := self._past_thought:
            # The template itself takes a leading thought out of the answer, so it must find those two tags.
            start, end = thought.open[0].strip(), thought.close[0].strip()
            before, opened, rest = given["content"].partition(start)
            reasoning, closed, answer = rest.partition(end)
            if closed and not before.strip():
                content = before + opened + closed.join(control.escaped([reasoning, answer]))
                message = message | {"content": content}
        if self._makes_tags_of_keys and (calls := message.get("tool_calls")):
            message = message | {"tool_calls": list(map(_call_with_escaped_keys, calls))}
        return message

    def _prefill_of(self, chat: Chat, control: ControlTokens) -> Json:
        """A prefill is in the model's own syntax, so the family's markers count in it."""
        thought = (*self._thought.open, *self._thought.close) if self._thought else ()
        tags = self._format.inner_tags.union(map(str.strip, thought)).difference(self._format.ends)
        prefill: Json = control.escaped(chat.messages[-1])
        return prefill | {"content": control.escaped(chat.messages[-1]["content"], tags)}

    def _start_tag(self, prefill: Json) -> str:
        """The tag with which the client itself opened a thought in the prefill's content, if it did."""
        tags = (spelling.strip() for spelling in (self._thought.open if self._thought else ()))
        return next((tag for tag in tags if prefill["content"].lstrip().startswith(tag)), "")

    def _thinking(self, chat: Chat, prefill: Json | None) -> bool | None:
        if chat.thinking is not None:
            return chat.thinking
        if chat.effort or (prefill and (prefill.get("reasoning_content") or self._start_tag(prefill))):
            return True
        return self._default_thinking

    def _variables(self, chat: Chat, thinking: bool | None, requested: Json) -> Json:
        variables: Json = dict(self._thought.on) if thinking and self._thought else {}
        variables |= self._settings.chat_template_kwargs
        if chat.effort and thinking:
            variables["reasoning_effort"] = chat.effort
        variables |= requested
        if thinking is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, thinking)
        return variables

    def _switch_off(self, variables: Json) -> bool:
        """Set the family's own switch. True if that is what closes a thought that would have been open."""
        switch = self._thought.off if self._thought else {}
        if not self._template.variables.intersection(switch):
            return False
        was_open = self._format.parser({}, self._opening(self._sample.asks_with(variables))).thinking
        if not was_open or (self._thought and self._thought.hold != "never"):
            variables.update(switch)
        return was_open

    def _opening(self, prompt: str) -> str:
        known = self._sample.generation_prompt
        return self._format.opening(prompt, known if prompt.endswith(known) else "")

    def _render(self, messages: list[Json], tools: list[Json], variables: Json, chat: Chat) -> str:
        if tools and not self._history.takes_tools:
            messages = self._with_tools_described(messages, tools)
        write_calls = self._write_calls if self._writes_calls else None
        try:
            return self._history.render(messages, tools, variables, write_calls, chat.add_generation_prompt)
        except PromptTooLarge as failure:
            raise too_large(str(failure)) from None
        except TemplateFailure as failure:
            message = unescaped(str(failure))
            raise ApiError(
                f"the chat template refused the request: {message}", code="template_error"
            ) from None

    def _write_calls(self, calls: list[tuple[str, Any]]) -> str:
        writer = self._format.writer()
        writer.calls(calls)
        return writer.text

    def _with_tools_described(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Some templates can write a call, yet never tell the model which tools there are."""
        lines = [
            "You can call these tools:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        ]
        if self._writes_calls:
            lines += [
                "",
                "Write a call like this:",
                self._write_calls([("tool_name", {"parameter": "value"})]),
            ]
        own = [messages[0]["content"], ""] if messages and messages[0]["role"] == "system" else []
        return [{"role": "system", "content": "\n".join(own + lines)}, *messages[bool(own) :]]

    def _write_prefill(self, message: Json, opening: str) -> str:
        content: str = message["content"]
        reasoning = message.get("reasoning_content")
        writer = self._format.writer(opening)
        tag = "" if reasoning else self._start_tag(message)
        if (tag or (reasoning and not content)) and not writer.may_think:
            raise invalid(
                "messages", "the last message has a thought to continue, but this prompt allows none"
            )
        if tag:
            return content.lstrip().removeprefix(tag).removeprefix("\n") if writer.thinking else content
        if reasoning and writer.may_think:
            writer.think(reasoning)
        if content:
            writer.answer(content)
        return writer.text


def _call_with_escaped_keys(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": _with_escaped_keys(function["arguments"])}}


def _with_escaped_keys(value: Any) -> Any:
    """For a template that writes a key as `<key>`, where the bracket is its own and the rest is typed."""
    if isinstance(value, dict):
        return {ESCAPE + key: _with_escaped_keys(member) for key, member in value.items()}
    return [_with_escaped_keys(member) for member in value] if isinstance(value, list) else value
