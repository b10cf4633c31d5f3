"""Remembers what `tojson` wrote, since an agent's tools and past calls come again with every request."""

import marshal
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

type Options = tuple[bool, int | str | None, Any, bool]  # ensure_ascii, indent, separators and sort_keys

_MAX_VALUE_BYTES = 4096
_MAX_TEXTS = 1024
_USUAL_INDENTS = (None, 2, 4)
_by_content: dict[object, str] = {}


class Unchanging:
    """While this is kept, the mapping is known by its identity, which is far quicker than by its content."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.value = value
        self.latest: tuple[Options | None, str] = None, ""
        _by_identity[id(value)] = self


_by_identity: WeakValueDictionary[int, Unchanging] = WeakValueDictionary()


def kept(value: Any, options: Options, write: Callable[..., str]) -> str:
    """`write(value, *options)`, or the same text from an earlier call."""
    if type(value) is not dict:
        return write(value, *options)
    if (known := _by_identity.get(id(value))) and options[1] in _USUAL_INDENTS and not options[2]:
        if (latest := known.latest)[0] != options:
            latest = known.latest = options, write(value, *options)
        return latest[1]
    try:
        exact = marshal.dumps(value)
    except ValueError:  # it holds something of Jinja's
        return write(value, *options)
    if len(exact) > _MAX_VALUE_BYTES:
        return write(value, *options)
    if (text := _by_content.get((exact, options))) is None:
        text = write(value, *options)
        if len(_by_content) >= _MAX_TEXTS:
            _by_content.clear()
        if len(text) <= 2 * _MAX_VALUE_BYTES:
            _by_content[exact, options] = text
    return text
