"""OpenTelemetry spans for each request, its backend requests and its holds. None has a prompt or a reply.

This module is imported only if tracing is on.
"""

# mypy: disable-error-code="import-not-found, no-any-return"

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from yarl import URL

from sluicegate.core.errors import ApiError
from sluicegate_handlers.events import Cause

from .metrics import Metrics
from .observer import ChoiceObserver, Observer

# Text waits a moment at almost every space and bracket.
_MIN_HOLD_SECONDS = 0.25
_MAX_HOLDS = 64
_OPERATIONS = {"chat": "chat", "messages": "chat", "responses": "chat"}


class Tracing:
    """The SDK reads the standard variables: the endpoint, headers, sampler, resource and limits."""

    def __init__(self) -> None:
        own = Resource.create({"service.name": "sluicegate", "service.version": version("sluicegate")})
        self._provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("sluicegate")

    def observer(
        self, api: str, headers: Mapping[str, str], metrics: Metrics, also_forwarded: Sequence[str]
    ) -> Observer:
        return _TracedRequest(self._tracer, api, headers, metrics, also_forwarded)

    def close(self) -> None:
        """Sends the last spans, and so may take as long as the exporter's timeout."""
        self._provider.shutdown()


class _TracedRequest(Observer):
    def __init__(
        self,
        tracer: trace.Tracer,
        api: str,
        headers: Mapping[str, str],
        metrics: Metrics,
        also_forwarded: Sequence[str],
    ) -> None:
        super().__init__(api, headers, metrics, also_forwarded)
        self._tracer, self._operation = tracer, _OPERATIONS.get(api, api)
        # From all the headers, a client's baggage would be taken, and passed on to the backend.
        parent = propagate.extract(self.forwarded_headers, Context())
        self._span = tracer.start_span(self._operation, parent, SpanKind.SERVER)

    def choice(self) -> ChoiceObserver:
        return _TracedChoice(self)

    def child(self, name: str, kind: SpanKind = SpanKind.INTERNAL, began: int | None = None) -> Span:
        return self._tracer.start_span(name, trace.set_span_in_context(self._span), kind, start_time=began)

    def backend_span(self, backend: str) -> tuple[Span, Mapping[str, str]]:
        """With the headers that make it the parent of the backend's own."""
        span, url = self.child(f"text_completion {self.model}", SpanKind.CLIENT), URL(backend)
        span.set_attributes(self._gen_ai("text_completion"))
        span.set_attributes({"server.address": url.host or "", "server.port": url.port or 0})
        headers = dict(self.forwarded_headers)
        propagate.inject(headers, trace.set_span_in_context(span))
        return span, headers

    @contextlib.contextmanager
    def relaying(self, model: str, backend: str) -> Iterator[Mapping[str, str]]:
        self.model, self.backend = model, backend
        span, headers = self.backend_span(backend)
        span.update_name(f"{self._operation} {model}")
        span.set_attribute("gen_ai.operation.name", self._operation)
        try:
            yield headers
        except ApiError as error:
            _mark(span, error)
            raise
        finally:
            span.end()

    def close(self, status: int | None) -> None:
        span, usage = self._span, self._usage
        span.update_name(f"{self._operation} {self.model}".strip())
        attributes: dict[str, str | int | list[str] | None] = {
            **self._gen_ai(self._operation),
            "gen_ai.response.model": self.model,
            "gen_ai.response.finish_reasons": [self.finish_reason] * (self.finish_reason != "relayed"),
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.output_tokens": usage.completion,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
            "http.response.status_code": status,
            "sluicegate.request.id": self.id,
            "sluicegate.api": self._api,
            "sluicegate.outcome": self._outcome(status),
            "sluicegate.key": self.key_name,
            "sluicegate.recoveries": list(self.recoveries or ()),
        }
        span.set_attributes({name: value for name, value in attributes.items() if value})
        if self.error:
            _mark(span, self.error, is_failure=self.error.status >= 500)
        span.end()
        super().close(status)

    def _trace_id(self) -> str | None:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    def _gen_ai(self, operation: str) -> dict[str, str]:
        named = {"gen_ai.request.model": self.model} if self.model else {}
        return {"gen_ai.operation.name": operation, "gen_ai.provider.name": "sluicegate", **named}


class _TracedChoice(ChoiceObserver):
    _request: _TracedRequest
    _span: Span = trace.INVALID_SPAN  # of the open backend request
    _holds_traced = 0

    def asked(self, backend: str, reason: str | None) -> Mapping[str, str]:
        super().asked(backend, reason)
        self._span, headers = self._request.backend_span(backend)
        if reason:
            self._span.set_attribute("sluicegate.continuation", reason)
        return headers

    def answered(self) -> None:
        super().answered()
        self._span.set_attribute(
            "gen_ai.response.time_to_first_chunk", time.monotonic() - self._waiting_since
        )

    def request_ended(self, cached_tokens: int, failure: BaseException | None) -> None:
        super().request_ended(cached_tokens, failure)
        if cached_tokens:
            self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", cached_tokens)
        if isinstance(failure, ApiError):
            _mark(self._span, failure)
        self._span.end()

    def hold_ended(self, place: object, cause: Cause, outcome: str, size: int) -> None:
        seconds = self._seconds_held(place)
        super().hold_ended(place, cause, outcome, size)
        if cause == "closed_thought" or (seconds >= _MIN_HOLD_SECONDS and self._holds_traced < _MAX_HOLDS):
            self._holds_traced += 1
            span = self._request.child(f"hold {cause}", began=time.time_ns() - int(seconds * 1e9))
            facts: dict[str, str | int] = {"cause": cause, "outcome": outcome, "bytes": size}
            span.set_attributes({f"sluicegate.hold.{name}": value for name, value in facts.items()})
            span.end()


def _mark(span: Span, error: ApiError, is_failure: bool = True) -> None:
    """The error's message may quote the request."""
    span.set_attribute("error.type", error.code or "invalid_request")
    if is_failure:
        span.set_status(StatusCode.ERROR)
