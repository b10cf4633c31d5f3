"""Turns a family's spellings into the scanner of each place in a reply."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..family import CallSyntax, Family, Thought, spellings_of, tags_of
from .code import BACKTICKS, CODE_ENDS, LANGUAGE, CodeKind
from .openers import Openers
from .patterns import (
    AHEAD,
    LAST_SPACE,
    PLACEHOLDER,
    SPACE,
    TEXT_END,
    Pattern,
    Run,
    bare,
    first_tag,
    lead,
    literal,
    optional,
    padded,
    padding,
)
from .scanner import Rule, Scanner

# Many models write these although their templates never do.
_USUAL_THOUGHT = Thought(("<think>\n",), ("\n</think>\n\n",))
# What a model that has forgotten its own tags puts around a JSON call, such as `<tools>`.
_MADE_UP_TAGS = [(*literal(word), Run(r"\w", 0, 16), *literal(">")) for word in ("tool", "function")]

type PlaceName = Literal["start", "new_thought", "thought", "answer", "section", "broken_call", "ended"]


class Place(NamedTuple):
    """Where the parser stands, outside any call's arguments."""

    name: PlaceName
    calls: bool  # whether call markup counts
    may_think: bool = False  # the answer has no visible character yet
    wrapped: bool = False  # inside the answer's wrapper
    called: bool = False  # the last thing written was a call
    bare: bool = False  # the reply began with JSON or with code, and may be nothing but calls
    trial: Literal["thought", "bare", "code"] | None = None  # why the calls since some point may be none
    code: CodeKind | None = None  # in which the calls on trial stand
    syntax: CallSyntax | None = None  # of the section that is open


class Grammar:
    """A family's scanners, compiled when first needed and shared by all its replies."""

    def __init__(self, family: Family, ends: Iterable[str] = ()) -> None:
        self.family, self.thought = family, family.thought or _USUAL_THOUGHT
        closers = {spelling.strip() for spelling in spellings_of(dataclasses.replace(family, end=()))}
        # A token that closes a message or a call cannot also end the turn, whatever the tokenizer says.
        self.ends = tuple(dict.fromkeys([*family.end, *(end for end in ends if end and end not in closers)]))
        self.tags = tags_of(family) | {end.strip() for end in self.ends}
        leads = {
            lead(call.open[0] or head) for call in family.calls if not call.doubtful for head in call.head
        }
        self.find_tag = re.compile("|".join(map(re.escape, (self.tags | leads) - {""})) or "(?!)").search
        self.endings = [SPACE + ending for ending in (TEXT_END, *map(bare, self.ends))]
        self.openers = Openers(family, self.find_tag, self.endings)
        self._built: dict[Hashable, Any] = {}

    def built[Result](self, build: Callable[..., Result], *arguments: Hashable) -> Result:
        """`build(grammar, *arguments)`, made once."""
        result: Result
        try:
            result = self._built[build, arguments]
        except KeyError:
            result = self._built[build, arguments] = build(self, *arguments)
        return result

    def scanner(self, place: Place) -> Scanner:
        rules = () if place.name == "ended" else getattr(self, f"_{place.name}")(place)
        return Scanner(rules, anchored=place.name in ("start", "new_thought", "section"))

    def _start(self, place: Place) -> Iterator[Rule]:
        """Before a message's text, and after a call."""
        family, thought = self.family, self.thought
        is_between_messages = family.header and not place.wrapped and not place.trial
        opens = thought.open if place.may_think or (is_between_messages and family.thought) else ()
        exact = _exact(opens)
        yield from _rules("thought", exact, SPACE)
        yield from self._calls(place, SPACE)
        yield from _rules("thought", (spelling for spelling in opens if spelling not in exact), SPACE)
        yield from self._verdicts(place, SPACE) if place.trial == "thought" else ()
        yield from () if place.wrapped else _rules("answer", family.answer.open, SPACE)
        yield from self._answer_ends(place, SPACE)
        yield from _rules("skip", thought.close, SPACE) if place.may_think else ()
        yield from self._boundaries(SPACE if place.called or family.header else None)
        if place.called or family.header:
            yield Rule("skip", LAST_SPACE)
        for syntax in family.calls if place.called and place.calls else ():  # a closer too many
            yield from _rules("skip", self.openers.sure_closers(syntax), SPACE, keep_padding=True)
        yield from self._garbled_headers() if is_between_messages else ()
        yield from self.openers.damaged(SPACE) if place.calls else ()
        if place.bare:
            yield from self.openers.heads(self.openers.bare_object, (*SPACE, Run(r"\[", 0, 1)), loose=True)
            yield Rule("skip", (*SPACE, BACKTICKS._replace(least=3), LANGUAGE, *AHEAD, Run(r"\s")))
            yield Rule("skip", (*SPACE, BACKTICKS))
            yield from (Rule("skip", (*SPACE, *literal("<"), *optional("/"), *tag)) for tag in _MADE_UP_TAGS)
        elif place.calls and place.may_think and not place.called and family.calls:
            yield Rule("bare", (*AHEAD, *SPACE, Run(r"[`{\[]")))
            yield from (Rule("bare", (*AHEAD, *SPACE, *literal("<"), *tag)) for tag in _MADE_UP_TAGS)
        yield Rule("blank", (SPACE[0]._replace(least=SPACE[0].most),))  # more than any rule looks past

    def _garbled_headers(self) -> Iterator[Rule]:
        """Half a header before the next tag, or a garbled one that is closed with no text after it."""
        answer, header = self.family.answer, self.family.header[0]
        for half in filter(None, (first_tag(header), header.removeprefix(first_tag(header)))):
            yield Rule("stray", (*SPACE, *bare(half), *AHEAD, *literal("<|")))
        for tag in dict.fromkeys(filter(None, map(first_tag, answer.open))):
            for closer in answer.close:
                yield Rule("stray", (*SPACE, *literal(tag), Run(r"[^\s<]", 0, 256), *bare(closer)))

    def _new_thought(self, place: Place) -> Iterator[Rule]:
        """A model often writes the start tag although the prompt has it already."""
        return _rules("thought", _exact(self.thought.open), SPACE)

    def _thought(self, place: Place) -> Iterator[Rule]:
        yield from _rules("thought_end", self.thought.close)
        yield from (Rule("thought_end", AHEAD + bare(spelling)) for spelling in self.thought.ends_at)
        yield from self._calls(place, None)
        yield from self._boundaries(None)
        yield from self.openers.damaged(None) if place.calls else ()

    def _answer(self, place: Place) -> Iterator[Rule]:
        yield from self._calls(place, None)
        yield from self._verdicts(place, None)
        if self.family.answer.reserved and not place.wrapped:
            yield from _rules("answer", _exact(self.family.answer.open))
            if self.family.header and not place.trial:  # the text so far may be a garbled header
                yield from _rules("thought", filter(first_tag, self.thought.open))
        yield from self._answer_ends(place, None)
        yield from self._boundaries(None)
        yield from self.openers.damaged(None) if place.calls else ()

    def _section(self, place: Place) -> Iterator[Rule]:
        """After a call's arguments: its closers, each of which may be missing, or the next call."""
        syntax = place.syntax
        assert syntax
        yield from self._calls(place, SPACE)
        yield from self.openers.siblings(syntax, needs_declared_name=place.trial == "thought")
        last = syntax.close or (syntax.tail if syntax.group == "each" else ())
        yield from _rules("section_end", last, SPACE, keep_padding=True)
        yield from _rules("skip", syntax.tail, SPACE, keep_padding=True)
        if not syntax.pair:
            list_end = "section_end" if syntax.group == "list" and not syntax.close else "skip"
            yield Rule(list_end, (*SPACE, Run("[,;]", 0, 1), *SPACE, *literal("]")))
            yield Rule("skip", SPACE + literal("}"))

    def _broken_call(self, place: Place) -> Iterator[Rule]:
        """Arguments that stopped making sense run on to whatever surely ends the call."""
        assert place.syntax
        others = [*self._calls(place, None), *self._boundaries(None)]
        closers = map(padded, self.openers.sure_closers(place.syntax))
        yield from (Rule("section", AHEAD + pattern) for pattern in closers)
        for rule in others:
            yield Rule("section", AHEAD + rule.pattern, needs_declared_name=rule.needs_declared_name)

    def _calls(self, place: Place, lead: Pattern | None) -> Iterator[Rule]:
        in_thought = place.name == "thought" or place.trial == "thought"
        at_start = lead is not None and not (place.wrapped and self.family.header)
        for syntax in self.family.calls if place.calls else ():
            if at_start or not syntax.at_start:
                yield from self.openers.opening(syntax, lead, in_thought, is_open=place.syntax is syntax)
        for syntax in self.family.calls if place.calls and at_start else ():
            yield from self.openers.without_first_tag(syntax)

    def _verdicts(self, place: Place, lead: Pattern | None) -> Iterator[Rule]:
        """What shows that the calls on trial were none."""
        if place.trial == "thought":
            yield from _rules("thought_end", self.thought.close, lead)
        if place.code and lead is None:
            yield from CODE_ENDS[place.code]

    def _boundaries(self, lead: Pattern | None) -> Iterator[Rule]:
        yield from _rules("header", self.family.header, lead)
        yield from _rules("end", self.ends, lead)

    def _answer_ends(self, place: Place, lead: Pattern | None) -> Iterator[Rule]:
        answer = self.family.answer
        if answer.reserved:
            yield from _rules("answer_end", answer.close, lead)
        elif place.wrapped:  # a closer that is ordinary text counts only with nothing but calls after it
            openers = [rule.pattern for rule in self._calls(place, SPACE)]
            for rule in _rules("answer_end", answer.close, lead):
                for follower in self.endings + openers:
                    yield dataclasses.replace(rule, pattern=rule.pattern + AHEAD + follower)

    def opening(self, prompt: str) -> str:
        """The markers with which a prompt ends. They set the parser's first state."""
        found = self._opening.search(prompt, max(0, len(prompt) - 200))
        return found[0] if found else ""

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        family = self.family
        thought = (*family.thought.open, *family.thought.close) if family.thought else ()
        whole = {
            PLACEHOLDER.sub("", one).strip() for one in (*thought, *family.answer.open, *family.header)
        } - {""}
        # A header of plain punctuation, such as `>>>`, is left unfinished for the model to complete.
        begun = {found[0] for one in whole if (found := re.match(r"(\W)\1+", one))}
        markers = "|".join(re.escape(one) for one in sorted(whole | begun, key=len, reverse=True)) or "(?!)"
        return re.compile(rf"(?:(?:{markers})\s*)+\Z")


def _exact(spellings: Iterable[str]) -> list[str]:
    return [spelling for spelling in spellings if not PLACEHOLDER.search(spelling)]


def _rules(
    tag: str, spellings: Iterable[str], lead: Pattern | None = None, keep_padding: bool = False
) -> Iterator[Rule]:
    """A rule for each spelling, longest first. `lead` stands in for the padding before it."""
    for spelling in sorted(filter(None, spellings), key=len, reverse=True):
        pattern = padded(spelling) if lead is None else lead + bare(spelling)
        yield Rule(tag, pattern, "" if keep_padding else padding(spelling)[1])
