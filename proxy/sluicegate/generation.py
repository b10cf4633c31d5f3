"""One choice of a reply, from the backend's tokens to the client's events.

A reply may take several backend requests. Each asks for the prompt plus the text so far, while the same
parser and client stream carry on. That one step gives the thinking budget, the way round a backend's
limit per request, resumption on another replica and, through `restart`, constraints after the thought.
"""

import asyncio
import contextlib
import io
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from sluicegate_handlers.events import Event, ReplyParser
from sluicegate_handlers.stops import StopTokens

from .backends.base import Completion
from .backends.http import Exchange
from .backends.replica import Replica
from .backends.stream import Stream
from .chat import Ending, Json, Usage
from .errors import CONTEXT_OVERFLOW, ApiError, BackendError
from .hold_meter import HoldMeter
from .job import Job
from .output import Output, Stopped, Write

_MAX_BUDGET_CUTS = 4  # a model that writes in channels can open its thought again


class Client(Protocol):
    def start(self, usage: Usage) -> None:
        """The backend has sent a first token, so the request is known to be good."""

    def writer(self, choice: int) -> Write: ...

    def flush(self, source: Exchange | None) -> None:
        """Send what was written. The source is paused if the client is behind."""


class _OverBudget(Exception):
    pass


class _TurnEnded(Exception):
    """The turn is over, though the backend goes on."""


class Generation:
    def __init__(self, job: Job, index: int, client: Client) -> None:
        chat, format = job.chat, job.model.format
        self.job = job
        self.usage = Usage()
        self.tools = chat.schemas()
        self.output = Output(chat, client.writer(index), job.metrics, self._on_first_output)
        self.report: Callable[[list[Event]], None] = self.output.report
        self._client = client
        self._hold = format.hold(self.tools, job.prompt.opening) if job.prompt.held else None
        self.parser: ReplyParser = self._hold or format.parser(self.tools, job.prompt.opening)
        self._text = io.StringIO(newline="")  # what follows the prompt
        self._meter = HoldMeter(job.metrics)
        self._budget = job.model.thinking_budget(chat)
        self._budget_cuts = 0
        self._sampling = chat.sampling
        if chat.sampling.get("seed") is not None:  # one seed would make every choice the same
            self._sampling = chat.sampling | {"seed": chat.sampling["seed"] + index}
        self._replica = job.replicas[0]
        self._failed: list[Replica] = []
        self._stop_tokens = StopTokens(chat.stop_token_ids, self._replica.backend.end_ids)
        self._stream: Stream | None = None
        self._continuing: tuple[str, float] | None = None  # why the next request is made, and since when
        self._awaiting_token = True
        self._first_token_at = 0.0
        self._hold_timer: asyncio.TimerHandle | None = None

    async def run(self) -> Ending:
        try:
            cut = await self.generate()
            self.report(self.finish(cut))
        except Stopped:
            cut = False
        return await self.end(cut)

    async def generate(self, schema: Json | None = None, choices: Sequence[str] = ()) -> bool:
        """Generate until the model ends its turn. True if a token limit ended it instead."""
        chat, job = self.job.chat, self.job
        while True:
            left = None if chat.max_tokens is None else chat.max_tokens - self.usage.completion
            if (left is not None and left <= 0) or self._budget_cuts > _MAX_BUDGET_CUTS:
                return True
            produced = self.usage.completion
            prompt = job.prompt.text + self._text.getvalue()
            completion = Completion(
                prompt, self._sampling, left, chat.stop_token_ids, schema, choices, job.record.headers
            )
            try:
                self._check_budget()
                stream = await self._request(completion)
            except _OverBudget:
                self._close_thought()
            except _TurnEnded:
                return False
            except BackendError as error:
                if self.output.turn_ended:
                    return False
                self._move_on(error)
            except ApiError as error:
                if error.code == CONTEXT_OVERFLOW and self.usage.completion:
                    return True  # the reply itself has filled the context
                raise
            else:
                at_seam = stream.cut and stream.produced == self._replica.backend.max_tokens_at_once != left
                if self.output.turn_ended or not at_seam:
                    return stream.cut and not self.output.turn_ended
                self._continue("seam")
            if self.usage.completion > produced:  # a constraint would start over in the middle of its text
                schema, choices = None, ()

    async def _request(self, completion: Completion) -> Stream:
        replica, usage = self._replica, self.usage
        self.job.record.backend = replica.endpoint.name
        self._stream = stream = Stream(self.on_token, self._client.flush, self.job.settings)
        self._awaiting_token = True
        is_first = not self._text.tell()
        try:
            with replica.busy():
                await replica.backend.complete(completion, stream)
        finally:
            if is_first and stream.prompt_tokens and not usage.prompt:
                usage.prompt, usage.cached = stream.prompt_tokens, stream.cached_tokens
            elif not is_first:
                self.job.record.continuations.append(stream.cached_tokens)
        return stream

    def on_token(self, text: str, ids: Sequence[int], count: int) -> None:
        if self.output.turn_ended and (text or ids):  # most backends stop here themselves, and tell the usage
            raise _TurnEnded
        self.usage.completion += count
        if self._awaiting_token:
            self._on_first_token()
        if ids and not self._stop_tokens.ids.isdisjoint(ids):
            text = self._until_stop_token(text, ids)
        if not text:
            self.usage.reasoning += count * self.parser.thinking
            return
        self._text.write(text)
        parser = self.parser
        thinking = parser.thinking
        events = parser.feed(text)
        if parser.cause or self._meter.cause or self._hold:
            events = self._measure(text, events)
        self.report(events)
        if thinking or parser.thinking:
            self.usage.reasoning += count
            if self._budget is not None:
                self._check_budget()

    def _on_first_token(self) -> None:
        self._awaiting_token, now, job = False, monotonic(), self.job
        if self._continuing:
            reason, since = self._continuing
            job.metrics.continuation_delay[reason].observe(now - since)
            self._continuing = None
        if not self._first_token_at:
            self._first_token_at = now
            job.metrics.backend_first_token.observe(now - job.record.arrived)
            assert self._stream
            self._client.start(Usage(self._stream.prompt_tokens or 0, self._stream.cached_tokens))
            if self._hold and (seconds := job.model.settings.hold_max_seconds):
                self._hold_timer = asyncio.get_running_loop().call_later(seconds, self._on_hold_timeout)

    def _on_first_output(self) -> None:
        now, metrics = monotonic(), self.job.metrics
        metrics.client_first_token.observe(now - self.job.record.arrived)
        metrics.first_token_delay.observe(now - (self._first_token_at or now))

    def _until_stop_token(self, text: str, ids: Sequence[int]) -> str:
        if not self._stop_tokens.stops(ids, self.parser.in_call):
            return text
        self.output.turn_ended = True
        return text if len(ids) > 1 else ""  # of several tokens' text, the backend has cut the last one's

    def _measure(self, text: str, events: list[Event]) -> list[Event]:
        hold, meter = self._hold, self._meter
        if hold and hold.outcome:
            self._end_hold(hold.outcome)
        meter.update(self.parser.cause, text, events)
        cap = self.job.model.settings.hold_max_bytes
        if self._hold and cap and meter.size >= cap:
            return self._cap_hold()
        if meter.size > self.job.settings.max_withheld_bytes:
            message = (
                f"more than {self.job.settings.max_withheld_bytes} bytes of the reply had to be withheld"
            )
            raise ApiError(message, status=502, code="withheld_too_large")
        return events

    def _end_hold(self, outcome: str) -> None:
        assert self._hold
        if not self._meter.cause:  # the very first token released it
            self._meter.update("closed_thought", "", [])
        self._meter.end(outcome)
        if outcome == "reasoning":
            self.usage.reasoning = self.usage.completion - self._hold.thinking
        self._hold = None

    def _cap_hold(self) -> list[Event]:
        assert self._hold
        events = self._hold.release()
        self._end_hold("capped")
        return events

    def _on_hold_timeout(self) -> None:
        if self._hold and self._stream and self._stream.connection:
            try:
                self.report(self._cap_hold())
            except Exception as reason:
                self._stream.abort(reason)
            self._client.flush(None)
        elif self._hold:  # between two backend requests
            self._hold_timer = asyncio.get_running_loop().call_later(0.01, self._on_hold_timeout)

    def _check_budget(self) -> None:
        parser = self.parser
        if (
            self._budget is None
            or self.usage.reasoning < self._budget
            or not self.job.model.format.family.thought
        ):
            return
        if parser.thinking and not parser.in_call and parser.cause in (None, "padding", "unconfirmed_call"):
            raise _OverBudget

    def _close_thought(self) -> None:
        writer = self.job.model.format.writer(self.job.prompt.opening + self._text.getvalue())
        if self._budget_cuts or (self.job.model.format.family.header and not self.tools):
            writer.answer()
        else:
            writer.next_message()
        self._budget_cuts += 1
        self._continue("budget")
        self._text.write(writer.text)
        events = self.parser.feed(writer.text)
        self._meter.update(self.parser.cause, "", events)
        self.report(events)

    def _move_on(self, error: BackendError) -> None:
        self._failed.append(self._replica)
        self._replica = self.job.pool.replace(self._replica, error, self.job.replicas, self._failed)
        if self._first_token_at:
            self._continue("resume")

    def _continue(self, reason: str) -> None:
        self.job.metrics.continuations[reason].inc()
        self._continuing = reason, monotonic()
        self._client.flush(None)

    def restart(self, text: str, parser: ReplyParser, reason: str) -> None:
        """Go on as if the model had written `text` after the prompt. The parser has read it already."""
        self._meter.end("markup" if not self._hold else "blank")
        self._text = io.StringIO(newline="")
        self._text.write(text)
        self.parser, self._hold, self.output.turn_ended = parser, None, False
        self._continue(reason)

    def finish(self, cut: bool) -> list[Event]:
        """The parser's last events."""
        events = self.parser.finish(cut)
        if self._hold:
            self._end_hold(self._hold.outcome or "answer")
        self._meter.update(None, "", events)
        return events

    async def end(self, cut: bool) -> Ending:
        self._meter.end("answer")
        self._client.start(self.usage)
        if not self.usage.prompt:  # some backends tell it only in their last frame
            with contextlib.suppress(ApiError):
                self.usage.prompt = await self._replica.backend.count(self.job.prompt.text)
        return self.output.end(cut)

    def withheld(self) -> str:
        return self.output.withheld() + self.parser.withheld()

    def close(self, outcome: str) -> None:
        """Settle the accounts, however the generation ended."""
        if self._hold_timer:
            self._hold_timer.cancel()
        self._meter.end(outcome)
        self.job.record.hold_seconds += self._meter.seconds
