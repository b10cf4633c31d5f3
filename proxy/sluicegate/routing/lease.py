"""One request's claim on a replica, and the one loop that moves it to another."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Self

from sluicegate.backends.transport.http import Exchange
from sluicegate.core.errors import BackendError
from sluicegate.core.request import Chat

from .affinity import conversation_of
from .pool import Pool
from .quarantine import quarantined
from .replica import NO_MODEL, Replica

# With any other failure the replica had the request, and so may have died of it.
_NEVER_TAKEN = ("backend_unreachable", "backend_overloaded", "backend_unauthorized", NO_MODEL)
_HASTY_SECONDS = 0.25  # a client that leaves sooner says nothing of its replica


class Lease:
    """It counts as load from the moment of routing, so that the requests of a burst see each other."""

    replica: Replica  # as it was found, so that a reload changes no reply

    def __init__(self, pool: Pool, order: list[Replica], fingerprint: int | None) -> None:
        self._pool, self._order, self._fingerprint = pool, order, fingerprint
        self._claimed = self.replica = order[0]
        self._model, self._life = order[0].model_name, order[0].address.life
        self._tried: list[Replica] = []
        self._waiting: Exchange | None = None  # a backend request that has given no token yet
        self._is_confirmed = self._had_token = self._is_released = False
        self._add_load(1)

    @classmethod
    async def take(
        cls,
        pool: Pool,
        model: str | None,
        headers: Mapping[str, str],
        chat: Chat | None = None,
        fingerprint: int | None = None,
    ) -> Self:
        """The `fingerprint` is the same when a client sends the same request again."""
        if fingerprint is not None and await pool.quarantine.holds(fingerprint):
            pool.metrics.quarantined.inc()
            raise quarantined()
        await pool.look_for(model or "")
        conversation = conversation_of(chat, headers) if len(pool.replicas) > 1 else None
        try:
            return await cls(pool, pool.route(model, conversation), fingerprint)._confirmed()
        except BackendError as error:
            if error.code != NO_MODEL:
                raise
        # The model has just gone, so the name may now mean another one, or none.
        return await cls(pool, pool.route(model, conversation), fingerprint)._confirmed()

    async def _confirmed(self) -> Self:
        try:
            await self.run(_nothing)
        except BaseException:
            self._release()
            raise
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not (failure or self._is_released) and self._fingerprint is not None:
            self._pool.quarantine.clear(self._fingerprint)
        self._release()

    def _release(self) -> None:
        if not self._is_released:
            self._add_load(-1)
        self._is_released = True

    def _add_load(self, change: int) -> None:
        if not self._is_released:
            self._claimed.load += change
            self._claimed.address.load += change

    def fork(self) -> Lease:
        """For another choice of the same request, which may have to move on its own."""
        twin = Lease(self._pool, [self._claimed, *self._order], self._fingerprint)
        twin.replica, twin._model, twin._is_confirmed = self.replica, self._model, self._is_confirmed
        return twin

    def opened(self, exchange: Exchange) -> None:
        self._stop_waiting()
        self._waiting = exchange
        self._claimed.address.silence.waiting.add(exchange)

    def answered(self) -> None:
        self._pool.metrics.answered(self.replica, self._stop_waiting())
        self._claimed.address.silence.answered()
        self._had_token = True

    def _stop_waiting(self) -> float:
        """Gives the seconds of the wait."""
        exchange, self._waiting = self._waiting, None
        if not exchange:
            return 0
        self._claimed.address.silence.waiting.discard(exchange)
        return monotonic() - exchange.sent_at

    async def run[Result](
        self, attempt: Callable[[Replica], Awaitable[Result]], may_retry: Callable[[], bool] = lambda: True
    ) -> Result:
        """Make the attempt on one replica after another, for as long as the backends are to blame."""
        while True:
            try:
                if not self._is_confirmed:
                    await self._claimed.confirm(self._model)
                    self.replica, self._life = self._claimed.as_found, self._claimed.address.life
                    self._is_confirmed = True
                return await attempt(self.replica)
            except BackendError as error:
                self._stop_waiting()
                self._note(error)
                if not (may_retry() and await self._move()):
                    raise
            except asyncio.CancelledError:
                self._abandon()
                raise
            finally:
                self._stop_waiting()

    def _note(self, error: BackendError) -> None:
        self._tried.append(self._claimed)
        if self._is_confirmed or error.code not in (NO_MODEL, "no_backend"):  # else it is known already
            self._claimed.failed(error)
        if self._is_confirmed and self._fingerprint is not None and error.code not in _NEVER_TAKEN:
            self._pool.quarantine.note(self._fingerprint, self._claimed.address, self._life, self._had_token)

    async def _move(self) -> bool:
        if self._fingerprint is not None and await self._pool.quarantine.holds(self._fingerprint):
            return False
        if successor := self._pool.successor(self._model, self.replica, self._order, self._tried):
            self._add_load(-1)
            self._claimed, self._is_confirmed, self._had_token = successor, False, False
            self._add_load(1)
        return successor is not None

    def _abandon(self) -> None:
        if self._waiting:
            self._pool.metrics.abandoned(self.replica)
            if self._stop_waiting() > _HASTY_SECONDS:
                self._claimed.address.silence.missed(self._claimed)


async def _nothing(_: Replica) -> None: ...
