"""Holds a model to a request's contract, while leaving its thought free.

The model writes freely until it begins something that the contract governs. That beginning is not sent.
The turn is written again up to there, with the right opening, and goes on under the backend's constraint.
"""

import contextlib
import json
import os

from sluicegate_handlers import Family, Format
from sluicegate_handlers.events import CALL, CALL_END, CONTENT, RECOVERY, Event, Kind, fold
from sluicegate_handlers.writer import TurnWriter

from .chat import Ending
from .contract import Contract, broken
from .generation import Generation
from .model import compute
from .output import Stopped
from .prompt.shield import SEAM

_PLAIN = Format(Family("plain"))
_MAX_STEERED_CALLS = 128


class _Begun(Exception):
    """The model has begun an answer or a call that must be steered."""

    def __init__(self, kind: Kind, text: str = "") -> None:
        self.kind, self.text = kind, text


class Steering:
    def __init__(self, generation: Generation, contract: Contract) -> None:
        self._generation, self._contract = generation, contract
        self._job = job = generation.job
        self._format = job.model.format
        calls = self._format.family.calls
        self._constrains_calls = (
            bool(calls) and calls[0].arguments in ("object", "json") and not calls[0].quote
        )
        self._sent: list[Event] = []
        self._calls = 0
        self._call_is_open = False  # a call that was forced has not ended yet

    async def run(self) -> Ending:
        generation = self._generation
        try:
            cut = await self._steer()
        except Stopped:
            cut = False
        ending = await generation.end(cut)
        if ending.reason != "length":
            message = fold(self._sent)
            if ending.stop_string:
                message.content = message.content.partition(ending.stop_string)[0]
            if how := await compute(len(self._sent) * 100, self._contract.breach, message):
                raise broken(how)
        return ending

    async def _steer(self) -> bool:
        """Returns whether the token limit cut the reply."""
        contract = self._contract
        begun = None if self._may_write_freely() else _Begun(CONTENT)
        for _ in range(_MAX_STEERED_CALLS):
            if begun is None:
                try:
                    return await self._write_freely()
                except _Begun as stopped_at:
                    begun = stopped_at
            if begun.kind == CONTENT and self._calls:  # it would not fit the answer's schema
                return False
            if begun.kind == CONTENT and not contract.must_call:
                return await self._answer()
            name = (
                begun.text
                if begun.kind == CALL and begun.text in contract.allowed
                else await self._choose_tool()
            )
            if name is None or await self._call(name):
                return True
            if self._constrains_calls and not (self._job.chat.parallel_calls and not self._call_is_open):
                return False
            begun = None
        return True

    def _may_write_freely(self) -> bool:
        contract, prompt = self._contract, self._job.prompt
        is_decided = contract.must_call or (contract.answer_schema is not None and not contract.schemas)
        return not is_decided or prompt.held or self._format.writer(prompt.opening).may_think

    async def _write_freely(self) -> bool:
        generation = self._generation
        generation.report = self._watch
        cut = await generation.generate()
        events = generation.finish(cut)
        if cut or not self._contract.breach(fold(self._sent + events)):
            self._pass(events)
            return cut
        self._watch(events)
        if self._calls or self._call_is_open:
            return False
        raise _Begun(CONTENT)

    def _pass(self, events: list[Event]) -> None:
        self._sent += events
        self._generation.output.report(events)

    def _watch(self, events: list[Event]) -> None:
        for kind, text in events:
            if self._must_steer(kind, text):
                raise _Begun(kind, text)
            self._calls += kind == CALL
            if kind == CALL_END:
                self._call_is_open = False
            self._pass([(kind, text)])

    def _must_steer(self, kind: Kind, text: str) -> bool:
        contract = self._contract
        if self._call_is_open:
            if kind == CONTENT:
                raise broken("the model did not go on with the call that was forced")
            return False
        if kind == CONTENT:
            return contract.answer_schema is not None or (contract.must_call and not self._calls)
        if kind != CALL or self._job.chat.prefill or (self._calls and not self._job.chat.parallel_calls):
            return False
        if contract.limits_names and text not in contract.allowed:
            return bool(self._format.family.calls)
        return (
            self._constrains_calls
            and text in contract.schemas
            and (contract.must_call or text in contract.strict)
        )

    def _rewritten(self) -> TurnWriter:
        """The turn as the client has it so far, in the model's own syntax."""
        message = fold(self._sent)
        writer = self._format.writer(self._job.prompt.opening)
        if message.reasoning and self._format.family.thought:
            writer.think(message.reasoning)
        if message.content:
            writer.answer(message.content)
        with contextlib.suppress(ValueError):  # a call that was not valid JSON is left out
            writer.calls([(call.name, json.loads(call.arguments)) for call in message.calls], last=False)
        return writer

    def _restart(self, text: str, with_tools: bool, reason: str) -> None:
        generation = self._generation
        parser = self._format.parser(generation.tools if with_tools else {}, self._job.prompt.opening + text)
        generation.restart(text, parser, reason)

    async def _answer(self) -> bool:
        generation = self._generation
        writer = self._rewritten()
        writer.answer()
        self._restart(writer.text, with_tools=False, reason="schema")
        generation.report = self._pass
        cut = await generation.generate(schema=self._contract.answer_schema)
        self._pass(generation.finish(cut))
        return cut

    async def _choose_tool(self) -> str | None:
        """Let the model pick among the allowed names. None if the token limit came first."""
        allowed, generation = self._contract.allowed, self._generation
        if len(allowed) == 1:
            return allowed[0]
        writer = self._rewritten()
        writer.open_call(SEAM)
        before, _, after = writer.text.partition(SEAM)
        # Where one name begins another, only the character after it tells them apart.
        choices = {
            name + (after[:1] or " ") * (sum(one.startswith(name) for one in allowed) > 1): name
            for name in allowed
        }
        written: list[str] = []

        def watch(events: list[Event]) -> None:
            written.extend(text for kind, text in events if kind == CONTENT)
            text = "".join(written)
            if text in choices or not any(choice.startswith(text) for choice in choices):
                raise _Begun(CALL)

        generation.restart(before, _PLAIN.parser(), "tool_call")
        generation.report = watch
        with contextlib.suppress(_Begun):
            if await generation.generate(choices=list(choices)):
                return None
        text = "".join(written)
        fitting = [choice for choice in choices if text.startswith(choice) or text == choices[choice]]
        if not fitting:
            raise broken("the model did not name one of the allowed tools")
        return choices[max(fitting, key=lambda choice: len(os.path.commonprefix([choice, text])))]  # noqa: RUF071

    async def _call(self, name: str) -> bool:
        """Force a call's opening and, where they are JSON, constrain its arguments. True if it was cut."""
        generation = self._generation
        writer = self._rewritten()
        writer.open_call(name)
        self._restart(writer.text, with_tools=True, reason="tool_call")
        self._call_is_open = True
        if not self._constrains_calls:
            return False

        def watch(events: list[Event]) -> None:
            for event in events:
                if not self._call_is_open and event[0] != RECOVERY:
                    raise _Begun(CALL)
                if self._call_is_open:
                    self._watch([event])

        generation.report = watch
        with contextlib.suppress(_Begun):
            cut = await generation.generate(schema={"type": "object"} | self._contract.schemas[name])
            if self._call_is_open:
                self._pass(generation.finish(cut))
                return cut
        if self._job.chat.parallel_calls:  # the model closes the call, and may make another
            self._restart(
                writer.text + fold(self._sent).calls[-1].arguments, with_tools=True, reason="tool_call"
            )
        return False
