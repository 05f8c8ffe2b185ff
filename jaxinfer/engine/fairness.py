"""Who goes first, and who gives way. Priority decides; among equals, each client gets an equal share of the slots."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from jaxinfer.engine.sequence import Sequence


class Tier(NamedTuple):
    """A lower one goes first."""

    background: bool
    priority: int


class Standing(NamedTuple):
    """A lower one goes first."""

    tier: Tier
    load: int  # slots that the client holds
    since: int  # grows with time


@dataclass(eq=False)
class _Share:
    """One client's sequences in one tier."""

    tier: Tier
    since: int  # when it arrived, or when one of its sequences last ended, so that equals take turns
    running: int = 0
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)

    def standing(self) -> Standing:
        return Standing(self.tier, self.running, self.since)


class FairQueue:
    """Knows every sequence from `add` to `remove`, whether it waits or runs."""

    def __init__(self) -> None:
        self.waiting: dict[Sequence, int] = {}  # with the tokens that each had when it began to
        self.waiting_tokens = 0
        self._shares: dict[tuple[object, Tier], _Share] = {}
        self._share_of: dict[Sequence, _Share] = {}
        self._arrival: dict[Sequence, int] = {}
        self._in_line: list[_Share] = []  # those with a waiting sequence, by standing
        self._holdings: Counter[tuple[Tier, int]] = Counter()  # how many shares of a tier hold that many slots
        self._clock = count()

    def add(self, sequence: Sequence) -> None:
        now, tier = next(self._clock), _tier(sequence)
        self._share_of[sequence] = self._shares.setdefault((sequence.client, tier), _Share(tier, now))
        self._arrival[sequence] = now
        with self._changing(sequence) as share:
            self._begin_waiting(share, sequence)

    def start(self, sequence: Sequence) -> None:
        with self._changing(sequence) as share:
            self._end_waiting(share, sequence)
            share.running += 1

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence goes before its client's others."""
        with self._changing(sequence) as share:
            share.running -= 1
            self._begin_waiting(share, sequence)
            share.waiting.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        with self._changing(sequence) as share:
            if sequence in self.waiting:
                self._end_waiting(share, sequence)
            else:
                share.running -= 1
                share.since = next(self._clock)
        del self._share_of[sequence], self._arrival[sequence]
        if not share.running and not share.waiting:
            del self._shares[sequence.client, share.tier]

    def first_in_line(self, clients: int = 1) -> list[Sequence]:
        """The next sequence of each of the clients whose turn is nearest."""
        return [next(iter(share.waiting)) for share in self._in_line[:clients]]

    def precedence(self, sequence: Sequence) -> Standing:
        """For a step's prefill tokens. A client's only sequence keeps the place that it had while it waited."""
        share = self._share_of[sequence]
        alone = share.running + len(share.waiting) == 1
        return Standing(share.tier, 0 if alone else share.running, share.since)

    def seniority(self, sequence: Sequence) -> Standing:
        """The running sequence for which this is highest is the first to be preempted."""
        share = self._share_of[sequence]
        return Standing(share.tier, share.running, self._arrival[sequence])

    def may_displace(self, newcomer: Sequence, running: Sequence) -> bool:
        """Within a tier, only if that evens out their clients' shares. Otherwise the two would swap for ever."""
        theirs = self._share_of[running]
        return self._holding_with(newcomer) < (theirs.tier, theirs.running)

    def may_displace_any(self, newcomer: Sequence) -> bool:
        """Asked in every step of a full engine, so it does not go through the running sequences."""
        return bool(self._holdings) and self._holding_with(newcomer) < max(self._holdings)

    def has_client_waiting(self, newcomer: Sequence) -> bool:
        ours = self._shares.get((newcomer.client, _tier(newcomer)))
        return bool(ours and ours.waiting)

    def _holding_with(self, newcomer: Sequence) -> tuple[Tier, int]:
        """Its tier, and the slots that its client would hold once it ran."""
        tier = _tier(newcomer)
        ours = self._shares.get((newcomer.client, tier))
        return tier, (ours.running if ours else 0) + 1

    @contextmanager
    def _changing(self, sequence: Sequence) -> Iterator[_Share]:
        """Takes a share out of the line, and out of the holdings, while its standing changes."""
        share = self._share_of[sequence]
        if share.waiting:
            del self._in_line[bisect_left(self._in_line, share.standing(), key=_Share.standing)]
        self._count_holding(share, -1)
        yield share
        self._count_holding(share, +1)
        if share.waiting:
            insort(self._in_line, share, key=_Share.standing)

    def _count_holding(self, share: _Share, change: int) -> None:
        if share.running:
            holding = share.tier, share.running
            self._holdings[holding] += change
            if not self._holdings[holding]:
                del self._holdings[holding]

    def _begin_waiting(self, share: _Share, sequence: Sequence) -> None:
        share.waiting[sequence] = None
        self.waiting[sequence] = sequence.length
        self.waiting_tokens += sequence.length

    def _end_waiting(self, share: _Share, sequence: Sequence) -> None:
        del share.waiting[sequence]
        self.waiting_tokens -= self.waiting.pop(sequence)


def _tier(sequence: Sequence) -> Tier:
    return Tier(sequence.request.background, sequence.request.priority)
