"""Reads JSON into a request's models, and names the field that is wrong."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from sluicegate.core.errors import ApiError, invalid, refusal
from sluicegate.core.settings import ThinkingEffort
from sluicegate.core.work import after_checkpoint, checkpoint

MAX_TOP_LOGPROBS = 100


def _not_zero(limit: int) -> int:
    if not limit:
        raise ValueError("should be greater than 0, or -1 for no limit")
    return limit


# A count in the pattern would compile to 12 MB.
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=128)]
Limit = Annotated[int, Field(ge=-1, lt=1 << 31)]  # -1 for none
TokenLimit = Annotated[Limit, AfterValidator(_not_zero)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", ThinkingEffort]
# Only the first mistake is told, and a long list may be all mistakes.
# Without a call for each item, pydantic would keep every other thread waiting for a whole list.
type Listed[Item] = Annotated[list[Annotated[Item, AfterValidator(after_checkpoint)]], Field(fail_fast=True)]


class Fields(BaseModel):
    """A request's own fields. Those that are not declared are kept, for `ignored_fields` to judge."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)


class Echo(BaseModel):
    """A part of the history. Clients send back whatever some server once gave them, so extras are let by."""

    model_config = ConfigDict(extra="ignore", defer_build=True)


# JavaScript sends half of a surrogate pair when it has cut a text inside an emoji.
_ESCAPES = re.compile(rb"(?i)\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))")
_TYPE_NAME = re.compile(r"_?[A-Z]|.*\[|(str|bool)$")


def _whole_character(escape: re.Match[bytes]) -> bytes:
    checkpoint()
    return rb"\ufffd" if escape[1] else escape[0]


def read_request[Shape: BaseModel](kind: type[Shape], body: bytes) -> Shape:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        mistakes = error.errors(include_input=False)
        if mistakes[0]["type"] == "json_invalid" and (mended := _ESCAPES.sub(_whole_character, body)) != body:
            return read_request(kind, mended)
        # Of a union's branches, the one that got furthest says what is wrong.
        mistake = max(
            (one for one in mistakes if one["loc"][:1] == mistakes[0]["loc"][:1]),
            key=lambda one: len(one["loc"]),
        )
        steps = _path(mistake["loc"])
        if not steps:
            raise ApiError(f"the body is not a JSON object: {mistake['msg']}", code="invalid_json") from None
        raise invalid(".".join(steps), mistake["msg"].removeprefix("Value error, ")) from None


def _path(location: Sequence[int | str]) -> list[str]:
    """Pydantic's location, without the names of the types that it tried in a union."""
    return [step for step in (str(one)[:64] for one in location) if not _TYPE_NAME.match(step)]


def read_part[Shape: BaseModel](kind: type[Shape], value: object, param: str) -> Shape:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        mistake = error.errors()[0]
        problem = "should be an object" if mistake["type"] in ("dict_type", "model_type") else mistake["msg"]
        raise invalid(".".join(filter(None, (param, *_path(mistake["loc"])))), problem) from None


def required[Value](value: Value | None, param: str) -> Value:
    if value is None:
        raise invalid(param, "is required for this type")
    return value


def unknown_part(param: str, kind: str) -> ApiError:
    return refusal(param, f"parts of type {kind[:40]} are not supported here")


def first_given[Value](*values: Value | None) -> Value | None:
    for value in values:
        if value is not None:
            return value
    return None
