"""The loop that hands text and markers to whichever reader is current.

The machine alone withholds the beginning of a marker and skips padding, so readers see only whole markers.
"""

import io
from collections.abc import Container

from ..events import Cause, Event
from .scanner import TEXT, WAIT, Rule, Scanner


class Reader:
    """One state: the markers that it watches, and what it does with them and with the text between."""

    scanner: Scanner
    in_call = True
    cause: Cause | None = None  # set while the reader itself withholds text
    withheld_from = 0

    def text(self, text: str) -> None:
        raise NotImplementedError

    def marker(self, rule: Rule, text: str) -> None:
        raise NotImplementedError

    def conclude(self, cut: bool) -> None:
        """No more text will come. A reader that was waiting for some may now hand over, or go back."""

    def abandon(self) -> None:
        """Report what is withheld, since the reply has ended inside this reader."""


class Machine:
    """`names` are those that count where a rule needs a declared one."""

    # A parser has too many attributes for Python to keep inline, and every token reads these.
    __slots__ = ("__dict__", "_log", "_padding", "events", "reader", "tail", "watchful")
    reader: Reader

    def __init__(self, names: Container[str] = ()) -> None:
        self.events: list[Event] = []
        self.start = self.end = 0  # the latest marker's span in the whole reply
        self.muted = 0  # text before this offset came from the prompt
        self.tail = ""
        self.watchful = False  # makes every piece of text go through `read`
        self._names = names
        self._padding = ""
        self._log = io.StringIO()
        self._window = ("", 0)

    def feed(self, text: str) -> list[Event]:
        self._log.write(text)
        events: list[Event] = []
        self.events = events
        reader = self.reader
        if self.tail or self._padding or self.watchful or reader.scanner.trigger(text):
            self.read(self.tail + text)
        elif text:
            reader.text(text)
        return events

    def read(self, text: str) -> None:
        self.scan(text, final=False)

    def scan(self, text: str, final: bool) -> None:
        """Read `text`, which runs up to the end of what has been fed."""
        self.tail = ""
        offset = self.size - len(text)
        position = 0
        while position < len(text):
            if self._padding:
                position += text[position] == self._padding[0]
                self._padding = self._padding[1:]
                continue
            reader = self.reader
            rule, start, end = reader.scanner.find(text, position, final, self._names)
            if start > (position := position if reader.in_call else max(position, self.muted - offset)):
                reader.text(text[position:start])
            if rule is TEXT:
                return
            if rule is WAIT:
                self.tail = text[start:]
                return
            self.start, self.end = offset + start, offset + end
            self._padding, self._window = rule.padding, (text, start)
            reader.marker(rule, text[start:end])
            position = self.end - offset
            if position < 0:  # the reader went back to an earlier piece
                text, offset, position = self.span(self.end), self.end, 0

    def go_back(self, start: int) -> None:
        """From within `marker` or `conclude`: read again from an offset."""
        self.end, self._padding = start, ""

    def captures(self, rule: Rule) -> dict[str, str]:
        """What the placeholders of the latest marker stood for."""
        return rule.captures(*self._window)

    @property
    def size(self) -> int:
        return self._log.tell()

    def span(self, start: int, end: int | None = None) -> str:
        """A part of the turn as it was written, by the prompt or by the model."""
        size = self._log.tell()
        self._log.seek(start)
        text = self._log.read(max(0, (size if end is None else end) - start))
        self._log.seek(size)
        return text

    def raw(self, start: int, end: int | None = None) -> str:
        """As much of a span as the model wrote."""
        return self.span(max(start, self.muted), end)

    def discard_rest(self) -> None:
        """Forget the text after the latest marker."""
        self._log.seek(self._log.truncate(self.end))

    def forget(self) -> None:
        """Free the reply's text now. Readers keep the machine in a cycle, which is collected only late."""
        self._log, self.tail = io.StringIO(), ""
