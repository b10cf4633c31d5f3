"""Reads arguments that are written as tagged keys and raw values, and writes them forwards as JSON.

A raw value has no quoting, so its closer counts only when what follows it is legal there, and never
inside a quoted string of an array or object. Strings stream. A value that may have another type waits
until it either ends or can only be a string.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .call_readers import Caller
from .family import CallSyntax
from .grammar import Grammar
from .json_reader import MAX_DEPTH, quote
from .machine import Reader
from .patterns import AHEAD, LAST_SPACE, SPACE, Pattern, Run, bare, lead, literal, optional, padded, padding
from .scanner import Rule, Scanner
from .schema import ANY_TYPE, Schema, may_become, typed

_UNDECIDED = 64  # a value's beginning tells no more after this many characters
_QUOTING = re.compile(r"""\\.|["'\n]""", re.DOTALL)


@dataclass
class _Container:
    schema: Schema
    is_array: bool = False
    filled: bool = False


class PairReader(Reader):
    """`loose` says that the call's opener was missing, so its closer is not due either."""

    def __init__(self, parser: Caller, syntax: CallSyntax, name: str, loose: bool) -> None:
        assert syntax.pair
        self._loose = loose
        self._parser, self._syntax, self._pair = parser, syntax, syntax.pair
        self._schema = Schema(parser.tools.get(name, {}))  # of the value being read
        self._containers = [_Container(self._schema)]
        self._types: frozenset[str] = frozenset()
        self._value = io.StringIO()  # as much of it as is withheld
        self._quote, self._quote_checked = "", 0  # the quote that is open at that offset of the value
        self._enter("between")
        parser.write("{")

    def _enter(self, state: str) -> None:
        grammar, key = self._parser.grammar, (self._syntax, state, self._loose)
        if key not in grammar.scanners:
            rules = _rules(grammar, *key)
            grammar.scanners[key] = Scanner(rules, anchored=state not in ("value", "quoted"))
        self.scanner, self._state = grammar.scanners[key], state

    def text(self, text: str) -> None:
        if not self.cause:
            self._parser.write(quote(text)[1:-1])
            return
        is_undecided = self._value.tell() < _UNDECIDED
        self._value.write(text)
        if is_undecided and not may_become(self._value.getvalue()[:_UNDECIDED], self._types):
            self.cause = None
            self._parser.write(quote(self._value.getvalue())[:-1])

    def abandon(self) -> None:
        if self.cause:
            self._parser.write(quote(self._value.getvalue())[:-1])

    def marker(self, rule: Rule, text: str) -> None:
        if rule.detail:
            self._parser.recover(rule.detail)
        if rule.tag == "space":
            return
        if rule.tag == "key":
            captures = self._parser.captures(rule)
            self._open_member(captures["key"], captures.get("type", ""))
        elif rule.tag == "quote":
            self._enter("quoted")
        elif rule.tag == "value_end" and self._is_in_string(text):
            self.text(text)
        elif rule.tag in ("value_end", "last_value_end"):
            self._close_value()
        elif self._state == "opened":
            self._enter("value")
        elif rule.tag == "container_end":
            self._parser.write("]" if self._containers.pop().is_array else "}")
            self._expect_member()
        elif rule.tag == "call_end":
            self._parser.write("}")
            self._parser.complete_call()
            self._parser.leave_call()
        else:
            self._parser.fail_call(text)

    def _open_member(self, key: str, type: str) -> None:
        parser = self._parser
        if self._state == "opened":  # a key where a value was due, so the value is a container
            if len(self._containers) == MAX_DEPTH:
                parser.fail_call()
                return
            declared = self._types & {"array", "object"}
            is_array = declared == {"array"} or (declared != {"object"} and key == self._pair.item)
            self._containers.append(_Container(self._schema, is_array))
            parser.write("[" if is_array else "{")
        container = self._containers[-1]
        parser.write((", " if container.filled else "") + ("" if container.is_array else quote(key) + ": "))
        container.filled = True
        self._schema = container.schema.item() if container.is_array else container.schema.member(key)
        self._types = self._schema.types()
        if type:
            self._types = frozenset() if type == self._pair.string_type else ANY_TYPE | {"string"}
        self._value, self.cause, self.withheld_from = io.StringIO(), "typed_value", parser.end
        self._quote, self._quote_checked = "", 0
        self._enter("opened" if self._pair.item or self._pair.quote_open else "value")

    def _is_in_string(self, closer: str) -> bool:
        """Whether an array or object stops inside one of its strings, none of which can span lines."""
        if not self.cause or self._state == "quoted" or not self._types & {"array", "object"}:
            return False
        self._value.seek(self._quote_checked)
        for mark in _QUOTING.findall(self._value.read() + closer):
            if mark in ("\n", self._quote):
                self._quote = ""
            elif not self._quote and len(mark) == 1:
                self._quote = mark
        self._quote_checked = self._value.tell() + len(closer)
        return bool(self._quote)

    def _close_value(self) -> None:
        self._parser.write(typed(self._value.getvalue(), self._types) if self.cause else '"')
        self.cause = None
        self._expect_member()

    def _expect_member(self) -> None:
        self._enter("nested" if self._containers[1:] else "between")


def _rules(grammar: Grammar, syntax: CallSyntax, state: str, loose: bool) -> Iterator[Rule]:
    pair = syntax.pair
    assert pair
    closers = [bare(closer) for closer in pair.close]
    opens = sorted(pair.open, key=len, reverse=True)
    keys = [Rule("key", SPACE + bare(opener), padding(opener)[1]) for opener in opens]
    tails = [SPACE + bare(tail) for tail in syntax.tail]
    closes = [SPACE + bare(close) for close in syntax.close]
    if state in ("between", "nested"):
        yield Rule("space", LAST_SPACE)
    if state == "between":
        yield from (Rule("call_end", AHEAD + tail) for tail in tails)
        yield from (Rule("call_end", AHEAD + close, detail="missing_closer") for close in closes)
        yield from keys
    elif state == "nested":
        yield from (Rule("container_end", SPACE + closer) for closer in closers)
        yield from keys
    elif state == "opened":
        if pair.quote_open:
            yield Rule("quote", literal(pair.quote_open))
        if pair.item:
            yield from (Rule("value", AHEAD + SPACE + closer) for closer in closers)
            yield from keys
    else:
        unquote = literal(pair.quote_close) + SPACE if state == "quoted" else ()
        followers = [SPACE + bare(lead(opener)) for opener in pair.open] + grammar.endings
        followers += [tail + after for tail in tails for after in _after_call(grammar, syntax, loose)]
        followers += [close + after for close in closes for after in _after_call(grammar, syntax, False)]
        rests = [
            tail + close + ending for tail in tails for close in closes or [()] for ending in grammar.endings
        ]
        for closer in pair.close:
            # With nothing more to come, a quote that was left open cannot hide the closer.
            yield from (Rule("last_value_end", unquote + padded(closer) + AHEAD + rest) for rest in rests)
            for follower in dict.fromkeys(followers):
                yield Rule("value_end", unquote + padded(closer) + AHEAD + follower)
        for tail in syntax.tail:  # the last closer was left out, and the reply ends with the call
            for close in syntax.close or ("",):
                for ending in grammar.endings:
                    rest = bare(tail) + SPACE + bare(close) + ending
                    yield Rule(
                        "last_value_end",
                        optional(padding(pair.close[0])[0]) + AHEAD + rest,
                        detail="missing_closer",
                    )


def _after_call(grammar: Grammar, syntax: CallSyntax, loose: bool) -> list[Pattern]:
    """What may follow a call's tail. Where no closer is due, so may a new line, a tag or a word."""
    markup = [SPACE + bare(lead(one)) for one in syntax.close + syntax.head + syntax.open if lead(one)]
    prose: list[Pattern] = [(Run(r"[\r\n<\w]"),)] if loose or not syntax.close else []
    return prose + markup + grammar.endings
