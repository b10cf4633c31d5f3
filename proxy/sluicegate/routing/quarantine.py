"""Remembers the requests under which replicas died, so that sending one again cannot kill the rest."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from sluicegate.core.errors import ApiError

from .address import Address, Life

MEMORY_SECONDS = 600
_MOST_REQUESTS = 4096
_DYING_SECONDS = 10  # a server may fail its requests a little before it fails its checks
# Two deaths before a first token are enough. A long reply may meet one by chance, so it takes three.
_BEFORE_A_TOKEN, _DURING_THE_REPLY, _ENOUGH = 3, 2, 6


@dataclass(frozen=True, slots=True)
class _Failure:
    address: Address
    at: float
    weight: int


class Quarantine:
    def __init__(self) -> None:
        self._failures: dict[int, dict[Life, _Failure]] = {}  # by the request's fingerprint

    def note(self, request: int, address: Address, life: Life, had_token: bool) -> None:
        failures = self._failures[request] = self._recent(request)
        failures[life] = _Failure(address, monotonic(), _DURING_THE_REPLY if had_token else _BEFORE_A_TOKEN)
        if len(self._failures) > _MOST_REQUESTS:
            del self._failures[next(iter(self._failures))]

    def clear(self, request: int) -> None:
        self._failures.pop(request, None)

    async def holds(self, request: int) -> bool:
        failures = self._recent(request) if request in self._failures else {}
        if not failures or sum(one.weight for one in failures.values()) < _ENOUGH:
            return False
        # Only a failed check tells a death from an error, and the latest may still be under way.
        if checks := [
            one.address.check.start() for one in failures.values() if one.address.check.seconds_running
        ]:
            await asyncio.wait(checks, timeout=1)
        deaths = (
            one for life, one in failures.items() if life.ended_at and life.ended_at < one.at + _DYING_SECONDS
        )
        return sum(one.weight for one in deaths) >= _ENOUGH

    def _recent(self, request: int) -> dict[Life, _Failure]:
        limit = monotonic() - MEMORY_SECONDS
        return {life: one for life, one in self._failures.get(request, {}).items() if one.at > limit}


def quarantined() -> ApiError:
    """SDKs do not retry this status."""
    message = (
        "several backends died while they served this very request, so it is refused "
        f"for up to {MEMORY_SECONDS // 60} minutes"
    )
    return ApiError(message, status=422, code="request_quarantined")
