"""Reads and replaces the model's name in a body that is otherwise relayed as it came.

A prompt may be millions of token ids, and parsing them would stall every stream. So each long run of them
is set aside first, with one number in its place.
"""

import re
import secrets

import orjson

from sluicegate.core.errors import ApiError
from sluicegate.core.memory import steps
from sluicegate.core.request import Json
from sluicegate.core.work import LARGE_REQUEST_BYTES

from .json_limits import checked_values

# Only what is valid JSON, since a backend may answer anything else with a 500 and be blamed for it.
_RUN = re.compile(rb"(?<=,)(?:[ \t\r\n]{0,32}+(?!0[0-9])[0-9]{1,10}+,){16,}+")
_PREFIX = b"1%011d" % secrets.randbelow(10**11)
_STAND_IN = re.compile(_PREFIX + rb"(\d{7})")


def model_in(body: bytes) -> str | None:
    name = _parsed(body)[0].get("model")
    return name if isinstance(name, str) else None


def with_fields(body: bytes, changed: Json) -> bytes:
    fields, runs = _parsed(body)
    try:
        thinned = orjson.dumps(fields | changed)
    except orjson.JSONEncodeError:
        raise ApiError("the request is nested too deeply", code="too_deep") from None
    return _STAND_IN.sub(lambda stand_in: runs[int(stand_in[1])], thinned) if runs else thinned


def _parsed(body: bytes) -> tuple[Json, list[bytes]]:
    runs: list[bytes] = []

    def set_aside(run: re.Match[bytes]) -> bytes:
        runs.append(run[0].removesuffix(b","))
        return _PREFIX + b"%07d," % (len(runs) - 1)

    if len(body) > LARGE_REQUEST_BYTES:
        body = b"".join(_RUN.sub(set_aside, step) for step in steps(body))
    checked_values(body)
    try:
        if isinstance(fields := orjson.loads(body), dict):
            return fields, runs
    except ValueError:
        pass
    raise ApiError("the body is not a JSON object", code="invalid_json")
