"""How well a drafter knows each sequence: a moving share of the tokens that it foresaw. Plain Python."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

PROMISING = 0.45  # a sequence below this share gets no drafts. Two lucky tokens do not reach it
LOOKUP_WEIGHT = 0.2  # of the newest token. Copying starts and stops abruptly
MODEL_WEIGHT = 0.05
HOPE, HOPE_WEIGHT = 0.75, 1 / 256


class DraftCounts(NamedTuple):
    """Of those that the model checked. The accepted are part of the output so far."""

    accepted: int = 0
    rejected: int = 0


@dataclass(slots=True)
class DraftRecord:
    counts: DraftCounts | None = None  # None until a step has checked some
    acceptance: float = 0.0
    expected: list[int] = field(default_factory=list)  # a lookup's latest guesses that are still to come
    read: int = 0  # tokens that a draft model has in its cache, counted as `Sequence.computed` is

    def observe(self, token: int) -> None:
        """A lookup's guesses are free, so they are scored whether or not a step checks them."""
        if self.expected:
            self.acceptance += LOOKUP_WEIGHT * ((self.expected.pop(0) == token) - self.acceptance)

    def count(self, accepted: int = 0, rejected: int = 0) -> None:
        before = self.counts or DraftCounts()
        self.counts = DraftCounts(before.accepted + accepted, before.rejected + rejected)


class CheckedAcceptance:
    """A model's guesses take time, so only those that a step checks are known.

    The share of a sequence that gets none creeps back up, until it is tried again: at worst in one step of twenty.
    """

    def __init__(self) -> None:
        self.usual = HOPE  # where a new sequence starts

    def learn(self, record: DraftRecord, accepted: int, rejected: int) -> None:
        """Drafts after the first wrong one tell nothing."""
        for foreseen in [True] * accepted + [False] * (rejected > 0):
            record.acceptance += MODEL_WEIGHT * (foreseen - record.acceptance)
        self.usual += MODEL_WEIGHT * (record.acceptance - self.usual)

    def pass_over(self, records: Iterable[DraftRecord]) -> None:
        for record in records:
            record.acceptance += HOPE_WEIGHT * max(0, HOPE - record.acceptance)
