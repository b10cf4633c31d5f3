"""The closed-thought hold.

When the proxy closes a thought that the template opened, the model may think all the same, and only a late
end tag shows it. So the reply is read both ways, as a thought and as an answer, and nothing is reported
until one reading is proved. That reading then gets the whole text, and the reply streams on.
"""

import io
from collections.abc import Callable, Sequence
from typing import Literal

from .events import CALL, CONTENT, END, REASONING, Cause, Event, ReplyParser

Outcome = Literal["reasoning", "blank", "call", "answer"]
"""What the held text turned out to be."""


class Hold:
    """`as_thought` and `as_answer` make a parser for each reading; `start_tags` open a thought."""

    def __init__(
        self,
        as_thought: Callable[[], ReplyParser],
        as_answer: Callable[[], ReplyParser],
        reopened: Callable[[str], ReplyParser],
        start_tags: Sequence[str],
    ) -> None:
        self.outcome: Outcome | None = None
        self._as_thought, self._as_answer, self._reopened = as_thought, as_answer, reopened
        self._tags = [tag.strip() for tag in start_tags]
        self._parser = as_thought()
        self._answer: ReplyParser | None = as_answer()  # watched only until it reports something
        self._held = io.StringIO(newline="")
        self._recent = ""  # the end of the reasoning so far, in which a start tag may have begun
        self._overlap = max(map(len, self._tags), default=1)

    def feed(self, text: str) -> list[Event]:
        if self.outcome:
            return self._parser.feed(text)
        self._held.write(text)
        if self._answer:
            first = next((kind for kind, _ in self._answer.feed(text) if kind in (CONTENT, CALL)), None)
            if first == CALL:
                return self._release("call", self._as_answer())
            if first:
                self._answer = None
        events = self._parser.feed(text)
        return self._judge(events, is_over=any(kind == END for kind, _ in events))

    def finish(self, cut: bool = False) -> list[Event]:
        released = [] if self.outcome else self._judge(self._parser.finish(cut), is_over=True)
        return released + self._parser.finish(cut)

    def release(self) -> list[Event]:
        """Stop waiting, and take the held text for the answer."""
        return [] if self.outcome else self._release("answer", self._as_answer())

    def _judge(self, events: list[Event], is_over: bool) -> list[Event]:
        """Release the text if the events of the reading as a thought decide what it is."""
        recent = self._recent + "".join(text for kind, text in events if kind == REASONING)
        self._recent = recent[-self._overlap :]
        if found := [tag for tag in self._tags if tag in recent]:
            before, tag, after = self._held.getvalue().partition(min(found, key=recent.index))
            self.outcome, self._parser = "reasoning", self._reopened(tag)
            thought: list[Event] = [(REASONING, before)] if before.strip() else []
            return thought + self._parser.feed(after)
        if not self._parser.thinking:
            return self._release("reasoning", self._as_thought())
        return self.release() if is_over else []

    def _release(self, outcome: Outcome, parser: ReplyParser) -> list[Event]:
        events = parser.feed(self._held.getvalue())
        if outcome == "reasoning" and not any(kind == REASONING and text.strip() for kind, text in events):
            outcome, events = "blank", [event for event in events if event[0] != REASONING]
        self.outcome, self._parser = outcome, parser
        return events

    @property
    def thinking(self) -> bool:
        return self.outcome is not None and self._parser.thinking

    @property
    def in_call(self) -> bool:
        return self._parser.in_call

    @property
    def cause(self) -> Cause | None:
        return self._parser.cause if self.outcome else "closed_thought"

    def withheld(self) -> str:
        return self._parser.withheld() if self.outcome else self._held.getvalue()
