"""The host's part in speculation: which sequences get drafts in the next step, and how many."""

from collections import deque

from jaxinfer.cache.manager import NO_SLOT, CacheManager
from jaxinfer.engine.catch_up import CatchUp
from jaxinfer.engine.inputs import DraftOrder, pack_new_pages, pack_reads, pad_ranks
from jaxinfer.engine.scheduler import Work
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.sizes import Sizes, bucket_for
from jaxinfer.speculation.acceptance import PROMISING, CheckedAcceptance
from jaxinfer.speculation.length import DraftLength, StepShape


class Speculator:
    def __init__(self, sizes: Sizes, caches: list[CacheManager]) -> None:
        self._sizes = sizes
        self._most_tokens = sizes.max_step_tokens // 2  # drafts never take the half that prompts may need
        self._length = DraftLength([drafts for drafts in sizes.draft_lengths if drafts], self._bucket_for)
        self._chosen: StepShape | None = None
        self._launched: deque[StepShape | None] = deque([None, None], maxlen=2)
        self._checked = CheckedAcceptance() if sizes.drafter != "lookup" else None
        self._catch_up = CatchUp(caches, sizes.read_buckets[-1]) if sizes.drafter == "model" else None

    def allot(self, ranks: list[list[Sequence]]) -> dict[Sequence, int]:
        """`ranks` has the sequences that will decode on each."""
        drafts, candidates = self._choose(ranks)
        allotted: dict[Sequence, int] = {}
        for decoding, sequences in zip(ranks, candidates, strict=True):
            if sequences and (count := min(drafts, (self._most_tokens - len(decoding)) // len(sequences))) > 0:
                allotted |= dict.fromkeys(sequences, count)
        if self._checked:
            self._checked.pass_over(each.drafts for decoding in ranks for each in decoding if each not in allotted)
        if self._catch_up:
            allotted = self._catch_up.plan(allotted)
            self._chosen = self._chosen if self._catch_up.is_level else None
        return allotted

    def order(self, ranks: list[Work], new_pages: list[list[list[int]]]) -> DraftOrder | None:
        """What a draft model or a head must do before the step that was scheduled."""
        if not self._checked:
            return None
        reads = [self._catch_up.take(work) for work in ranks] if self._catch_up else []
        drafting = [{each: count - 1 for each, count in work.decodes.items() if count > 1} for work in ranks]
        if not any(reads) and not any(drafting):
            return None
        width = bucket_for(max(map(len, drafting)), self._sizes.row_buckets)
        return DraftOrder(
            slots=pad_ranks([[sequence.memory.slot for sequence in own] for own in drafting], width, NO_SLOT),
            counts=pad_ranks([list(own.values()) for own in drafting], width, 0),
            reads=pack_reads(reads, self._sizes) if any(reads) else None,
            new_pages=pack_new_pages(new_pages, self._sizes) if any(new_pages) else None,
        )

    def note_admission(self, sequence: Sequence) -> None:
        sequence.drafts.read = 0
        if self._checked and sequence.drafts.counts is None:
            sequence.drafts.acceptance = self._checked.usual

    def note_launch(self, only_decodes: bool) -> None:
        self._launched.append(self._chosen if only_decodes else None)

    def note_collection(self, seconds: float, checked: list[tuple[Sequence, int, int]]) -> None:
        """`checked` has each sequence's accepted and rejected drafts.

        The time since the last collection includes the next step's launch, so it counts only if the two are alike.
        """
        collected, in_flight = self._launched
        if collected and collected == in_flight:
            self._length.record(collected, seconds)
        if self._checked:
            for sequence, accepted, rejected in checked:
                self._checked.learn(sequence.drafts, accepted, rejected)

    def _choose(self, ranks: list[list[Sequence]]) -> tuple[int, list[list[Sequence]]]:
        """The step's number of drafts, and who may get them. All ranks wait for the busiest, so it decides."""
        if 0 not in self._sizes.draft_lengths:
            return self._sizes.max_drafts, ranks
        promising = [[each for each in decoding if each.drafts.acceptance >= PROMISING] for decoding in ranks]
        decoding, hopeful = max(zip(ranks, promising, strict=True), key=lambda rank: (len(rank[0]), len(rank[1])))
        rows, acceptances = len(decoding), [sequence.drafts.acceptance for sequence in hopeful]
        drafts = self._length.choose(rows, acceptances)
        self._chosen = StepShape(self._bucket_for(rows + drafts * len(acceptances)) or 0, drafts)
        return drafts, promising

    def _bucket_for(self, tokens: int) -> int | None:
        return bucket_for(tokens, self._sizes.token_buckets) if tokens <= self._most_tokens else None
