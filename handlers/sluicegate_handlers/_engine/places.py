"""The state machine of one reply: thought, answer and calls, for any family.

Outside a call the state is a `Place`, and each marker moves to another. Inside one a reader takes over,
and hands back through the methods of `Caller`.
"""

import functools

from .._arguments.caller import Caller
from .._arguments.gap import Found, Gap
from .._arguments.json_arguments import ArgumentsReader
from .._arguments.object_reader import ObjectReader
from .._arguments.pair_reader import pair_reader
from ..events import ARGUMENTS, CONTENT, END, REASONING, Kind, Tools
from ..family import CallSyntax
from .grammar import Grammar, Place, PlaceName
from .machine import Reader
from .openers import Opener
from .scanner import Rule

_SINKS: dict[str, Kind] = {"thought": REASONING, "answer": CONTENT, "broken_call": ARGUMENTS}


@functools.lru_cache(1024)
def _thinking_or_not(place: Place, may_think: bool) -> Place:
    return place._replace(may_think=may_think)


class _Outside(Reader):
    """The reader of every `Place`."""

    in_call = False

    def __init__(self, parser: Places, place: Place) -> None:
        self.scanner = parser.grammar.built(Grammar.scanner, place)
        self._parser = parser
        self._sink = None if place.trial else _SINKS.get(place.name)

    def text(self, text: str) -> None:
        if self._sink:
            self._parser.events.append((self._sink, text))

    def marker(self, rule: Rule, text: str) -> None:
        self._parser.move(rule)


class Places(Caller):
    def __init__(self, grammar: Grammar, tools: Tools) -> None:
        super().__init__(grammar, tools)
        self.at_message_start = True
        self._has_answer = False  # with a visible character, in this message
        self._call_from = self._opener_end = 0  # the span of the latest call's first marker
        self._cut = False
        self._go(Place("start", calls=bool(tools), may_think=True))

    def _go(self, place: Place) -> None:
        self._has_answer |= place.name == "answer" and not place.trial
        may_think = place.name == "start" and not self._has_answer and not place.trial
        self.place = place = place if may_think == place.may_think else _thinking_or_not(place, may_think)
        self.watchful = bool(place.trial)
        if place.name != "ended":
            self.thinking = place.name in ("new_thought", "thought") or place.trial == "thought"
        self.reader = _Outside(self, place)

    def _go_to(self, name: PlaceName, called: bool = False, syntax: CallSyntax | None = None) -> None:
        was = self.place
        self._go(
            Place(name, was.calls, was.may_think, was.wrapped, called, was.bare, was.trial, was.code, syntax)
        )

    def move(self, rule: Rule) -> None:
        place = self.place
        self.at_message_start = rule.tag == "header" or (self.at_message_start and rule.tag == "blank")
        match rule.tag:
            case "thought":
                if place.wrapped and self.grammar.family.answer.reserved:
                    self.place = place._replace(wrapped=False)
                self._go_to("new_thought")
            case "other" if place.name == "new_thought":
                self._go_to("thought")
            case "thought_end":
                self._go_to("start")
            case "header" | "answer" | "answer_end":
                self._has_answer &= rule.tag != "header"
                self.place = place._replace(wrapped=rule.tag == "answer")
                self._go_to("start", called=rule.tag == "answer_end")
            case "call" | "damaged_call":
                self._open_call(rule)
            case "section":
                self.leave_call()
            case "other" if place.syntax and self.grammar.openers.sure_closers(place.syntax):
                self._call_from = self._opener_end = self.start
                self._read_gap(place.syntax, in_section=True)
            case "section_end" | "other" if place.name == "section":
                self._go_to("start", called=True)
            case "other":
                self._go_to("answer")
            case "blank" if not place.trial:
                self._report(CONTENT, self.start, self.end)
            case "stray":
                self.recover("markup_dropped")
            case "end":
                self._go_to("ended")
                if not place.trial:
                    self.events.append((END, ""))

    def _report(self, kind: Kind, start: int, end: int | None) -> None:
        if text := self.raw(start, end):
            self.events.append((kind, text))

    def _open_call(self, rule: Rule) -> None:
        opener: Opener = rule.detail
        self._call_from, self._opener_end = self.start, self.end
        if rule.tag == "damaged_call":
            self._read_gap(opener.syntax, in_section=False)
            return
        if opener.loose:
            self.recover("missing_opener")
        self._read_call(opener, self.captures(rule).get("name", ""), rule.needs_declared_name)

    def _read_call(self, opener: Opener, name: str, needs_declared_name: bool = True) -> None:
        syntax = opener.syntax
        self.expect_call(syntax)
        if syntax.arguments == "object":
            self.reader = ObjectReader(self, needs_declared_name)
            return
        self.begin_call(name)
        if opener.empty:
            self.end_call()
        else:
            self.reader = pair_reader(self, opener.loose) if syntax.pair else ArgumentsReader(self)

    def _read_gap(self, syntax: CallSyntax, in_section: bool) -> None:
        """Damaged markup, which may lead to a call, or in a section to its next marker."""

        def take_up(found: Found | None) -> None:
            if found and (found.name or found.place == "object"):
                self._take_up_call(syntax, found)
            elif found and self.end > self._call_from and (in_section or found.place == "restart"):
                self.recover("markup_dropped")
                self.leave_call()
            elif in_section:
                self._go_to("start", called=True)
                self.go_back(self._call_from)
            else:
                self.give_up_opener()

        self.expect_call(syntax)
        self.is_sure = not in_section
        self.reader = Gap(self, take_up)

    def _take_up_call(self, syntax: CallSyntax, found: Found) -> None:
        if found.place == "object":
            self.recover("missing_opener")
            self._read_call(Opener(self.grammar.openers.bare_object), "")
            return
        self.recover("markup_dropped")
        self.begin_call(found.name)
        self.members.is_repaired = True
        if found.place == "arguments":
            self.reader = ArgumentsReader(self)
        elif found.place == "value":
            pair_reader(self, loose=True).open_value(found.key, found.type)
        else:
            self.end_call()

    def give_up_opener(self) -> None:
        """No call follows the latest opener, so it is text."""
        self._report(CONTENT, self._call_from, self._opener_end)
        self._go_to("answer")
        self.go_back(self._opener_end)

    def leave_call(self) -> None:
        self._go_to("section", syntax=self.syntax)

    def _release_call(self) -> None:
        self.reader.abandon()
        self.members.release()

    def fail_call(self, unread: str = "") -> None:
        if self.has_begun:
            self._release_call()
        if self._cut and self.is_sure:  # it may only have stopped short
            self.recover("markup_dropped")
            self._go_to("ended")
        elif self.has_begun:
            self.recover("invalid_arguments")
            self.members.write(unread)
            self._go_to("broken_call", syntax=self.syntax)
        else:
            if not self.syntax.doubtful:
                self.recover("markup_as_text")
            self._report(CONTENT, self._call_from, self.end)
            self._go_to("answer")

    @property
    def in_call(self) -> bool:
        return self.reader.in_call
