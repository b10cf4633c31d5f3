"""The order in which a request tries a model's replicas."""

import bisect
import hashlib
import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from time import monotonic

from .replica import Replica

_FAIR_SHARE = 1.05  # of the mean number of conversations, which is then rounded up
_BUSY_LOAD = 0.5  # requests for each replica. With fewer, an uneven spread costs nothing
_MOST_CONVERSATIONS = 4096
_PAUSES_TO_END, _LONGEST_PAUSE = 4, 300  # a conversation is over after so many of the usual pauses
_SMOOTHING = 1 / 16


@dataclass(frozen=True, slots=True)
class _Seat:
    address: str
    claim: bytes
    taken_at: float


class Policy:
    """Rendezvous hashing with bounded shares, for one model.

    A hash gives each conversation a claim on each replica. It goes where its claim is best, unless a fair
    share of conversations have better claims there. Proxies that see the same conversations therefore
    agree, with no state shared between them.
    """

    def __init__(self) -> None:
        self._seats: OrderedDict[bytes, _Seat] = OrderedDict()  # of the conversations that are going on
        self._claims: defaultdict[str, list[bytes]] = defaultdict(list)  # at each address, best first
        self._seen_at: OrderedDict[bytes, float] = OrderedDict()
        self._usual_pause = 0.0  # between the turns of a conversation
        self._usual_load = 0.0

    def ranked(self, replicas: list[Replica], conversation: bytes | None) -> list[Replica]:
        if len(replicas) == 1:
            return replicas
        silent = [one for one in replicas if one.address.silence.is_proven]
        order = [one for one in replicas if not one.address.silence.is_proven]
        tolerated = 0.0
        if conversation and len(order) > 1:
            order = self._by_claim(order, conversation)
            tolerated = 4 + 1.5 * min(one.address.load for one in order)
        return sorted(order, key=lambda one: max(0, one.address.load - tolerated)) + silent

    def _by_claim(self, replicas: list[Replica], conversation: bytes) -> list[Replica]:
        now = monotonic()
        self._learn(replicas, conversation, now)
        claims = {
            one: hashlib.blake2b(one.endpoint.name.encode(), key=conversation).digest() for one in replicas
        }
        order = sorted(replicas, key=claims.__getitem__)
        rivals = {one: self._claims.get(one.endpoint.name, []) for one in order}
        share = math.ceil(_FAIR_SHARE * (1 + sum(map(len, rivals.values()))) / len(order))
        home = order[0]
        if self._usual_load >= _BUSY_LOAD:
            home = next(one for one in order if bisect.bisect(rivals[one], claims[one]) < share)
        self._seats[conversation] = _Seat(home.endpoint.name, claims[home], now)
        bisect.insort(self._claims[home.endpoint.name], claims[home])
        return sorted(order, key=lambda one: one is not home)

    def _learn(self, replicas: list[Replica], conversation: bytes, now: float) -> None:
        """Note the traffic's pace, and free the seats of this conversation and of those that are over."""
        load = sum(one.address.load for one in replicas) / len(replicas)
        self._usual_load += (load - self._usual_load) * _SMOOTHING
        if seen_at := self._seen_at.pop(conversation, None):
            pause = min(now - seen_at, _LONGEST_PAUSE)
            self._usual_pause += (pause - self._usual_pause) * (_SMOOTHING if self._usual_pause else 1)
        self._seen_at[conversation] = now
        if len(self._seen_at) > _MOST_CONVERSATIONS:
            self._unseat(self._seen_at.popitem(last=False)[0])
        self._unseat(conversation)
        limit = now - _PAUSES_TO_END * (self._usual_pause or _LONGEST_PAUSE)
        while self._seats and self._seats[oldest := next(iter(self._seats))].taken_at < limit:
            self._unseat(oldest)

    def _unseat(self, conversation: bytes) -> None:
        if seat := self._seats.pop(conversation, None):
            claims = self._claims[seat.address]
            del claims[bisect.bisect_left(claims, seat.claim)]
            if not claims:
                del self._claims[seat.address]
