"""Server-sent events whose data is JSON."""

from collections.abc import Iterable, Iterator
from typing import Any

from orjson import JSONDecodeError, loads

from sluicegate.core.errors import BackendError


def malformed() -> BackendError:
    return BackendError("the backend sent a malformed frame", "backend_protocol")


class EventStream:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._rest = bytearray()  # of a line
        self._data = bytearray()  # of an event whose first line was not all of its JSON

    def feed(self, data: bytes) -> Iterable[Any]:
        """The frames that these bytes complete. Nearly every read is whole events, each of one line."""
        is_whole = data.endswith(b"\n\n") and not (self._rest or self._data)
        if is_whole and data.startswith(b"data:") and len(data) <= self._max_bytes:
            try:
                return [*map(loads, data[5:].split(b"\n\ndata:"))]
            except JSONDecodeError:
                pass
        return self._line_by_line(data)

    def _line_by_line(self, data: bytes) -> Iterator[Any]:
        *lines, rest = data.split(b"\n")
        if lines and self._rest:
            lines[0] = bytes(self._rest + lines[0])
            self._rest.clear()
        for line in lines:
            if line[:5] == b"data:":
                if len(line) + len(self._data) > self._max_bytes:
                    raise self._too_large()
                if self._data:
                    self._data += b"\n" + line[5:]
                    continue
                try:
                    frame = loads(line[5:])
                except JSONDecodeError:
                    if line[5:].strip() not in (b"[DONE]", b""):
                        self._data += line[5:]
                    continue
                yield frame
            elif self._data and not line.strip():
                yield self._joined()
        if rest:
            self._rest += rest
            if len(self._rest) > self._max_bytes:
                raise self._too_large()

    def _joined(self) -> Any:
        data, self._data = self._data, bytearray()
        try:
            return loads(data)
        except JSONDecodeError:
            raise malformed() from None

    def _too_large(self) -> BackendError:
        return BackendError(f"a backend frame is over {self._max_bytes} bytes", "backend_protocol")
