"""Jinja's filters, each held to the size limit and given checkpoints as its kind of work needs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinja2 import Environment, nodes, pass_eval_context
from jinja2.runtime import Context

from sluicegate.core.work import paced

from .sizes import FILTER_SIZES, SizeLimit

type Filter = Callable[..., Any]

# These write out whatever they are given, and a small list can hold one long text many times.
_WRITERS = frozenset(
    "capitalize center e escape forceescape format indent join lower pprint replace safe string striptags "  # noqa: SIM905
    "sum title trim truncate upper urlencode urlize wordcount wordwrap xmlattr".split()
)
# These loop over their input in Python.
_LOOPERS = frozenset(
    "batch groupby map max min reject rejectattr select selectattr slice sort unique".split()  # noqa: SIM905
)
_FROM_JINJA = (Context, nodes.EvalContext, Environment)  # what it passes first to a filter that asks


def bounded_filters(stock: Mapping[str, Filter], limit: SizeLimit) -> dict[str, Filter]:
    bounded = {name: _bounded(name, stock[name], limit) for name in {*_WRITERS, *_LOOPERS, *FILTER_SIZES}}
    return bounded | {"tojson": limit.tojson, "replace": _quick_replace(bounded["replace"], limit)}


def _quick_replace(bounded: Filter, limit: SizeLimit) -> Filter:
    """Templates escape text with long chains of `replace`, whose results seldom come near the limit."""

    @pass_eval_context
    def replace(evaluation: nodes.EvalContext, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and not (kwargs or evaluation.autoescape):
            text, old, new = args
            is_plain = type(text) is type(old) is type(new) is str
            if is_plain and (len(text) + 1) * (len(new) + 1) <= limit.characters:
                return text.replace(old, new)
        return bounded(evaluation, *args, **kwargs)

    return replace


def _bounded(name: str, stock: Filter, limit: SizeLimit) -> Filter:
    writes, loops, size_of = name in _WRITERS, name in _LOOPERS, FILTER_SIZES.get(name)

    @functools.wraps(stock)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is str and not (size_of or kwargs):
            return limit.checked(stock(*args))
        start = 1 if isinstance(args[0], _FROM_JINJA) else 0
        value, *options = args[start:]
        if name == "indent" and isinstance(value, list):
            raise TypeError("indent takes text, not a list")  # Jinja's would add to the list, and then fail.
        if writes:
            if name in ("join", "sum") and isinstance(value, Iterator):
                value = list(value)
            for argument in (value, *options, *kwargs.values()):
                limit.measure(argument)
        if size_of:
            limit.allow(size_of(limit, value, *options, **kwargs))
        result = stock(*args[:start], paced(value) if loops else value, *options, **kwargs)
        return limit.counted(result) if name == "map" else limit.checked(result)

    return bounded
