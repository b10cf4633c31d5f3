"""Looks after the requests that have a great many JSON values, until their prompts are rendered.

Each value is a small object. Python cannot give such memory back once longer-lived objects have settled
among them, so these requests go one at a time. A full collection would stop everything to walk them all,
so it is put off meanwhile.
"""

import asyncio
import gc

MANY_VALUES = 30_000  # about 3,000 calls with their results
_LONGEST_WAIT = 10  # seconds, since the request ahead may be waiting for a backend
_THRESHOLDS = gc.get_threshold()
_MOST_POSTPONED = 200  # lesser collections; or one such request after another would keep garbage for ever


class ManyValues:
    def __init__(self) -> None:
        self._ends: dict[object, asyncio.Future[None]] = {}  # in the order of arrival

    async def enter(self, request: object) -> None:
        ahead = next(reversed(self._ends.values()), None)
        self._ends[request] = asyncio.get_running_loop().create_future()
        if ahead:
            await asyncio.wait([ahead], timeout=_LONGEST_WAIT)
        else:
            gc.set_threshold(*_THRESHOLDS[:2], gc.get_count()[2] + _MOST_POSTPONED)

    def leave(self, request: object) -> None:
        """Harmless for a request that has left, or never entered."""
        if end := self._ends.pop(request, None):
            end.set_result(None)
            if not self._ends:
                gc.set_threshold(*_THRESHOLDS)
