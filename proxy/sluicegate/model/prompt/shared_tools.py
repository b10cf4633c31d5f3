"""Agents send the same tools with every request, so their requests share one copy, and what is made of it."""

from collections import deque
from weakref import WeakKeyDictionary, WeakValueDictionary

import orjson

from sluicegate.core.memory import Weight
from sluicegate.core.request import Json

from .control_tokens import ControlTokens
from .sandbox.kept_json import Unchanging

# No request is charged for a shared copy, so there can be only so many.
_MAX_COPIES, _MAX_IDLE_COPIES = 32, 16
_MAX_BYTES = 1 << 19


class SharedTools(list[Json]):
    """Nothing may change them."""

    def __init__(self, tools: list[Json]) -> None:
        super().__init__(tools)
        self.escaped: WeakKeyDictionary[ControlTokens, tuple[list[Json], list[Unchanging]]] = (
            WeakKeyDictionary()
        )


_alive: WeakValueDictionary[bytes, SharedTools] = WeakValueDictionary()
_latest: deque[SharedTools] = deque(maxlen=_MAX_IDLE_COPIES)  # which so outlast their requests


def shared(tools: list[Json]) -> list[Json]:
    """The same list, if it cannot be shared."""
    try:
        source = orjson.dumps(tools)
    except orjson.JSONEncodeError:  # for a number of more than 64 bits
        return tools
    if (known := _alive.get(source)) is not None:
        return known if known == tools else tools  # NaN is written as null
    if len(_alive) >= _MAX_COPIES or Weight.of(source).parsed > _MAX_BYTES:
        return tools
    _latest.append(new := _alive.setdefault(source, SharedTools(tools)))
    return new


def escaped_tools(tools: list[Json], control: ControlTokens) -> list[Json]:
    escaped: list[Json]
    if not isinstance(tools, SharedTools):
        escaped = control.escaped(tools)
    elif kept := tools.escaped.get(control):
        escaped = kept[0]
    else:
        escaped = control.escaped(list(tools))
        tools.escaped[control] = (
            escaped,
            [Unchanging(part) for tool in escaped for part in (tool, tool["function"])],
        )
    return escaped
