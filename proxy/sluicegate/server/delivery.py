"""Runs a request's choices, and gets their events to the client, streamed or whole."""

import asyncio
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from aiohttp import web

from sluicegate.backends.stream import Flush
from sluicegate.core.errors import ApiError, forget_frames, reportable
from sluicegate.core.request import Ending, Usage, Write
from sluicegate.core.token import Logprob
from sluicegate.core.work import compute
from sluicegate.generation.choice import Choice
from sluicegate.generation.driver import Driver, ReplyContext
from sluicegate.generation.prompts import pattern_timeout
from sluicegate.protocols.base import Reply, Written
from sluicegate.routing.lease import Lease
from sluicegate_handlers.events import ARGUMENTS, CONTENT, REASONING, Kind
from sluicegate_handlers.pattern_time import PatternTimeout

from .admission import Ticket
from .client_stream import ClientStream, send_whole
from .json_responses import json_response

_EVENT_BYTES, _LOGPROB_BYTES = 130, 700
_EVENTS_TO_GATHER = 128
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def _all_or_none(tasks: list[asyncio.Task[None]]) -> None:
    """None of the tasks outlives this, since a token that came after the accounts would open them again."""
    try:
        await asyncio.gather(*tasks)
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running)
        for task in tasks:
            if not task.cancelled() and task.exception() is not sys.exception():
                forget_frames(task.exception())


def _joined(events: list[Written]) -> Iterator[Written]:
    """The same reply in fewer events, each of which takes far more memory than a token's text."""
    for kind, run in itertools.groupby(events, key=lambda event: event[0]):
        if kind in (REASONING, CONTENT, ARGUMENTS):
            _, texts, logprobs = zip(*run, strict=True)
            yield kind, "".join(texts), tuple(itertools.chain.from_iterable(logprobs))
        else:
            yield from run


class _Delivery(ABC):
    flush: Flush

    def __init__(self, request: ReplyContext, reply: Reply, lease: Lease, ticket: Ticket) -> None:
        self._request, self._reply, self._lease, self._ticket = request, reply, lease, ticket
        self._headers = {**request.observer.reply_headers, **reply.headers}
        self._usage = Usage()
        self._starting = asyncio.Lock()

    @abstractmethod
    def start(self, usage: Usage) -> None: ...

    @abstractmethod
    def _writer(self, choice: int) -> Write: ...

    @abstractmethod
    def _end_choice(self, choice: int, ending: Ending) -> None: ...

    @abstractmethod
    def _unsent(self, choice: int) -> str:
        """The text that a choice has written, and that the client will not get now that it has failed."""

    @abstractmethod
    def _compact_size(self, choices: list[Choice]) -> int:
        """Compact what the reply holds, if that is possible, and give about how many bytes it takes."""

    async def _generate(self) -> None:
        """Generate every choice. The first failure ends them all."""
        request = self._request
        drivers = [Driver(request, index, self._writer(index), self) for index in range(request.chat.n)]
        self._reply.usage_so_far = lambda choice: drivers[choice].usage
        self._ticket.reply_bytes = lambda: self._compact_size([one.choice for one in drivers if one.choice])
        outcome = "cancelled"
        try:
            with self._ticket:
                if len(drivers) == 1:
                    await self._run(0, drivers[0])
                else:
                    await _all_or_none([asyncio.create_task(self._run(*one)) for one in enumerate(drivers)])
        except Exception as cause:
            outcome, error = (
                "error",
                reportable(pattern_timeout(cause) if isinstance(cause, PatternTimeout) else cause),
            )
            withheld = (one.choice.withheld() if one.choice else "" for one in drivers)
            texts = (self._unsent(index) + text for index, text in enumerate(withheld))
            error.withheld_text = "\n\n".join(filter(None, texts))
            raise error from None
        finally:
            for driver in drivers:
                if driver.choice:
                    driver.choice.close(outcome)
            usages = [driver.usage for driver in drivers]
            # Through the drivers, the reply would hold itself and its prompt until the collector came.
            self._reply.usage_so_far = usages.__getitem__
            self._add_up(usages)
            request.schemas.clear()  # a parser is a cycle, and would keep them as long

    async def _run(self, choice: int, driver: Driver) -> None:
        with self._lease.fork() if choice else self._lease as lease:
            if choice:
                async with self._starting:  # so that the request has one place among those that wait
                    await self._ticket.admission.turns.take()
            ending = await driver.run(lease)
        self._request.observer.finish_reason = ending.reason
        self._end_choice(choice, ending)

    def _add_up(self, usages: list[Usage]) -> None:
        first, *others = usages
        self._usage = Usage(first.prompt, first.cached, first.completion, first.reasoning, first.timings)
        for usage in others:
            self._usage.completion += usage.completion
            self._usage.reasoning += usage.reasoning
        self._request.observer.used(self._usage)


class Whole(_Delivery):
    """A whole reply is a fold over the events of the streamed one, so the two cannot differ."""

    flush = staticmethod(lambda source: None)

    async def deliver(self, request: web.Request) -> web.StreamResponse:
        self._written: list[list[Written]] = [[] for _ in range(self._request.chat.n)]
        self._endings: dict[int, Ending] = {}
        self._gathered = [0] * len(self._written)  # how many of each choice's events are joined runs
        await self._generate()
        assert self._ticket.reply_bytes
        size = self._ticket.reply_bytes()
        self._ticket.reply_bytes = lambda: size
        response = await compute(size // 8, self._response)
        self._written.clear()
        return await send_whole(request, response, self._request.settings)

    def _response(self) -> web.Response:
        choices = [(events, self._endings[choice]) for choice, events in enumerate(self._written)]
        return json_response(self._reply.whole(choices, self._usage), headers=self._headers)

    def _compact_size(self, choices: list[Choice]) -> int:
        for choice, events in enumerate(self._written):
            if len(events) - (start := self._gathered[choice]) > _EVENTS_TO_GATHER:
                events[start:] = _joined(events[start:])
                self._gathered[choice] = len(events)
        top = self._request.chat.top_logprobs
        logprobs = 0 if top is None else (1 + top) * sum(choice.usage.completion for choice in choices)
        text = 2 * sum(choice.memory for choice in choices)
        return text + logprobs * _LOGPROB_BYTES + sum(map(len, self._written)) * _EVENT_BYTES

    def start(self, usage: Usage) -> None:
        """Nothing is sent before the end."""

    def _writer(self, choice: int) -> Write:
        keep = self._written[choice].append

        def write(kind: Kind, text: str, logprobs: Sequence[Logprob] = (), /) -> None:
            keep((kind, text, logprobs))

        return write

    def _end_choice(self, choice: int, ending: Ending) -> None:
        self._endings[choice] = ending

    def _unsent(self, choice: int) -> str:
        runs = itertools.groupby(self._written[choice], key=lambda event: event[0])
        return "\n\n".join(filter(None, ("".join(event[1] for event in run) for _, run in runs)))


class Streamed(_Delivery):
    async def deliver(self, request: web.Request) -> web.StreamResponse:
        reply = self._reply
        self._stream = stream = ClientStream(request, self._request.settings, reply.keep_alive)
        self.flush = stream.flush
        try:
            with stream:
                await self._generate()
            stream.add(reply.end(self._usage))
        except ApiError as error:
            if not stream.response:
                raise
            self._request.observer.error = error
            stream.add(reply.fail(error))
        return await stream.close()

    def start(self, usage: Usage) -> None:
        if not self._stream.response:
            self._stream.open(web.StreamResponse(headers=_STREAM_HEADERS | self._headers))
            self._stream.add(self._reply.begin(usage))

    def _writer(self, choice: int) -> Write:
        return self._reply.writer(choice, self._stream.add)

    def _end_choice(self, choice: int, ending: Ending) -> None:
        self._stream.add(self._reply.end_choice(choice, ending))
        if self._request.chat.n > 1:
            self._stream.flush(None)

    def _unsent(self, choice: int) -> str:
        return ""

    def _compact_size(self, choices: list[Choice]) -> int:
        return sum(choice.memory for choice in choices) + self._stream.unsent_bytes()
