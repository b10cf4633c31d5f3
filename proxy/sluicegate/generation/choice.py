"""One reply's whole state, with no I/O and no clock.

A driver asks `next()` what to do. After an `Ask`, it gives each token to `take` for as long as the verdict
allows, and then the request's `end` or its failure. Events go to `write` as soon as they are known.

Asking again, with the prompt and the turn so far, is the one step behind a thinking budget, a constraint,
a backend's limit per request, the look past a held reply's limit, and resumption.
"""

from sluicegate.core.errors import CONTEXT_OVERFLOW, ApiError, BackendError
from sluicegate.core.request import Constraint, Ending, Usage, Write
from sluicegate.core.token import Token
from sluicegate.model.prompt.control_tokens import unescaped
from sluicegate.telemetry.observer import ChoiceObserver
from sluicegate_handlers.events import END, REASONING, Event, ReplyParser

from .budget import Budget, thinking_budget
from .constraints.contract import Contract, broken
from .constraints.draft import Restart
from .constraints.gate import Gate
from .constraints.steering import Finish, Move, Steering
from .hold import Lookahead, Withholding
from .output import Output
from .steps import Ask, Check, Phase, Setup, Verdict
from .trace import Trace
from .turn import Turn


class Choice:
    _ending: Ending  # set when the phase is OVER

    def __init__(
        self, setup: Setup, contract: Contract | None, write: Write, observer: ChoiceObserver
    ) -> None:
        chat, format = setup.chat, setup.format
        self.phase = Phase.FREE
        self.usage = Usage()  # the driver knows the prompt's part of it
        self.has_begun = False  # some token has come
        self._setup, self._contract, self._observer = setup, contract, observer
        self._tools = setup.schemas or chat.schemas()
        self._turn = Turn(setup.control, chat)
        hold = format.hold(self._tools, setup.opening) if setup.held else None
        self._parser: ReplyParser = hold or format.parser(self._tools, setup.opening)
        self._withholding = Withholding(setup, hold, observer)
        self._lookahead: Lookahead | None = None
        self._budget = None if (tokens := thinking_budget(setup)) is None else Budget(tokens, setup)
        self._trace = None if chat.top_logprobs is None else Trace()
        self._gate = Gate(contract, write) if contract else None
        self._output = Output(chat, self._gate.write if self._gate else write, observer)

        self._is_listening = False  # a request is open, and its tokens count
        self._is_lingering = False  # the turn has ended, and that request's last frame will tell the usage
        self._filled_context = False
        self._reason: str | None = None  # for the next request
        self._constraint: Constraint | None = None
        self._constrained_from = ("", 0)  # the turn, and the count of tokens, where that constraint began
        self._repeated = ""  # what the open request must write again before anything is new
        self._steering = contract and Steering(
            setup, contract, self._turn, self.usage, self._output, observer
        )
        self._is_plain = not (contract or self._trace or self._budget)
        if self._steering:
            self._follow(self._steering.start())

    def next(self) -> Ask | Check | Ending:
        """What to do while no request is open."""
        self._is_lingering = False
        while not self.check and self.phase is not Phase.OVER:
            if self._budget and self._budget.has_run_out(self.usage.reasoning, self._parser):
                self._close_thought()
            elif self._tokens_left == 0:
                self._end_turn(cut=True)
            else:
                return self._ask()
        return self.check or self._ending

    def take(self, token: Token) -> Verdict:
        text = token.text
        if not self._is_listening:
            self._is_lingering &= not (text or token.ids)
            self.usage.completion += token.count * self._is_lingering
            return self.verdict
        if self._repeated:
            if (new := self._past_repeated(text)) is None:
                return self.verdict
            text = new
        self.has_begun = True
        text, is_last = self._turn.take(text, token.ids)
        if self._lookahead:
            self._look_ahead(self._lookahead, text, token.count, is_last)
            return self.verdict
        self.usage.completion += token.count
        was_thinking = self._parser.thinking
        events = self._parser.feed(text) if text else []
        if len(events) == 1 and self._is_plain and not (is_last or self._withholding.is_active):
            kind, said = events[0]
            if said is text and kind in self._output.direct:  # as most tokens are: nothing to account for
                if kind == REASONING:
                    self.usage.reasoning += token.count
                self._output.write(kind, text)
                return Verdict.GO_ON
        self._take_events(events, text, token, was_thinking, is_last)
        return self.verdict

    def end(self, cut: bool = False, at_seam: bool = False) -> None:
        """The backend has ended the request. `at_seam` says that its own limit per request is the cause."""
        if not self._is_listening:
            return
        self._is_listening = False
        if self._repeated or (at_seam and self._tokens_left != 0):
            self._lose_constraint("resume" if self._repeated else "seam")
        else:
            self._filled_context = cut and self._tokens_left != 0 and not self._lookahead
            self._end_turn(cut)

    def fail(self, error: ApiError) -> bool:
        """The request has failed. True if the reply can do without the rest of it."""
        was_listening, self._is_listening = self._is_listening, False
        if isinstance(error, BackendError) and (not was_listening or self._tokens_left == 0):
            return True
        if error.code == CONTEXT_OVERFLOW and self.usage.completion:  # the reply has filled the context
            self._filled_context = not self._lookahead
            self._end_turn(cut=True)
            return True
        self._reason = "resume"
        return False

    def give_up(self) -> bool:
        """No backend can go on. True if the reply has all that its client asked for."""
        if is_whole := self._lookahead is not None:
            self._end_turn(cut=True)
        return is_whole

    def checked(self, problem: str | None) -> None:
        """The result of `check`."""
        assert self._gate and self._steering
        if self._gate.check:
            self._gate.checked(problem)
        else:
            self._follow(self._steering.reviewed(problem))

    def loosen(self) -> None:
        """The constraint does not hold in full, so what it would have ensured must be validated."""
        if self._constraint and self._gate and self._contract:
            if self.phase is Phase.ANSWER and not self._contract.can_check_answer:
                raise broken("the backend could not keep to the answer's grammar")
            self._gate.checks_every_call |= self.phase is Phase.ARGUMENTS

    def cap_hold(self) -> None:
        """The hold has lasted too long."""
        if self._withholding.hold:
            events = self._withholding.cap()
            if self._lookahead:
                self._end_turn(cut=True)
            else:
                self._report(events)

    @property
    def check(self) -> Check | None:
        """The validation that the reply is waiting for."""
        if not (self._gate and self._steering):
            return None
        return self._gate.check or (self._steering.checks[0] if self.phase is Phase.REVIEW else None)

    @property
    def verdict(self) -> Verdict:
        if self._is_listening or self._is_lingering:
            return Verdict.CHECK if self._gate and self.check else Verdict.GO_ON
        return Verdict.STOP if self.phase is Phase.OVER else Verdict.ASK_AGAIN

    @property
    def memory(self) -> int:
        """About how many bytes its text takes. What is withheld waits in many small pieces."""
        copies = 1 + bool(self._trace) + bool(self._gate)
        return 4 * copies * self._turn.size + 16 * self._withholding.meter.size

    @property
    def is_held(self) -> bool:
        return self._withholding.hold is not None

    def withheld(self) -> str:
        """What the model wrote and `write` never got."""
        parts = [self._gate.withheld(), self._steering.preamble.text] if self._gate and self._steering else []
        raw = self._lookahead.kept if self._lookahead else self._parser.withheld()
        return "".join([*parts, self._output.withheld(), raw])

    def close(self, outcome: str) -> None:
        """Whatever is withheld now is so no longer."""
        self._withholding.meter.end(outcome)
        self._output.meter.end(outcome)
        if self._steering:
            self._steering.preamble.meter.end(outcome)

    @property
    def _tokens_left(self) -> int | None:
        if self._lookahead:
            return max(0, self._lookahead.limit - self._lookahead.used)
        limit = self._setup.chat.max_tokens
        return None if limit is None else max(0, limit - self.usage.completion)

    def _ask(self) -> Ask:
        text, generated, left = self._turn.escaped(), self.usage.completion, self._tokens_left
        self._repeated = ""
        if self._constraint:  # it binds from a request's first token, so its text must be written again
            start, generated = self._constrained_from
            text, self._repeated = start, unescaped(text[len(start) :])
            left = left and left + self.usage.completion - generated
        reason, self._reason, self._is_listening = self._reason, None, True
        return Ask(text, self._constraint, left, generated, reason if self.has_begun else None)

    def _past_repeated(self, text: str) -> str | None:
        """What is new in a token's text. None if nothing is, or if it differs from the earlier text."""
        repeated = self._repeated
        if repeated.startswith(text):
            self._repeated = repeated[len(text) :]
        elif text.startswith(repeated):
            self._repeated = ""
            return text[len(repeated) :]
        else:
            self._is_listening = False
            self._lose_constraint("resume")
        return None

    def _lose_constraint(self, reason: str) -> None:
        self.loosen()
        self._constraint, self._reason = None, reason

    def _take_events(
        self, events: list[Event], text: str, token: Token, was_thinking: bool, is_last: bool
    ) -> None:
        parser, usage = self._parser, self.usage
        if thinking := was_thinking or parser.thinking:
            usage.reasoning += token.count
        if self._trace:
            self._trace.add(text, token.logprobs)
        if text and (parser.cause or self._withholding.is_active):
            events = self._account(text, events)
        if is_last or (events and events[-1][0] == END):
            self._is_lingering = True
            self._end_turn(cut=False, events=events)
            return
        if events:
            self._report(events)
        if thinking and self._budget and self._budget.has_run_out(usage.reasoning, self._parser):
            self._is_listening = False  # `next` closes the thought

    def _account(self, text: str, events: list[Event]) -> list[Event]:
        hold = self._withholding.hold
        events = self._withholding.update(self._parser.cause, text, events)
        if hold and hold.outcome == "reasoning":
            self.usage.reasoning = self.usage.completion
        return events

    def _report(self, events: list[Event]) -> None:
        if self._trace:
            events = self._trace.traced(events, len(self._parser.withheld()))
        if self._steering:
            self._follow(self._steering.read(self.phase, events))
        else:
            self._output.report(events)
            if self._output.is_stopped:
                self._follow(Finish())

    def _close_thought(self) -> None:
        format, parser = self._setup.format, self._parser
        assert self._budget and format.thought
        closer = self._budget.closer(self._turn.text(), parser)
        self._turn.add(closer)
        self._reason = self._reason or "budget"
        if self._trace:
            self._trace.add(closer)
        if parser.in_call:  # inside its strings, the closer would not count
            events = parser.finish(cut=True)
            self._parser = format.parser(self._tools, format.thought.opener + closer)
        else:
            events = parser.feed(closer)
        events, is_decided = self._account("", events), self._steering and self._steering.is_decided
        if is_decided or self._budget.is_ignored:
            self._end_turn(not is_decided, events)
        else:
            self._report(events)

    def _look_ahead(self, lookahead: Lookahead, text: str, count: int, is_last: bool) -> None:
        lookahead.used += count
        self._observer.looked_ahead(count)
        self._account(text, self._parser.feed(text))
        if is_last or lookahead.hold.outcome:
            self._end_turn(cut=not is_last)

    def _end_turn(self, cut: bool, events: list[Event] | None = None) -> None:
        """`cut` says that a token limit ended it, and not the model."""
        self._is_listening = False
        hold, setup = self._withholding.hold, self._setup
        allowed = 0 if setup.chat.sampling.get("ignore_eos") else setup.settings.hold_lookahead_tokens
        if (
            hold
            and cut
            and allowed
            and not (self._lookahead or self._filled_context)
            and hold.withheld().strip()
        ):
            self.phase, self._lookahead, self._reason = Phase.LOOKAHEAD, Lookahead(hold, allowed), "lookahead"
            return
        events = (events or []) + self._account("", self._parser.finish(cut))
        if lookahead := self._lookahead:
            self.phase, self._lookahead = Phase.FREE, None
            events, cut = lookahead.hold.cut_reply(lookahead.kept), True
        if self._trace:
            events = self._trace.traced(events, 0)
        if self._steering:
            self._follow(self._steering.turn_ended(self.phase, events, cut))
        else:
            self._output.report(events)
            self._follow(Finish(cut))

    def _follow(self, move: Move | None) -> None:
        match Finish() if self._output.is_stopped else move:
            case None:
                return
            case Finish(cut):
                self._withholding.meter.end("answer")
                self.phase, self._ending = Phase.OVER, self._output.end(cut, self._filled_context)
                if self._gate:
                    self._gate.end(self._ending)
            case Restart() as restart:
                self._withholding.meter.end("markup")
                self._turn.replace(restart.text)
                self.phase, self._parser, self._constraint = restart.phase, restart.parser, restart.constraint
                self._constrained_from = restart.text, self.usage.completion
                self._reason, self._trace = self._reason or restart.reason, self._trace and Trace()
            case Check():
                self.phase = Phase.REVIEW
        self._is_listening = False
