"""Which data rank a new sequence goes to. It stays there."""

from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sequence import Sequence


def choose_rank(schedulers: list[Scheduler], sequence: Sequence, slots: int) -> int:
    """The one that holds most of its prefix, unless that is much busier than the one where it would start soonest.

    `slots` are those of one rank.
    """
    appeals = [scheduler.appeal(sequence) for scheduler in schedulers]
    soonest = appeals.index(max(appeals))
    # All ranks are padded to the busiest one's step, so what one may be ahead by is a small share of its slots.
    most_sequences = schedulers[soonest].sequences + max(2, slots // 8)

    def merit(rank: int) -> tuple[int, tuple[int, ...]]:
        scheduler, appeal, best = schedulers[rank], appeals[rank], appeals[soonest]
        waits_for_a_slot = (appeal.has_slot, appeal.displaces) < (best.has_slot, best.displaces)
        if waits_for_a_slot or scheduler.sequences > most_sequences:
            return -1, appeal
        cached = scheduler.cache.likely_match(sequence.memory, sequence.reusable_tokens)
        waits_for_pages = appeal.spare_tokens < sequence.length - cached and best.spare_tokens >= sequence.length
        return -1 if waits_for_pages else cached, appeal

    return max(range(len(schedulers)), key=merit)
