"""Writes an assistant's turn in a family's own syntax, for prefills, continuations and past calls."""

import json
from collections.abc import Sequence
from typing import Any

from .family import CallSyntax, Pair
from .grammar import Grammar
from .parser import Parser
from .patterns import fill

_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class TurnWriter:
    """Carries on from where `opening` leaves the turn. `text` is what it has added."""

    def __init__(self, grammar: Grammar, opening: str = "") -> None:
        self.text = ""
        self._family = grammar.family
        self._parser = Parser(grammar, {}, opening)
        self._has_header = bool(opening) and self._parser.place.may_think
        self._calls = 0

    @property
    def may_think(self) -> bool:
        family = self._family
        return bool(
            family.thought and (self._parser.thinking or self._parser.place.may_think or family.header)
        )

    def _add(self, text: str) -> None:
        self.text += text
        self._parser.feed(text)

    def _begin(self, marker: str) -> None:
        """Start a new part of the turn, completing a marker that the prompt began."""
        if self._family.header and not self._has_header:
            self._add(self._family.header[0])
        self._has_header = False
        self._add(marker.removeprefix(self._parser.tail))

    def think(self, reasoning: str) -> None:
        assert self._family.thought
        if not self._parser.thinking:
            self._begin(fill(self._family.thought.open[0]))
        self._add(reasoning)

    def end_thought(self) -> None:
        if self._parser.thinking and self._family.thought:
            self._add(fill(self._family.thought.close[0]).removeprefix(self._parser.tail))
            self._has_header = False

    def next_message(self) -> None:
        """Close the thought, and leave the model free to answer or to call."""
        self.end_thought()
        self._begin("")
        self._has_header = True

    def answer(self, content: str = "") -> None:
        self.end_thought()
        if not self._parser.place.wrapped:
            self._begin(fill(self._family.answer.open[0]))
        self._add(content)

    def open_call(self, name: str) -> None:
        """Write a call up to where its arguments begin."""
        self.end_thought()
        answer, syntax = self._family.answer, self._family.calls[0]
        if not self._calls and self._parser.place.wrapped and answer.reserved:
            self._add(answer.close[0])
        self._calls += 1
        values = {"name": name, "index": str(self._calls), "id": f"call{self._calls:05}"}
        head = fill(syntax.head[0], **values)
        if self._calls == 1 or syntax.group == "each":
            marker = fill(syntax.open[0], **values) + "[" * (syntax.group == "list") + head
            is_first = self._parser.place.name == "start" and self._calls == 1
            self._begin(marker.lstrip("\n") if is_first else marker)
        else:
            self.text += (", " if syntax.group == "list" else "" if head else "\n") + head
        if syntax.arguments == "object":
            call_id = {syntax.keys.id: str(self._calls - 1)} if syntax.keys.id else {}
            self.text += _json(call_id | {syntax.keys.name: name, syntax.keys.arguments: 0})[:-2]

    def close_call(self, arguments: str, last: bool) -> None:
        syntax = self._family.calls[0]
        self.text += arguments + "}" * (syntax.arguments == "object") + "".join(syntax.tail[:1])
        if last or syntax.group == "each":
            self.text += "]" * (syntax.group == "list") + "".join(syntax.close[:1])

    def calls(self, calls: Sequence[tuple[str, Any]], last: bool = True) -> None:
        """Write whole calls. Arguments that are not a mapping are written as they are."""
        for position, (name, arguments) in enumerate(calls, 1):
            self.open_call(name)
            written = (
                _arguments(self._family.calls[0], arguments) if isinstance(arguments, dict) else arguments
            )
            self.close_call(str(written), last and position == len(calls))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _arguments(syntax: CallSyntax, arguments: dict[str, Any]) -> str:
    if syntax.pair:
        return "".join(_pair(syntax.pair, key, value) for key, value in arguments.items())
    if syntax.arguments == "python":
        return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
    return _delimited(arguments, syntax.quote) if syntax.quote else _json(arguments)


def _delimited(value: object, quote: str) -> str:
    if isinstance(value, dict):
        members = ((key if key.isidentifier() else quote + key + quote, item) for key, item in value.items())
        return "{" + ",".join(f"{key}:{_delimited(item, quote)}" for key, item in members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_delimited(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _pair(pair: Pair, key: str, value: object) -> str:
    type_name = pair.other_type or _TYPE_NAMES.get(type(value), "null")
    if isinstance(value, str):
        text, type_name = value, pair.string_type
        if pair.quote_open and ("<" in text or "&" in text or "\n" in text):
            text = pair.quote_open + text + pair.quote_close
    elif pair.item and isinstance(value, dict):
        text = "".join(_pair(pair, *member) for member in value.items())
    elif pair.item and isinstance(value, list):
        text = "".join(_pair(pair, pair.item, item) for item in value)
    else:
        text = _json(value)
    return fill(pair.open[0], key=key, type=type_name) + text + fill(pair.close[0], key=key)
