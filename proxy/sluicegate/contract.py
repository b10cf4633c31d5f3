"""What a request demands of its reply: a schema for the answer, a call, or strict arguments."""

import asyncio
import json
from typing import TYPE_CHECKING

from sluicegate_handlers.events import Message

from .chat import Chat, Json
from .errors import ApiError, invalid

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


class Contract:
    def __init__(self, chat: Chat) -> None:
        self.must_call = chat.must_call
        self.schemas = chat.schemas()
        self.allowed = list(self.schemas) if chat.callable_tools is None else chat.callable_tools
        self.limits_names = chat.must_call or bool(chat.callable_tools)
        self.answer_schema = chat.answer_schema
        self._answer = (
            None if chat.answer_schema is None else _validator(chat.answer_schema, "response_format")
        )
        strict = [
            tool["function"]["name"] for tool in chat.tools if tool["function"].get("strict") and self.schemas
        ]
        self.strict = {name: _validator(self.schemas[name], f"tools.{name}.parameters") for name in strict}

    @classmethod
    async def of(cls, chat: Chat) -> "Contract | None":
        is_strict = any(tool["function"].get("strict") for tool in chat.tools)
        if is_strict or chat.must_call or chat.callable_tools or chat.answer_schema is not None:
            return await asyncio.to_thread(cls, chat)  # checking a schema takes milliseconds
        return None

    def breach(self, message: Message) -> str | None:
        """How a finished reply breaks the contract, if it does."""
        for call in message.calls:
            if self.limits_names and call.name not in self.allowed:
                return "the model called a tool that tool_choice does not allow"
            if not call.complete and (self.must_call or call.name in self.strict):
                return "the model's call is not valid JSON"
            if call.name in self.strict and (problem := _problem(self.strict[call.name], call.arguments)):
                return f"the call to the strict tool {call.name} {problem}"
        if self.must_call and not message.calls:
            return "the model made no call, though tool_choice requires one"
        if self._answer and not message.calls and (problem := _problem(self._answer, message.content)):
            return f"the answer {problem}"
        return None


def broken(how: str) -> ApiError:
    return ApiError(how, status=502, code="contract_broken")


def _validator(schema: Json, param: str) -> "Validator":
    # These are slow to import, and most requests never need them.
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    kind = (
        validators.validator_for(schema, Draft202012Validator)
        if isinstance(schema.get("$schema", ""), str)
        else None
    )
    try:
        (kind or Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise invalid(param, f"not a valid JSON schema at {error.json_path}: {error.message[:200]}") from None
    if outside := next((one for one in _references(schema) if not one.startswith("#")), None):
        raise invalid(param, f"the $ref {outside[:200]!r} points outside the schema, and nothing is fetched")
    return (kind or Draft202012Validator)(schema, registry=Registry())


def _references(node: object) -> list[str]:
    if isinstance(node, dict):
        own = [node["$ref"]] if isinstance(node.get("$ref"), str) else []
        return own + _references(list(node.values()))
    return [found for item in node for found in _references(item)] if isinstance(node, list) else []


def _problem(validator: "Validator", text: str) -> str | None:
    from referencing.exceptions import Unresolvable

    try:
        error = next(validator.iter_errors(json.loads(text, parse_constant=int)), None)
    except ValueError:
        return "is not valid JSON"
    except (Unresolvable, RecursionError):
        return "cannot be checked, as a $ref of its schema leads nowhere or to itself"
    return f"does not fit its schema at {error.json_path}: {error.message[:200]}" if error else None
