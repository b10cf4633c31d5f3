"""Looks after the requests that have a great many JSON values, until their prompts are rendered.

Each value is a small object. Python cannot give such memory back once longer-lived objects have settled
among them, so these requests take turns. A full collection would stop everything to walk them all, so it is
put off meanwhile.
"""

import asyncio
import gc
from time import monotonic

from sluicegate.core.work import has_long_work

MANY_VALUES = 30_000  # about 3,000 calls with their results
_LONGEST_TURN, _LOOK_SECONDS = 5, 0.05
_AFTERMATH_SECONDS = 3  # for the rest of their burst, which a collection that is overdue would also walk
_THRESHOLDS = gc.get_threshold()
_MOST_POSTPONED = 200  # lesser collections; or one such request after another would keep garbage for ever


class ManyValues:
    def __init__(self) -> None:
        self._requests: set[object] = set()
        self._postponements = 0
        self._turn = asyncio.Lock()
        self._holder: object = None

    async def enter(self, request: object) -> None:
        if not self._postponements:
            gc.set_threshold(*_THRESHOLDS[:2], gc.get_count()[2] + _MOST_POSTPONED)
        self._postponements += 1
        self._requests.add(request)
        await self._turn.acquire()
        self._holder = request
        asyncio.get_running_loop().call_soon(self._look, request, monotonic() + _LONGEST_TURN)

    def leave(self, request: object) -> None:
        """Harmless for a request that has left, or never entered."""
        if request in self._requests:
            self._end_turn(request)
            self._requests.remove(request)
            asyncio.get_running_loop().call_later(_AFTERMATH_SECONDS, self._allow_collections)

    def _allow_collections(self) -> None:
        self._postponements -= 1
        if not self._postponements:
            gc.set_threshold(*_THRESHOLDS)

    def _look(self, request: object, deadline: float) -> None:
        """With no long work under way, the request is waiting for a server, and nobody need wait for it."""
        if request is self._holder and has_long_work() and monotonic() < deadline:
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, request, deadline)
        else:
            self._end_turn(request)

    def _end_turn(self, request: object) -> None:
        if request is self._holder:
            self._holder = None
            self._turn.release()
