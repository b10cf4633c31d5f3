"""The last step before a client protocol: applies the request's limits to a parser's events."""

import functools
from collections import deque

from sluicegate.core.request import Chat, Ending, Write
from sluicegate.core.token import Logprob
from sluicegate.telemetry.observer import ChoiceObserver
from sluicegate_handlers.events import (
    ARGUMENTS,
    CALL,
    CALL_END,
    CONTENT,
    REASONING,
    RECOVERY,
    Cause,
    Event,
    Kind,
    finish_reason,
)
from sluicegate_handlers.stops import StopStrings

from .hold import HoldMeter
from .trace import TracedText


@functools.cache
def _direct_kinds(reasoning: bool, content: bool) -> frozenset[Kind]:
    wanted: dict[Kind, bool] = {REASONING: reasoning, CONTENT: content, ARGUMENTS: True}
    return frozenset(kind for kind in wanted if wanted[kind])


class Output:
    def __init__(self, chat: Chat, write: Write, observer: ChoiceObserver) -> None:
        self.is_stopped = False  # by a stop string, or by a call too many
        self.meter = HoldMeter(observer)  # for the text that may begin a stop string
        self._chat, self.write, self._observer = chat, write, observer
        self._stops = StopStrings(chat.stop) if chat.stop else None
        self._calls = self._complete_calls = 0
        self.direct: frozenset[Kind] = frozenset()  # kinds that go straight to `write`; none before the first
        self._answer_sent = 0  # in characters
        self._logprobs: deque[tuple[int, Logprob]] = deque()  # with their offsets in the answer

    def report(self, events: list[Event]) -> None:
        for kind, text in events:
            if self.is_stopped:
                return
            if kind in self.direct:
                self.write(kind, text)
            else:
                self._handle(kind, text)

    def _handle(self, kind: Kind, text: str) -> None:
        if kind == RECOVERY:
            self._observer.recovered(text)
        elif kind == CONTENT:
            self._send_answer(text)
        elif kind == CALL:
            self._send_answer("", final=True)
            self.is_stopped |= self._calls > 0 and not self._chat.parallel_calls
            if not self.is_stopped:
                self._calls += 1
                self._send(kind, text)
        elif kind == CALL_END:
            self._complete_calls += 1
            self.write(kind, text)
        elif kind == ARGUMENTS or (kind == REASONING and self._chat.include_reasoning):
            self._send(kind, text)

    def _send_answer(self, text: str, final: bool = False) -> None:
        if isinstance(text, TracedText):
            base = self._answer_sent + len(self.withheld())
            self._logprobs += ((base + offset, token) for offset, token in text.tokens)
        released = text
        if stops := self._stops:
            released = stops.feed(text, final)
            self.is_stopped = stops.matched is not None
            if stops.tail or self.meter.cause:
                cause: Cause | None = "stop_string" if stops.tail else None
                self.meter.update(cause, text, [(CONTENT, released)] * bool(released))
        self._answer_sent += len(released)
        logprobs = []
        while self._logprobs and self._logprobs[0][0] < self._answer_sent:
            logprobs.append(self._logprobs.popleft()[1])
        self._send(CONTENT, released, *logprobs)

    def _send(self, kind: Kind, text: str, *logprobs: Logprob) -> None:
        if not text:
            return
        if not self.direct:
            self._observer.first_output()
            is_plain = not self._stops and self._chat.top_logprobs is None
            self.direct = _direct_kinds(self._chat.include_reasoning, is_plain)
        self.write(kind, text, logprobs)

    def withheld(self) -> str:
        return self._stops.tail if self._stops else ""

    def end(self, cut: bool, filled_context: bool) -> Ending:
        if not self.is_stopped:
            self._send_answer("", final=True)
        reason = finish_reason(cut and not self.is_stopped, self._calls, self._complete_calls)
        return Ending(
            reason, self._stops.matched if self._stops else None, filled_context and reason == "length"
        )
