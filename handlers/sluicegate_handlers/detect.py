"""Chooses a family from what a chat template writes, and checks the choice by parsing it back."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .events import RECOVERY, Event, Message, fold
from .family import Family, tags_of
from .grammar import Grammar
from .parser import Parser
from .patterns import tags

# The known turn that a template is asked to write.
REASONING = "Sample reasoning"
ANSWER = "Sample answer"
TOOL = "sample_tool"
ARGUMENTS = {"city": "Sample city", "days": 3}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "description": "How many days."},
    },
    "required": ["city", "days"],
}


class Turn(NamedTuple):
    """A known turn as a template writes it, cut where the model would take over."""

    prompt: str
    reply: str


@dataclass(frozen=True)
class Evidence:
    text: str  # the template's source, and everything it rendered
    call_turn: Turn | None = None  # the known call, if the template writes past calls
    thought_turn: Turn | None = None  # the known reasoning and answer, likewise


@dataclass(frozen=True)
class Detection:
    family: Family
    verified: bool  # the family read the template's own call back
    reasons: tuple[str, ...]


def detect(families: Mapping[str, Family], evidence: Evidence) -> Detection:
    def by_fit(candidates: Iterable[Family]) -> list[Family]:
        return sorted(candidates, key=lambda family: _fit(family, evidence.text), reverse=True)

    callers = by_fit(family for family in families.values() if _shows_calls(family, evidence.text))
    reasons = [f"the template writes the call markers of: {_names(callers)}"]
    if evidence.call_turn:
        trials = {family: _recoveries(family, evidence.call_turn) for family in callers}
        callers = sorted((family for family in callers if trials[family] >= 0), key=trials.__getitem__)
        reasons.append(f"of those, these parse its sample call back: {_names(callers)}")
    elif callers:
        reasons.append("it does not write past calls, so the choice could not be checked")
    caller = callers[0] if callers else families["plain"]

    thinkers = by_fit(family for family in families.values() if _shows_thought(family, evidence.text))
    thinkers.sort(key=lambda family: (family is not caller, bool(family.calls) and not family.answer.close))
    thinker = next((one for one in thinkers if _reads_thought(one, evidence.thought_turn)), None)
    if thinker:
        reasons.append(f"{thinker.name} parses its sample thought back")
    elif thinker := next(iter(thinkers), None):
        reasons.append(f"it writes the thought markers of {thinker.name}")
    family = caller.with_turn_of(thinker or caller).preferring(evidence.text)
    return Detection(family, bool(callers and evidence.call_turn), tuple(reasons))


def _names(families: list[Family]) -> str:
    return ", ".join(family.name for family in families) or "no family"


def _fit(family: Family, text: str) -> tuple[int, int]:
    """More of the family's markers seen is better, then fewer unseen."""
    marks = tags_of(family).union(family.signs)
    seen = [mark for mark in marks if mark in text]
    return sum(map(len, seen)), len(seen) - len(marks)


def _shows_calls(family: Family, text: str) -> bool:
    if not family.calls:
        return False
    syntax = family.calls[0]
    openers = (tags(opener + head)[:1] or [opener + head] for opener in syntax.open for head in syntax.head)
    return (
        all(sign in text for sign in family.signs) if family.signs else any(one in text for [one] in openers)
    )


def _shows_thought(family: Family, text: str) -> bool:
    """A wrapper or header comes with a thought, so it has to be there too, unless it is optional to read."""
    if not family.thought:
        return False
    thought = family.thought
    wanted = tags(thought.open[0]) + tags("".join(family.header[:1]))
    if not family.header and any(tag in text for tag in tags(thought.close[0])):
        wanted = []
    elif not wanted:
        return False
    wrapper = tags_of(family.answer)
    has_wrapper = not wrapper or any(tag in text for tag in wrapper) or _shows_calls(family, text)
    return has_wrapper and all(tag in text for tag in wanted)


def _parse(family: Family, turn: Turn) -> tuple[Message, list[Event]]:
    grammar = Grammar(family)
    parser = Parser(grammar, {TOOL: PARAMETERS}, grammar.opening(turn.prompt))
    events = parser.feed(turn.reply) + parser.finish()
    return fold(events), events


def _recoveries(family: Family, turn: Turn) -> int:
    """How many recoveries it takes the family to read the known call, or -1 if it cannot."""
    message, events = _parse(family, turn)
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls if call.complete]
    return sum(kind == RECOVERY for kind, _ in events) if calls == [(TOOL, ARGUMENTS)] else -1


def _reads_thought(family: Family, turn: Turn | None) -> bool:
    if not turn:
        return False
    message, _ = _parse(
        Family(family.name, header=family.header, thought=family.thought, answer=family.answer), turn
    )
    return message.reasoning.strip() == REASONING and message.content.strip().startswith(ANSWER)
