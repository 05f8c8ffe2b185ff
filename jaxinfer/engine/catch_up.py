"""How far a draft model has read each sequence. It reads none until that is to get drafts, so it is free when idle."""

from collections.abc import Sequence as Each

from jaxinfer.cache.manager import CacheManager
from jaxinfer.engine.inputs import Read
from jaxinfer.engine.scheduler import Work
from jaxinfer.engine.sequence import Sequence

USUAL_READ = 2  # the newest token, and the last draft if that was accepted


class CatchUp:
    def __init__(self, caches: Each[CacheManager], most_tokens: int) -> None:
        """A step gives the draft model `most_tokens` on each data rank."""
        self._caches, self._most_tokens = caches, most_tokens
        self._reads: dict[Sequence, Read] = {}

    @property
    def is_level(self) -> bool:
        """Whether the planned reads are only those that every round has."""
        return all(read.count <= USUAL_READ and not read.ahead for read in self._reads.values())

    def plan(self, drafts: dict[Sequence, int]) -> dict[Sequence, int]:
        """Those of the `drafts` that can be made in this step. What is left of it goes to the nearest of the others."""
        budgets, self._reads = [self._most_tokens] * len(self._caches), {}
        unread = {sequence: self._unread(sequence) for sequence in drafts}
        for sequence in sorted(unread, key=unread.__getitem__):
            if count := min(unread[sequence], budgets[sequence.rank]):
                budgets[sequence.rank] -= count
                self._reads[sequence] = Read(sequence.memory.slot, count, ahead=count - unread[sequence])
        return {sequence: drafts[sequence] for sequence, read in self._reads.items() if not read.ahead}

    def take(self, work: Work) -> list[Read]:
        """The planned reads of the sequences that were scheduled. The model then reads every draft but the last."""
        reads = {sequence: read for sequence, read in self._reads.items() if sequence in work.decodes}
        for sequence, read in reads.items():
            sequence.drafts.read += read.count + max(0, work.decodes[sequence] - 2)
        return list(reads.values())

    def _unread(self, sequence: Sequence) -> int:
        """The newest token included. Where a step is in flight, that may count one that needs no reading."""
        record, certain = sequence.drafts, min(sequence.drafts.read, len(sequence.tokens) - 1)
        cached = self._caches[sequence.rank].share_drafted(sequence.memory, certain)
        record.read = min(max(record.read, cached), sequence.computed)
        return sequence.computed + 1 - record.read
