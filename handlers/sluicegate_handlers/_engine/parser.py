"""The parser of one reply: how it begins and ends, and what it withholds meanwhile."""

from .._arguments.json_arguments import Closing
from ..events import CALL, END, Cause, Event, Tools
from .grammar import Grammar, Place
from .trials import Trials

# With no more text, these are what the beginning of a longer marker is read as.
_FALLBACKS = ("text", "other", "word", "raw", "inner_quote", "mark", "closer", "possible_end", "damaged_call")


class Parser(Trials):
    """`opening` is the part of the assistant's turn that the prompt holds. It is read, and not reported."""

    def __init__(self, grammar: Grammar, tools: Tools, opening: str = "") -> None:
        super().__init__(grammar, tools)
        self._carried: list[Event] = []
        if opening:
            self._read_opening(opening)

    def _read_opening(self, opening: str) -> None:
        events = self.feed(opening)
        if isinstance(self.reader, Closing):
            self.reader.conclude(cut=False)
        is_in_call = self.in_call or self.place.name == "broken_call"
        if not is_in_call or self.place.trial:
            self.muted = self.size
        elif self.has_begun:  # half a call is of no use, so it is reported whole
            start = max(position for position, (kind, _) in enumerate(events) if kind == CALL)
            self._carried, self.watchful = events[start:], True

    def read(self, text: str) -> None:
        self.events += self._carried
        self._carried, self._reported, self.watchful = [], 0, bool(self.place.trial)
        self.scan(text, final=False)
        if self.place.trial:
            del self.events[self._reported :]
            if self.place.name == "ended":
                self.discard_rest()
                self._conclude()
                if (END, "") not in self.events:  # the marker was inside a call, on the last reading
                    self.events.append((END, ""))

    def finish(self, cut: bool = False) -> list[Event]:
        self.events, self._carried, self._reported = self._carried, [], 0
        self._cut = cut
        self._conclude()
        self.forget()
        return self.events

    def _conclude(self) -> None:
        """Let each reader that was waiting decide, then any trial, until none has more to read."""
        while True:
            self._flush()
            self.start = self.end = self.size
            reader = self.reader
            reader.conclude(self._cut and not self.place.trial)
            if self.reader is reader and self.end == self.size:
                if not self.place.trial:
                    break
                self._judge()
            self.scan(self.span(self.end), final=False)
        if self.in_call and self.has_begun and self._cut:
            self._release_call()
        elif self.in_call:
            self.fail_call()
        self._go(Place("ended", calls=False))

    def _flush(self) -> None:
        """Read the withheld tail, unless it is unfinished markup and the token limit is to blame."""
        if self._tail_is_unfinished_markup():
            if self._cut:
                self.tail = ""
                self.recover("markup_dropped")
            elif not self.in_call:
                self.recover("markup_as_text")
        self.scan(self.tail, final=True)

    def _tail_is_unfinished_markup(self) -> bool:
        tail, place = self.tail, self.place
        if not tail.strip() or self.thinking or place.trial:
            return False
        rule, start, end = self.reader.scanner.find(tail, 0, True, self.names)
        is_unfinished = start > 0 or rule.tag in _FALLBACKS
        if self.in_call:  # one that has not begun stands or falls as a whole
            return self.has_begun and (is_unfinished or (rule.tag == "key" and end < len(tail)))
        in_header = place.name == "start" and not place.wrapped and self.grammar.family.header
        if in_header or place.called or place.name == "section":
            return is_unfinished or (self._cut and rule.tag in ("skip", "section_end") and end < len(tail))
        return is_unfinished and bool(self.grammar.find_tag(tail))

    @property
    def cause(self) -> Cause | None:
        reader = self.reader
        if self.place.trial or (reader.in_call and (not self.has_begun or self.members.is_withholding)):
            return "unconfirmed_call"
        if reader.cause or not self.tail:
            return reader.cause
        if self.tail.isspace():
            return "padding"
        return "open_head" if self.grammar.find_tag(self.tail) else "partial_marker"

    def withheld(self) -> str:
        if self.place.trial:
            return self.raw(self._trial_from)
        if self.in_call and not self.has_begun:
            return self.raw(self._call_from)
        if self.in_call and self.members.is_withholding:
            return self.raw(self.members.withheld_from)
        return self.raw(self.reader.withheld_from if self.reader.cause else self.size - len(self.tail))
