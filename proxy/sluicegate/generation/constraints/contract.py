"""What a request demands of its reply: a constraint on the answer, a call, or strict arguments."""

from sluicegate.core.errors import ApiError
from sluicegate.core.request import Chat, Constraint, Json
from sluicegate.generation.steps import Check
from sluicegate_handlers import Call, Message

ANY_OBJECT: Json = {"type": "object"}


class Contract:
    def __init__(self, chat: Chat) -> None:
        self.must_call = chat.must_call
        self.answer = chat.answer_constraint if chat.answer_schema is None else Constraint(chat.answer_schema)
        self.schemas = chat.schemas()
        self.allowed = dict.fromkeys(chat.callable_tools or self.schemas).keys()
        self._limits_names = chat.must_call or bool(chat.callable_tools)
        strict = (tool["function"]["name"] for tool in chat.tools if tool["function"].get("strict"))
        self.strict = self.allowed & strict

    @classmethod
    def of(cls, chat: Chat) -> Contract | None:
        """None if the request demands nothing."""
        limits_names = chat.must_call or chat.callable_tools
        if limits_names or chat.answer_schema is not None or chat.answer_constraint:
            return cls(chat)
        has_strict = [True for tool in chat.tools if tool["function"].get("strict")]
        return cls(chat) if has_strict and chat.callable_tools != [] else None

    def allows(self, name: str) -> bool:
        return not self._limits_names or name in self.allowed

    def call_problem(self, call: Call) -> str | None:
        """What is wrong with a call that the model has left, as far as can be told without its schema."""
        if not self.allows(call.name):
            return "the model called a tool that tool_choice does not allow"
        is_binding = self.must_call or self.answer or call.name in self.strict
        return "the model's call is not valid JSON" if is_binding and not call.complete else None

    def problem(self, message: Message) -> str | None:
        """The same for a whole reply."""
        if message.calls:
            return next(filter(None, map(self.call_problem, message.calls)), None)
        if self.must_call:
            return "the model made no call, though tool_choice requires one"
        if self.answer and self.answer.choices and message.content not in self.answer.choices:
            return "the answer is none of the choices"
        return None

    def call_check(self, call: Call) -> Check:
        kind = "strict tool" if call.name in self.strict else "tool"
        return Check(f"the call to the {kind} {call.name}", self.schemas.get(call.name, {}), call.arguments)

    def answer_checks(self, message: Message) -> list[Check]:
        schema = self.answer.schema if self.answer and not message.calls else None
        return [] if schema is None else [Check("the answer", schema, message.content)]

    @property
    def can_check_answer(self) -> bool:
        """A grammar or a regex is in the backend's dialect, so only the backend can keep to it."""
        return not (self.answer and (self.answer.grammar or self.answer.regex))


def broken(how: str) -> ApiError:
    return ApiError(how, status=502, code="contract_broken")
