"""Decides what each step computes: admit, chunk, preempt, free. Plain Python, and deterministic."""

from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from jaxinfer.engine.pages import PagePool
from jaxinfer.engine.sequence import Sequence


class Chunk(NamedTuple):
    """The tokens of `sequence` from `start` to `end`. Decode is a chunk of one."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # the chunk reaches the sequence's end, so the next token is drawn


_chunk = partial(tuple.__new__, Chunk)  # half the cost of `Chunk(...)`, which runs Python code


class Scheduler:
    """Serves in order of arrival. When pages run out, the newest sequence gives its own up and computes them again.

    Scheduling runs a step ahead of the device, and every scheduled step does run, in order. So pages and slots may
    change hands while a step is in flight, and a page may be shared from the moment its tokens are scheduled.
    """

    def __init__(self, pages: int, page_size: int, max_seqs: int, max_tokens: int, prefix_cache: bool = True) -> None:
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, int] = OrderedDict()  # with the pages that each will need
        self._page_size, self._max_tokens, self._prefix_cache = page_size, max_tokens, prefix_cache
        self._max_seqs = max_seqs
        self._slots = list(reversed(range(max_seqs)))
        self._wanted = 0  # the sum over `waiting`

    @property
    def room(self) -> int:
        """The pages that would be left if every waiting sequence were admitted."""
        return self.pool.available - self._wanted

    @property
    def spare_slots(self) -> int:
        """Negative if sequences are waiting for one."""
        return self._max_seqs - len(self.running) - len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = -(-sequence.length // self._page_size)
        self._wanted += self.waiting[sequence]

    def remove(self, sequence: Sequence) -> None:
        """Take back all that a finished or cancelled sequence holds."""
        if sequence in self.waiting:
            self._wanted -= self.waiting.pop(sequence)
        elif sequence.slot is not None:  # or else it was cancelled before it was added
            self.running.remove(sequence)
            self.pool.release(sequence.pages)
        if sequence.slot is not None:
            self._slots.append(sequence.slot)

    def schedule(self) -> tuple[list[Chunk], list[Sequence]]:
        """The next step's chunks, and the sequences among them that have just been admitted."""
        chunks: list[Chunk] = []
        admitted: list[Sequence] = []
        budget, running, page_size = self._max_tokens, len(self.running), self._page_size
        # Only the newest sequence can be in mid-prefill, so no decode waits behind a prefill.
        for sequence in self.running:  # preemption shortens the list from its end
            start = sequence.computed
            if not budget or start >= sequence.last:
                continue
            if start % page_size and start >= len(sequence.tokens):  # decode within a page, kept short
                sequence.computed, sequence.length = start + 1, start + 2
                chunks.append(_chunk((sequence, start, start + 1, True)))
                budget -= 1
            elif self._make_room(sequence):
                budget -= self._extend(sequence, budget, chunks)
        preempted = len(self.running) < running
        while budget and self.waiting and not preempted and self._admit(sequence := next(iter(self.waiting))):
            admitted.append(sequence)
            budget -= self._extend(sequence, budget, chunks)
        return chunks, admitted

    def _extend(self, sequence: Sequence, budget: int, chunks: list[Chunk]) -> int:
        start = sequence.computed
        end = sequence.computed = min(sequence.length, start + budget)
        samples = end == sequence.length and sequence.limit > 0
        sequence.length += samples
        chunks.append(Chunk(sequence, start, end, samples))
        # A page whose last token is still on the device waits for the next step.
        while self._prefix_cache and (sequence.published + 1) * self._page_size <= min(end, len(sequence.tokens)):
            self.pool.publish(sequence.pages[sequence.published], sequence.key(sequence.published))
            sequence.published += 1
        return end - start

    def _make_room(self, sequence: Sequence) -> bool:
        """See that `sequence` has a page for its next token. False if it was itself preempted."""
        if sequence.length <= len(sequence.pages) * self._page_size:
            return True
        while not (grant := self.pool.acquire(1)):
            newest = self.running.pop()
            self.pool.release(newest.pages)
            self.add(newest)  # it keeps its slot, and so its sampler state
            self.waiting.move_to_end(newest, last=False)
            if newest is sequence:
                return False
        sequence.pages += grant[0]
        return True

    def _admit(self, sequence: Sequence) -> bool:
        if sequence.slot is None and not self._slots:
            return False
        reusable = sequence.reusable // self._page_size if self._prefix_cache else 0
        grant = self.pool.acquire(self.waiting[sequence], map(sequence.key, range(reusable)))
        if grant is None:
            return False
        sequence.pages, sequence.published = grant
        sequence.computed = sequence.published * self._page_size
        if sequence.slot is None:
            sequence.slot, sequence.cached_tokens = self._slots.pop(), sequence.computed
        self._wanted -= self.waiting.pop(sequence)
        self.running.append(sequence)
        return True
