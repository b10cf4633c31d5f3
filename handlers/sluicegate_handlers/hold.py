"""The closed-thought hold.

When the proxy closes a thought that the template opened, the model may think all the same, and only a late
end tag shows it. So the reply is read both ways, as a thought and as an answer, and nothing is reported
until one reading is proved. That reading then gets the whole text, and the reply streams on.
"""

import io
import re
from collections.abc import Callable, Sequence
from typing import Literal

from .events import CALL, CONTENT, END, REASONING, Cause, Event, ReplyParser

Outcome = Literal["reasoning", "blank", "call", "answer"]
"""What the held text turned out to be."""


class Hold:
    """`as_thought` and `as_answer` make a parser for each reading, `reopened` one after a start tag."""

    def __init__(
        self,
        as_thought: Callable[[], ReplyParser],
        as_answer: Callable[[], ReplyParser],
        reopened: Callable[[str], ReplyParser],
        start_tags: Sequence[str],
    ) -> None:
        self.outcome: Outcome | None = None
        self._as_thought, self._as_answer, self._reopened = as_thought, as_answer, reopened
        self._parser = as_thought()
        self._answer: ReplyParser | None = as_answer()  # watched only until it reports something
        self._held = io.StringIO()
        self._find_tag = re.compile("|".join(map(re.escape, start_tags))).search
        self._overlap = max(map(len, start_tags))
        self._recent = ""  # the end of the held text, in which a start tag may have begun

    def feed(self, text: str) -> list[Event]:
        if self.outcome:
            return self._parser.feed(text)
        position = 0
        events: list[Event] = []
        while not self.outcome and position < len(text):
            # The readings race, so they are compared at the same places however the text was cut.
            piece = text[position : position + (1 if self._answer else self._overlap)]
            recent = self._recent + piece
            if tag := self._find_tag(recent):
                piece = piece[: max(1, tag.end() - len(self._recent) - 1)]
                recent = self._recent + piece
            position += len(piece)
            self._held.write(piece)
            if tag and tag.end() == len(recent):
                self._recent, events = "", self._watch(piece, tag[0])
            else:
                self._recent, events = recent[-self._overlap :], self._watch(piece)
        return events + self._parser.feed(text[position:]) if self.outcome else events

    def _watch(self, text: str, start_tag: str = "") -> list[Event]:
        """Read on both ways. `start_tag` is one that this text completes."""
        if start_tag and not self.in_call:
            before = self._held.getvalue().removesuffix(start_tag)
            self.outcome, self._parser, self._answer = "reasoning", self._reopened(start_tag), None
            return [(REASONING, before)] if before.strip() else []
        if self._answer:
            first = next((kind for kind, _ in self._answer.feed(text) if kind in (CONTENT, CALL)), None)
            if first == CALL:
                return self._release("call", self._as_answer())
            if first:
                self._answer = None
        is_over = (END, "") in self._parser.feed(text)
        if not self._parser.thinking and not (self._answer and self._answer.in_call):
            return self._release("reasoning", self._as_thought())
        return self.release() if is_over else []

    def finish(self, cut: bool = False) -> list[Event]:
        released = []
        if not self.outcome:
            self._parser.finish(cut)
            released = (
                self.release() if self._parser.thinking else self._release("reasoning", self._as_thought())
            )
        return released + self._parser.finish(cut)

    def release(self) -> list[Event]:
        """Stop waiting, and take the held text for the answer."""
        return [] if self.outcome else self._release("answer", self._as_answer())

    def _release(self, outcome: Outcome, parser: ReplyParser) -> list[Event]:
        events = parser.feed(self._held.getvalue())
        if outcome == "reasoning" and not any(kind == REASONING and text.strip() for kind, text in events):
            outcome, events = "blank", [event for event in events if event[0] != REASONING]
        self.outcome, self._parser, self._answer = outcome, parser, None
        return events

    @property
    def thinking(self) -> bool:
        return self.outcome is not None and self._parser.thinking

    @property
    def in_call(self) -> bool:
        return self._parser.in_call or (self._answer is not None and self._answer.in_call)

    @property
    def cause(self) -> Cause | None:
        return self._parser.cause if self.outcome else "closed_thought"

    def withheld(self) -> str:
        return self._parser.withheld() if self.outcome else self._held.getvalue()
