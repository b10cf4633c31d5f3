"""The fields that say how tokens are picked."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from sluicegate.backends.kinds import OWN_FIELDS
from sluicegate.core.errors import ApiError, SetupError
from sluicegate.core.request import SAMPLING_FIELDS, Json
from sluicegate.core.settings import Settings
from sluicegate.protocols.reading import Fields, read_part

_BANNED = -100

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Biases = Annotated[dict[_TokenKey, Annotated[float, Field(ge=_BANNED, le=100)]], Field(fail_fast=True)]


def _biases(given: object) -> object:
    """llama.cpp also takes a list of pairs, and `false` to ban a token."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        if any(isinstance(token, str) for token, _ in given):
            raise ValueError("should name tokens by id")
        given = {str(token): bias for token, bias in given}
    if isinstance(given, dict):
        if not all(map(str.isdecimal, given)):
            raise ValueError("should name tokens by id")
        return {token: _BANNED if bias is False else bias for token, bias in given.items()}
    return given


class Sampling(Fields):
    temperature: Annotated[float, Field(ge=0, le=5)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: _Share | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None  # llama.cpp's name for it
    logit_bias: Annotated[_Biases | None, BeforeValidator(_biases)] = None

    def sampling(self) -> Json:
        """With those that are some backend's own. The backend that gets the request may refuse them."""
        common = self.model_fields_set.intersection(SAMPLING_FIELDS)
        given = {name: getattr(self, name) for name in sorted(common)}
        given["repetition_penalty"] = self.repetition_penalty or self.repeat_penalty
        for name, value in (self.model_extra or {}).items():
            if name in OWN_FIELDS and value is not None:
                given[name] = OWN_FIELDS[name].validated(name, value)
        return {name: value for name, value in given.items() if value is not None}


def read_default_sampling(settings: Settings) -> None:
    """Check each `sampling` setting as a request's fields are checked, and leave it in the same form."""
    places = {"": settings, **{f"models.{name}.": table for name, table in settings.models.items()}}
    for place, table in places.items():
        if not table.sampling:
            continue
        try:
            fields = read_part(Sampling, table.sampling, "")
            table.sampling = fields.sampling()
        except ApiError as error:
            raise SetupError(f"bad setting: {place}sampling.{error.message}") from None
        if unknown := (fields.model_extra or {}).keys() - OWN_FIELDS.keys():
            raise SetupError(f"bad setting: {place}sampling.{min(unknown)}: this is no sampling field")
