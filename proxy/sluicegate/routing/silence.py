"""Tells a server that passes its checks but writes nothing from one that is only busy."""

import asyncio
import contextlib
import logging
from time import monotonic
from typing import TYPE_CHECKING

from sluicegate.backends.base import Completion
from sluicegate.backends.stream import Unheard
from sluicegate.backends.transport.http import Exchange
from sluicegate.core.errors import ApiError, BackendError

from .commons import Errand

if TYPE_CHECKING:
    from .address import Address
    from .replica import Replica

log = logging.getLogger(__name__)

MISSES_TO_SUSPECT = 3  # requests in a row that ended with no token
WAIT_TO_SUSPECT = 15  # seconds with a request waiting, and no token for anyone
FIRST_PATIENCE, MOST_PATIENCE = 2.0, 10.0  # seconds for a trial's token
SLOWEST_READING = 500  # bytes of prompt a second


class Silence:
    """Clients only raise the suspicion, since any of them can leave early. A trial of our own decides."""

    _suspect: Replica

    def __init__(self, address: Address) -> None:
        self.is_proven = False
        self.waiting: set[Exchange] = set()  # for their first token
        self._address = address
        self._misses = 0
        self._answered_at = 0.0
        self._investigate = Errand(address.commons, self._try_until_it_writes)

    def answered(self) -> None:
        self._misses, self._answered_at = 0, monotonic()
        self._judge(False)

    def missed(self, replica: Replica) -> None:
        self._misses += 1
        if self._misses >= MISSES_TO_SUSPECT:
            self.suspect(replica)

    def review(self) -> None:
        since = monotonic() - WAIT_TO_SUSPECT
        if any(one.sent_at < since for one in self.waiting) and not self._has_written(since):
            for replica in self._address.replicas:
                if replica.load:
                    self.suspect(replica)

    def suspect(self, replica: Replica) -> None:
        """Where models load on demand, a wait may be a load, and a trial could unload another model."""
        if replica.is_discovered and replica.has_peer and not self._address.loads_on_demand:
            self._suspect = replica
            self._investigate.start()

    def _has_written(self, since: float) -> bool:
        exchanges = self._address.endpoint.exchanges()
        return self._answered_at > since or any(one.has_progressed(since) for one in exchanges)

    async def _try_until_it_writes(self) -> None:
        began, ahead, patience = monotonic(), set(self.waiting), FIRST_PATIENCE
        address = self._address
        while address.is_up and address.is_in_pool and not await self._passes_trial(patience):
            if self._has_written(began):
                break
            self._judge(not any(map(_may_be_reading, ahead & self.waiting)))
            patience = min(2 * patience, MOST_PATIENCE)
            await asyncio.sleep(min(address.commons.settings.health_interval, FIRST_PATIENCE))
        self.answered()

    async def _passes_trial(self, patience: float) -> bool:
        replicas = self._address.replicas
        replica = self._suspect if self._suspect in replicas else replicas[0]
        with contextlib.suppress(ApiError):  # a refusal, or our own overload, shows nothing against it
            try:
                await replica.confirm(replica.model_name)
                backend = replica.backend
                stream = backend.stream(Unheard(), self._address.commons.settings)
                stream.timeout = patience
                await backend.complete(Completion([await backend.encode(["a"], True)], {}, 1), stream)
            except BackendError as error:
                return error.status == 429
        return True

    def _judge(self, is_silent: bool) -> None:
        if is_silent != self.is_proven:
            self.is_proven = is_silent
            facts = {"fields": {"backend": self._address.endpoint.name}}
            log.warning("backend writes nothing" if is_silent else "backend writes again", extra=facts)


def _may_be_reading(exchange: Exchange) -> bool:
    return monotonic() - exchange.sent_at < exchange.sent_bytes / SLOWEST_READING
