"""The one place where what happened to a request becomes metrics, a log line, a trace or a capture.

Only the capture holds a prompt or a reply, and nothing holds a key.
"""

import contextlib
import logging
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

from sluicegate.core.errors import ApiError
from sluicegate.core.request import Json, Usage
from sluicegate_handlers.events import Cause

from .captures import Capture
from .metrics import TOKEN_KINDS, Metrics, ModelMetrics

log = logging.getLogger(__name__)

_FORWARDED = ("X-Request-Id", "traceparent", "tracestate")
_PRINTABLE = re.compile(r"[\x20-\x7e]{1,512}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")
_FIELD = re.compile(r"[A-Za-z_][A-Za-z0-9_.]{0,79}")  # a client can put any text in a field's name
_UNUSED = Usage()


class Observer:
    series: ModelMetrics  # set by `serves`

    def __init__(
        self, api: str, headers: Mapping[str, str], metrics: Metrics, also_forwarded: Sequence[str] = ()
    ) -> None:
        self.arrived = monotonic()
        self.forwarded_headers = forwarded = {  # the only ones that reach a backend
            name: value
            for name in (*_FORWARDED, *also_forwarded)
            if (value := headers.get(name)) and _PRINTABLE.fullmatch(value)
        }
        self.id = forwarded["X-Request-Id"] = forwarded.get("X-Request-Id") or random.randbytes(12).hex()
        self.reply_headers = {"X-Request-Id": self.id, "Request-Id": self.id}  # OpenAI's name, Anthropic's
        self.model = self.backend = self.key_name = ""
        self.finish_reason = "relayed"
        self.error: ApiError | None = None
        self.capture: Capture | None = None
        self.recoveries: Counter[str] | None = None
        self.has_caught_thought = False
        self.hold_seconds = 0.0
        self.continuations_cached: list[int] = []  # the cached tokens of each
        self._api, self._metrics, self._usage = api, metrics, _UNUSED

    def keep_request(self, body: bytes) -> None:
        if self.capture:
            self.capture.body = body

    def serves(self, model: str, family: str) -> None:
        self.model, self.series = model, self._metrics.of_model(model, family)

    def choice(self) -> ChoiceObserver:
        return ChoiceObserver(self)

    @contextlib.contextmanager
    def relaying(self, model: str, backend: str) -> Iterator[Mapping[str, str]]:
        """Round one backend request of a passthrough. Gives the headers to send."""
        self.model, self.backend = model, backend
        yield self.forwarded_headers

    def used(self, usage: Usage) -> None:
        self._usage, metrics = usage, self._metrics
        counts = usage.prompt, usage.cached, usage.reasoning, usage.completion - usage.reasoning
        for kind, count in zip(TOKEN_KINDS, counts, strict=True):
            if count > 0:
                metrics.tokens.labels(self.model, kind).inc(count)
                if self.key_name:
                    metrics.key_tokens.labels(self.key_name, self.model, kind).inc(count)

    def close(self, status: int | None) -> None:
        """There is no status if the client left."""
        seconds, outcome = monotonic() - self.arrived, self._outcome(status)
        self._metrics.requests.labels(self.model, self._api, outcome).inc()
        self._metrics.request_duration.labels(self.model, self._api).observe(seconds)
        is_logged = log.isEnabledFor(logging.INFO)
        if is_logged or self.capture:
            fields = self._fields(status, outcome, seconds)
            if self.capture and (name := self.capture.end(fields)):
                fields = fields | {"capture": name}
            self.capture = None  # its choices lead back here
            if is_logged:  # `log.info` would also search the stack for its caller
                record = logging.LogRecord(log.name, logging.INFO, "", 0, "request", None, None)
                record.fields = fields
                log.handle(record)

    def _outcome(self, status: int | None) -> str:
        if self.error and self.error.status == 429:
            return "overloaded"
        if self.error:
            return "rejected" if self.error.status < 500 else "error"
        return self.finish_reason if status else "cancelled"

    def _trace_id(self) -> str | None:
        parent = self.forwarded_headers.get("traceparent")
        return found[1] if parent and (found := _TRACEPARENT.match(parent)) else None

    def _fields(self, status: int | None, outcome: str, seconds: float) -> Json:
        fields: Json = {
            "id": self.id,
            "api": self._api,
            "model": self.model,
            "backend": self.backend,
            "status": status,
            "outcome": outcome,
            "seconds": int(seconds * 1e4) / 1e4,  # several times cheaper than `round`
            "hold_seconds": int(self.hold_seconds * 1e4) / 1e4,
            "prompt_tokens": self._usage.prompt,
            "cached_tokens": self._usage.cached,
            "completion_tokens": self._usage.completion,
        }
        if self.key_name:
            fields["key"] = self.key_name
        if trace_id := self._trace_id():
            fields["trace_id"] = trace_id
        if error := self.error:  # its message may quote the request
            fields["error"] = error.code or "invalid_request"
            if error.param and _FIELD.fullmatch(error.param):
                fields["field"] = error.param
        if self.recoveries:
            fields["recoveries"] = dict(self.recoveries)
        if self.has_caught_thought:
            fields["caught_thought"] = True
        if self.continuations_cached:
            fields["continuations_cached_tokens"] = self.continuations_cached
        return fields


class ChoiceObserver:
    """Has the clock that a `Choice` lacks."""

    def __init__(self, request: Observer) -> None:
        self.lateness = 0.0  # the most that tokens now wait to be read, which is no part of a hold
        self._request = request
        self._holds: dict[int, float] = {}  # when each began
        self._reason: str | None = None  # of the open backend request, if it is a continuation
        self._first_token_at = self._stopped_at = self._waiting_since = 0.0

    def asked(self, backend: str, reason: str | None) -> Mapping[str, str]:
        """Gives the headers for this backend request."""
        self._request.backend, self._reason, self.lateness = backend, reason, 0.0
        self._waiting_since, self._stopped_at = self._stopped_at or monotonic(), 0.0
        if reason:
            self._request.series.continuations[reason].inc()
        return self._request.forwarded_headers

    def answered(self) -> None:
        """A backend request has given its first token."""
        now, series = monotonic(), self._request.series
        if self._reason:
            series.continuation_delay[self._reason].observe(now - self._waiting_since)
        if not self._first_token_at:
            self._first_token_at = now
            series.backend_first_token.observe(now - self._request.arrived)

    def stopped(self) -> None:
        self._stopped_at = monotonic()

    def request_ended(self, cached_tokens: int, failure: BaseException | None) -> None:
        if self._reason:
            self._request.continuations_cached.append(cached_tokens)

    def paced(self, mean_gap: float, longest_gap: float) -> None:
        """A backend request has ended that gave several tokens."""
        series = self._request.series
        series.token_gap.observe(mean_gap)
        series.longest_token_gap.observe(longest_gap)

    def first_output(self) -> None:
        now, series = monotonic(), self._request.series
        series.client_first_token.observe(now - self._request.arrived)
        series.first_token_delay.observe(now - (self._first_token_at or now))

    def hold_began(self, place: object, cause: Cause) -> None:
        """Text can wait in several places at once."""
        self._holds[id(place)] = monotonic()
        self._request.series.holds_in_progress[cause].inc()

    def hold_ended(self, place: object, cause: Cause, outcome: str, size: int) -> None:
        seconds, series = self._seconds_held(place), self._request.series
        del self._holds[id(place)]
        series.hold_duration[cause, outcome].observe(seconds)
        series.held_bytes[cause].inc(size)
        series.holds_in_progress[cause].dec()
        self._request.hold_seconds += seconds
        if cause == "closed_thought" and outcome == "reasoning":
            self._request.has_caught_thought = True

    def _seconds_held(self, place: object) -> float:
        return max(0.0, monotonic() - self.lateness - self._holds[id(place)])

    def looked_ahead(self, tokens: int) -> None:
        self._request.series.lookahead_tokens.inc(tokens)

    def recovered(self, reason: str) -> None:
        request = self._request
        request.series.recoveries[reason].inc()
        request.recoveries = request.recoveries or Counter()
        request.recoveries[reason] += 1
