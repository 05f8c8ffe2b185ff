"""Works out the constraints' masks in other threads, so that a slow grammar holds up only its own request."""

import time
from concurrent import futures
from typing import NamedTuple

import numpy as np

from jaxinfer.engine.request import Constraint
from jaxinfer.engine.sequence import Sequence

THREADS = 4
SECONDS_A_MASK = 0.0002  # what an ordinary one takes, with its way to a thread and back
IDLE_SECONDS = 0.005  # how soon an engine that only waits for masks notices new requests


class _Mask(NamedTuple):
    bits: list[np.ndarray]  # for the next token, and then for the one after each draft
    seconds: float  # of CPU time, for the first


class Masks:
    """The mask for each constrained sequence's next token. Only the engine's thread may use it."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._quick_threads = futures.ThreadPoolExecutor(THREADS, "jaxinfer-mask")
        self._slow_threads = futures.ThreadPoolExecutor(THREADS // 2, "jaxinfer-slow-mask")
        self.pending: dict[Sequence, futures.Future[_Mask]] = {}
        self._slow: set[Sequence] = set()  # their last mask took too long, so nobody waits for the next
        self._late: set[Sequence] = set()

    def request(self, sequence: Sequence, tokens: list[int], drafts: list[int], seconds: float) -> None:
        """Begin the mask that follows the drawn `tokens`, and those that follow as many `drafts` as `seconds` allow."""
        constraint, slow = sequence.request.constraint, sequence in self._slow
        assert constraint
        job = constraint, self._vocab_size, tokens, [] if slow else drafts, time.monotonic() + seconds
        self.pending[sequence] = (self._slow_threads if slow else self._quick_threads).submit(_next_masks, *job)

    def wait(self, sequences: list[Sequence], patience: float, for_slow: bool) -> None:
        awaited = [self.pending[sequence] for sequence in sequences if for_slow or sequence not in self._slow]
        futures.wait(awaited, patience + SECONDS_A_MASK * len(awaited))

    def take(self, sequence: Sequence, slow_from: float) -> list[np.ndarray] | None:
        """None if it is late. Raises what the constraint raised."""
        if not self.pending[sequence].done():
            self._late.add(sequence)
            return None
        mask = self.pending[sequence].result()
        if mask.seconds > slow_from:
            self._slow.add(sequence)
        else:
            self._slow.discard(sequence)
        return mask.bits

    def still_late(self) -> set[Sequence]:
        self._late = {sequence for sequence in self._late if not self.pending[sequence].done()}
        return self._late

    def wait_for_a_late_one(self) -> None:
        futures.wait([self.pending[sequence] for sequence in self._late], IDLE_SECONDS, futures.FIRST_COMPLETED)

    def forget(self, sequence: Sequence) -> None:
        if future := self.pending.pop(sequence, None):
            future.cancel()
            self._slow.discard(sequence)
            self._late.discard(sequence)

    def close(self) -> None:
        for threads in (self._quick_threads, self._slow_threads):
            threads.shutdown(wait=False, cancel_futures=True)


def full_mask(vocab_size: int, *shape: int) -> np.ndarray:
    """Masks that forbid nothing."""
    return np.full((*shape, -(-vocab_size // 32)), -1, np.int32)


def _next_masks(constraint: Constraint, vocab_size: int, tokens: list[int], drafts: list[int], until: float) -> _Mask:
    started = time.thread_time()
    for token in tokens:
        constraint.advance(token)
    masks = [full_mask(vocab_size)]
    constraint.fill_mask(masks[0])
    seconds, scout = time.thread_time() - started, None
    for draft in drafts:
        if not masks[-1][draft // 32] >> draft % 32 & 1 or time.monotonic() > until:
            break
        scout = scout or constraint.copy()
        scout.advance(draft)
        scout.fill_mask(bits := full_mask(vocab_size))
        if not bits.any():  # the constraint itself must get there, to tell why
            break
        masks.append(bits)
    return _Mask(masks, seconds)
