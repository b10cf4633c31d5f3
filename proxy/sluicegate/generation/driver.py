"""Does what a `Choice` says: makes its backend requests, runs its checks, and keeps its one timer."""

import asyncio
import sys
from typing import NamedTuple, Protocol

from sluicegate.backends.base import Backend, Completion
from sluicegate.backends.stream import Flush, Stream
from sluicegate.core.errors import ApiError
from sluicegate.core.request import UNCONSTRAINED, Chat, Constraint, Ending, Json, Usage, Write
from sluicegate.core.settings import Settings
from sluicegate.core.token import Token
from sluicegate.routing.lease import Lease
from sluicegate.routing.replica import Replica
from sluicegate.telemetry.observer import Observer

from .capture.recording import RecordedChoice, Recording
from .choice import Choice
from .constraints.contract import ANY_OBJECT, Contract
from .prompts import Prompt, Prompts, model_changed
from .steps import Ask, Check, Setup, Verdict
from .validation.checker import Checker


class Client(Protocol):
    flush: Flush

    def start(self, usage: Usage) -> None:
        """The backend has sent a first token, so the request is known to be good."""


class ReplyContext(NamedTuple):
    """What the choices of one chat request share."""

    chat: Chat
    schemas: dict[str, Json]
    contract: Contract | None
    prompts: Prompts
    settings: Settings
    checker: Checker
    observer: Observer


class Driver:
    _prompt: Prompt  # the one with which the choice began

    def __init__(self, request: ReplyContext, index: int, write: Write, client: Client) -> None:
        self.choice: Choice | None = None
        self._request, self._index, self._write, self._client = request, index, write, client
        self._observer, self.flush = request.observer.choice(), client.flush
        self._sampling = sampling = request.chat.sampling
        if sampling.get("seed", -1) != -1:  # one seed would make every choice the same; -1 asks for any
            self._sampling = sampling | {"seed": sampling["seed"] + index}
        self._stream: Stream | None = None
        self._awaits_token = False  # the open request has given none yet
        self._checking: asyncio.Task[None] | None = None
        self._hold_timer: asyncio.Task[None] | None = None
        self._told = Usage()  # the prompt's size, by the first request that could tell it
        self._estimated_prompt = 0

    @property
    def usage(self) -> Usage:
        written = self.choice.usage if self.choice else Usage()
        reasoning = min(written.reasoning, written.completion)
        return Usage(self._told.prompt, self._told.cached, written.completion, reasoning, self._told.timings)

    def accepts_lateness(self, seconds: float) -> bool:
        """The client of a held reply has had no token yet."""
        if accepts := not (self.choice and self.choice.is_held):
            self._observer.lateness = seconds
        return accepts

    async def run(self, lease: Lease) -> Ending:
        self._lease = lease
        try:
            async with asyncio.TaskGroup() as self._tasks:  # checks and the timer may fail the reply too
                ending = await self._drive(lease)
                if self._hold_timer:
                    self._hold_timer.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._client.start(self.usage)
        if not self._told.prompt:
            self.flush(None)
            await self._count_prompt(lease.replica)
        return ending

    async def _drive(self, lease: Lease) -> Ending:
        try:
            return await lease.run(self._on_replica)
        except ApiError:
            if not (self.choice and self.choice.give_up()):
                raise
        return await self._on_replica(lease.replica)

    async def _on_replica(self, replica: Replica) -> Ending:
        backend, prompt = replica.backend, await self._request.prompts.on(replica)
        choice = self._choice_for(prompt, backend)
        while not isinstance(step := choice.next(), Ending):
            if isinstance(step, Check):
                self.flush(None)
                await self._check_soon(choice)
                continue
            try:
                await self._ask(step, prompt, backend, choice)
            except ApiError as error:
                if not choice.fail(error):
                    raise
        return step

    def _choice_for(self, prompt: Prompt, backend: Backend) -> Choice:
        """Until its first token, a reply can begin again with whatever the replica serves."""
        model, request = prompt.model, self._request
        if not (self.choice and self.choice.has_begun):
            format, limit = model.format_with(backend.control), request.settings.max_withheld_bytes
            setup = Setup(
                request.chat,
                format,
                backend.control,
                prompt.opening,
                prompt.held,
                model.settings,
                limit,
                request.schemas,
            )
            request.observer.serves(model.name, format.name)
            self.choice, self._prompt = self._new_choice(setup, prompt), prompt
        elif (model.format.name, prompt.opening) != (self._prompt.model.format.name, self._prompt.opening):
            raise model_changed()
        return self.choice

    def _new_choice(self, setup: Setup, prompt: Prompt) -> Choice:
        request = self._request
        if capture := request.observer.capture:
            recording = capture.choices[self._index] = Recording(setup, prompt, request.observer.arrived)
            return RecordedChoice(recording, request.contract, self._write, self._observer)
        return Choice(setup, request.contract, self._write, self._observer)

    async def _ask(self, ask: Ask, prompt: Prompt, backend: Backend, choice: Choice) -> None:
        request, constraint = self._request, ask.constraint or UNCONSTRAINED
        if choice.has_begun:
            self.flush(None)
        if constraint.schema is not None and await request.checker.schema_problem(constraint.schema):
            # A tool that is not strict may have such a schema, and still be called.
            constraint = Constraint(ANY_OBJECT)
        turn = [await backend.encode(await backend.control.segments(ask.text), False)] if ask.text else []
        if choice.verdict in (Verdict.STOP, Verdict.ASK_AGAIN):  # the timer has acted meanwhile
            return
        if isinstance(choice, RecordedChoice):
            choice.asked(backend.endpoint.name)
        completion = Completion(
            [prompt.encoded, *turn],
            prompt.model.settings.sampling | self._sampling,
            ask.max_tokens,
            request.chat.stop_token_ids,
            constraint,
            self._observer.asked(backend.endpoint.name, ask.reason),
            request.chat.top_logprobs,
            ask.generated,
        )
        self._stream = stream = backend.stream(self, request.settings)
        self._awaits_token = True
        self._lease.opened(stream)
        try:
            await backend.complete(completion, stream)
        finally:
            self._stream = None
            self._observer.request_ended(stream.cached_tokens, sys.exception())
            self._note_pace(stream)
            self._note_prompt(stream, ask)
        choice.end(stream.cut, stream.cut and stream.produced == backend.max_tokens_at_once)

    def take(self, token: Token) -> None:
        choice = self.choice
        assert choice
        if self._awaits_token:
            self._first_token(choice)
        if choice.take(token) is not Verdict.GO_ON:
            self._obey(choice)

    def _first_token(self, choice: Choice) -> None:
        self._awaits_token = False
        self._observer.answered()
        self._lease.answered()
        stream = self._stream
        assert stream
        if stream.is_loosened:
            choice.loosen()
        if not choice.has_begun:
            self._told = Usage(stream.prompt_tokens, stream.cached_tokens)
            self._client.start(self._told)
            if self._prompt.held and (seconds := self._prompt.model.settings.hold_max_seconds):
                self._hold_timer = self._tasks.create_task(self._cap_hold(choice, seconds))

    def _obey(self, choice: Choice) -> None:
        verdict = choice.verdict
        if verdict is Verdict.CHECK:
            self._check_soon(choice)
        elif verdict is not Verdict.GO_ON and self._stream and not self._stream.is_stopped:
            self._observer.stopped()
            self._stream.stop(asks_again=verdict is Verdict.ASK_AGAIN)

    async def _cap_hold(self, choice: Choice, seconds: float) -> None:
        await asyncio.sleep(seconds)
        choice.cap_hold()
        self._obey(choice)
        self.flush(None)

    def _check_soon(self, choice: Choice) -> asyncio.Task[None]:
        if not self._checking or self._checking.done():
            self._checking = self._tasks.create_task(self._check(choice))
        return self._checking

    async def _check(self, choice: Choice) -> None:
        checker = self._request.checker
        while check := choice.check:
            is_usable = not await checker.schema_problem(check.schema)
            choice.checked(await checker.text_problem(check.schema, check.text) if is_usable else None)
            self.flush(None)

    def _note_pace(self, stream: Stream) -> None:
        if stream.began_at and stream.produced > 1:
            mean_gap = (stream.alive_at - stream.began_at) / (stream.produced - 1)
            self._observer.paced(mean_gap, stream.longest_gap)

    def _note_prompt(self, stream: Stream, ask: Ask) -> None:
        self._told.timings = stream.timings or self._told.timings
        if stream.prompt_tokens and not ask.generated:
            self._told.prompt, self._told.cached = stream.prompt_tokens, stream.cached_tokens
        elif stream.prompt_tokens:
            self._estimated_prompt = max(0, stream.prompt_tokens - ask.generated)

    async def _count_prompt(self, replica: Replica) -> None:
        """Some backends tell the prompt's size only in a last frame, which a stopped request never gets."""
        try:
            self._told.prompt = await self._request.prompts.count(replica)
        except ApiError:
            self._told.prompt = self._estimated_prompt
