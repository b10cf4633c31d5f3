"""Keeps each value that a template builds within a number of characters.

An operation that can multiply its input is sized before it runs. Any other is checked afterwards.
"""

import functools
import json
import operator
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Sequence, ValuesView
from typing import Any, NoReturn

from jinja2.utils import Namespace

from sluicegate.core.work import FEW_ITEMS, checkpoint, paced

from .failures import PromptTooLarge
from .kept_json import kept

_SLOT = 8  # what a list spends on each item, in bytes
_MAX_BITS = 1 << 14  # Python will not write a longer number, and arithmetic on one cannot be interrupted
_QUICK_JSON = 1 << 18
_VIEWS = (KeysView, ValuesView, ItemsView)
_SCALARS = frozenset({bool, float, type(None)})


class SizeLimit:
    def __init__(self, characters: int) -> None:
        self.characters = characters

    def refuse(self) -> NoReturn:
        raise PromptTooLarge(f"the prompt would be longer than {self.characters} characters")

    def allow(self, size: int) -> None:
        if size > self.characters:
            self.refuse()

    def measure(self, value: Any, indent: int = 0, margin: int = 0) -> int:
        """Roughly how long the value is once written, on the low side. What it holds twice counts twice."""
        kind = type(value)
        if kind is dict:
            items: Iterable[Any] = value.values()
            try:
                size = len("".join(value))
            except TypeError:
                size = self.measure(value.keys())
        elif kind is list:
            items, size = value, 0
        elif kind in _SCALARS:
            return 1
        elif kind is int:
            return int(value.bit_length()) // 4
        elif isinstance(value, str | bytes):
            return len(value)
        elif isinstance(value, (tuple, set, *_VIEWS)):
            items, size = value, 0
        else:
            return self.measure(vars(value)) if isinstance(value, Namespace) else 1
        checkpoint()
        margin += indent
        count = len(value)
        size += count * (2 + margin)
        for item in items if count <= FEW_ITEMS else paced(items):
            if type(item) is str:
                size += len(item)
            elif (size := size + self.measure(item, indent, margin)) > self.characters:
                break
        return size if size <= self.characters else self.refuse()

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        """The same items, for as long as the texts among them fit together."""
        size = 0
        for item in items:
            checkpoint()
            if isinstance(item, str):
                self.allow(size := size + len(item))
            yield item

    def checked[Value](self, value: Value) -> Value:
        if isinstance(value, str | bytes):
            self.allow(len(value))
        return value

    def allow_joining(self, first: Sequence[Any], second: Sequence[Any]) -> None:
        """Measuring a list each time that it grows would be quadratic, so only a large addition does that."""
        count = len(first) + len(second)
        self.allow(count * _SLOT)
        if self.measure(min(first, second, key=len)) * count > self.characters:
            self.measure((first, second))

    def operate(self, symbol: str, left: Any, right: Any) -> Any:
        match symbol, left, right:
            case "+", list() | tuple(), list() | tuple():
                self.allow_joining(left, right)
            case "*", int(), int():
                _allow_bits(left.bit_length() + right.bit_length())
            case ("*", int(count), repeated) | ("*", repeated, int(count)):
                slots = len(repeated) * _SLOT if isinstance(repeated, list | tuple) else 0
                if isinstance(repeated, Sequence):
                    self.allow(max(slots, self.measure(repeated)) * count)
            case "**", int(), int():
                _allow_bits((abs(left).bit_length() - 1) * max(right, 0))
            case "%", str() | bytes(), _:
                self.allow(_percent_size(self, left, right))
        return self.checked(OPERATORS[symbol](left, right))

    def tojson(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: Sequence[str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """transformers' filter, which unlike Jinja's leaves HTML and the order of keys alone."""
        options = ensure_ascii, indent, separators and tuple(separators), sort_keys
        if type(value) is list and value and type(value[0]) is dict and indent is None and not separators:
            # As tools are: one by one, they are remembered, and none is too large for the quick encoder.
            text = f"[{', '.join(self.counted(kept(one, options, self._tojson) for one in value))}]"
        else:
            text = kept(value, options, self._tojson)
        return text if len(text) <= self.characters else self.refuse()

    def _tojson(
        self, value: Any, ensure_ascii: bool, indent: int | str | None, separators: Any, sort_keys: bool
    ) -> str:
        if type(value) not in (dict, str, list) and isinstance(value, Iterator):
            value = list(value)
        if step := _width(indent or 0):
            self.allow(step)
        size = self.measure(value, step)
        encoder = _encoder(ensure_ascii, indent, separators, sort_keys)
        if size * (max(map(len, separators)) if separators else 1) > _QUICK_JSON:
            return "".join(self.counted(encoder.iterencode(value)))  # slower, but it can be stopped
        text = encoder.encode(value)
        return text if len(text) <= self.characters else self.refuse()


@functools.lru_cache(maxsize=32)
def _encoder(
    ensure_ascii: bool, indent: int | str | None, separators: tuple[str, str] | None, sort_keys: bool
) -> json.JSONEncoder:
    return json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_listed
    )


def _listed(value: Any) -> list[Any]:
    """Filters such as `map` and `select` give generators, which other Jinja engines treat as lists."""
    if isinstance(value, (Iterator, *_VIEWS)):
        return list(value)
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


def _allow_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise PromptTooLarge(f"the template would compute a number of more than {_MAX_BITS} bits")


def _width(indent: int | str) -> int:
    return len(indent) if isinstance(indent, str) else indent


_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?[^%a-zA-Z]*")
_BRACE_FIELD = re.compile(r"\{[^}]*")
_NUMBER = re.compile(r"\d{1,18}")


def _formatted_size(limit: SizeLimit, fields: list[str], values: Any) -> int:
    """At most: any field may show the largest value, and a width of `*` or `{}` may be any number given."""
    largest = max(map(limit.measure, values if isinstance(values, tuple) else [values]), default=0)
    widths = sum(int(number) for field in paced(fields) for number in _NUMBER.findall(field))
    if open_widths := sum("*" in field or "{" in field[1:] for field in fields):
        widths += open_widths * max(map(int, _NUMBER.findall(repr(values))), default=0)
    return len(fields) * largest + widths


def _percent_size(limit: SizeLimit, pattern: Any, values: Any) -> int:
    return _formatted_size(limit, _PERCENT_FIELD.findall(str(pattern)), values)


def brace_size(limit: SizeLimit, pattern: str, values: tuple[Any, ...]) -> int:
    return _formatted_size(limit, _BRACE_FIELD.findall(pattern), values)


def _replaced_size(text: Any, old: Any, new: Any, count: int | None) -> int:
    growth = len(new) - len(old)
    if growth <= 0:
        return 0
    found = text.count(old)
    return int(len(text) + growth * (found if count is None or count < 0 else min(found, count)))


def _line_count(text: Any) -> int:
    return 1 + sum(map(str(text).count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))


def _rounded_size(_: SizeLimit, value: Any, precision: int = 0, method: str = "") -> int:
    _allow_bits(abs(precision) * 4)  # Rounding computes ten to that power.
    return 0


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "**": operator.pow,
    "%": operator.mod,
}

# The size of each result, from the limit and then the arguments, under the names that Jinja gives them.
FILTER_SIZES: dict[str, Callable[..., int]] = {
    "batch": lambda _, value, linecount, fill_with=None: 0 if fill_with is None else linecount * _SLOT,
    "center": lambda _, value, width=80: width,
    "format": lambda limit, value, /, *args, **kwargs: _percent_size(limit, value, kwargs or args),
    "indent": lambda _, s, width=4, first=False, blank=False: _line_count(s) * _width(width),
    "join": lambda limit, value, d="", attribute=None: len(value) * limit.measure(d),
    "list": lambda _, value: len(value) * _SLOT if isinstance(value, str) else 0,
    "replace": lambda _, s, old, new, count=None: _replaced_size(str(s), str(old), str(new), count),
    "round": _rounded_size,
    "slice": lambda _, value, slices, fill_with=None: slices * _SLOT * _SLOT,
    "urlize": lambda limit, value, *args, **kwargs: str(value).count(".") * limit.measure((args, kwargs)),
    "wordwrap": lambda _, s, width=79, break_long_words=True, wrapstring=None, break_on_hyphens=True: (
        (2 * len(s) // max(width, 1) + _line_count(s)) * len(wrapstring or "\n")
    ),
}

# The same for the methods of text and numbers.
METHOD_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), lambda _, text, width, fill="": width),
    "expandtabs": lambda _, text, tabsize=8: text.count("\t" if isinstance(text, str) else b"\t") * tabsize,
    "join": lambda limit, text, items: len(text) * len(items) + limit.measure(items),
    "replace": lambda _, text, old, new, count=-1: _replaced_size(text, old, new, count),
    "to_bytes": lambda _, number, length=1, byteorder="big", signed=False: length,
    "translate": lambda limit, text, table, delete=b"": (
        len(text) * max(map(limit.measure, table.values() if isinstance(table, dict) else table), default=1)
    ),
}
