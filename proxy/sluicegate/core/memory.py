"""Estimates the memory that a request's data takes."""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from .work import LARGE_REQUEST_BYTES, checkpoint

MAX_VALUES = 250_000  # in a request's JSON
STEP_BYTES = 1 << 17
SMALL_BYTES = 1 << 12  # JSON of this size is not worth sampling, or thinning out
_HUGE_BYTES = 1 << 21
_SLOW_COPY_BYTES = 1 << 24
_VALUE_BYTES = 90  # a Python object, and its place in a list or a mapping
_NO_MARKS = bytes(set(range(256)) - set(b",[{"))
_ESCAPED_PAIR = re.compile(rb"\\u[dD]")
_SAMPLING_STEPS = (23, 29, 31, 37, 41, 43, 47, 53)


class Account(Protocol):
    def hold(self, **parts: int) -> None:
        """Give the bytes that these parts of a request take from now on. More may be refused."""


def marks_in(json: bytes) -> int:
    """One of these comes before each value."""
    return len(json.translate(None, _NO_MARKS))


def has_emoji(json: bytes) -> bool:
    """Or any other character for which Python gives each character of a string four bytes."""
    return _has_raw_emoji(json) or (b"\\" in json and bool(_ESCAPED_PAIR.search(json)))


def _has_raw_emoji(json: bytes) -> bool:
    return b"\xf0" in json or b"\xf3" in json or b"\xf4" in json


class Weight(NamedTuple):
    """What a JSON text will take in memory. The work on one that is not huge is too small to count."""

    size: int
    width: int  # the bytes of a character, at most; for one emoji, Python widens all of a string
    values: int

    @classmethod
    def of(cls, json: bytes) -> Weight:
        """Counting every value would cost a third as much as serving the request, so they are sampled."""
        if len(json) <= SMALL_BYTES:
            return cls(len(json), 4, marks_in(json))
        if len(json) > LARGE_REQUEST_BYTES:
            width = 4 if any(map(has_emoji, steps(json))) else 2
        else:
            width = 4 if _has_raw_emoji(json) else 1 if json.isascii() else 2
        step = _SAMPLING_STEPS[random.getrandbits(3)]  # so that no pattern hides from it
        return cls(len(json), width, marks_in(json[random.getrandbits(8) % step :: step]) * step)

    @property
    def parsed(self) -> int:
        return self.size * self.width + min(self.values, MAX_VALUES) * _VALUE_BYTES

    @property
    def to_parse(self) -> int:
        return self.size if self.size > _HUGE_BYTES else 0

    def slow_copy(self, text_size: int) -> int:
        """The size of one copy of the text, if making it could hold up other replies."""
        return size if (size := text_size * self.width) > _SLOW_COPY_BYTES else 0

    def to_render(self, text_size: int) -> int:
        """Escaping, the template and encoding each make copies."""
        return text_size * (3 * self.width + 2) if text_size > _HUGE_BYTES else 0


def steps(data: bytes) -> Iterator[bytes]:
    """Pieces that are quick to scan, with a checkpoint before each."""
    for start in range(0, len(data), STEP_BYTES):
        checkpoint()
        yield data[start : start + STEP_BYTES]
