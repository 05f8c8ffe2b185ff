"""Decides what each step computes on one data rank: admit, chunk, preempt. It counts tokens, and is deterministic."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxinfer.cache.manager import CacheManager
from jaxinfer.engine.adapters.slots import AdapterSlots
from jaxinfer.engine.fairness import FairQueue
from jaxinfer.engine.sequence import Sequence

MOST_OVERTAKERS = 8  # waiting clients that are looked at, in one step, for a short prompt


class Chunk(NamedTuple):
    """The tokens of `sequence` from `start` to `end`, which the host knows."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # the chunk reaches the sequence's end, so the next token is drawn


@dataclass
class Work:
    """One data rank's part of a step. The decodes' tokens come first, and then the prefills'."""

    tokens: int = 0
    decodes: dict[Sequence, int] = field(default_factory=dict)  # with how many tokens: the newest, and its drafts
    prefills: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: dict[Sequence, int] = field(default_factory=dict)  # with the slot that each had

    def placed_prefills(self) -> list[tuple[Chunk, int]]:
        """Each with the row of its first token."""
        placed, row = [], self.tokens
        for chunk in reversed(self.prefills):
            row -= chunk.end - chunk.start
            placed.append((chunk, row))
        return placed[::-1]


class Appeal(NamedTuple):
    """Of a rank to a new sequence. It is higher where that would start sooner."""

    has_slot: bool
    displaces: bool  # it may take a running sequence's slot
    spare_slots: int  # after those that wait; at most 1
    spare_tokens: int  # of the cache, likewise


class Scheduler:
    """Running sequences decode first, and prompts get the tokens that are left, in the order of the `FairQueue`.

    A preempted sequence gives up all that it holds. Later it is admitted again, and its tokens so far are its prompt.
    """

    def __init__(self, cache: CacheManager, max_step_tokens: int, adapters: AdapterSlots | None = None) -> None:
        self._adapters = adapters or AdapterSlots(0)
        self.cache, self.queue = cache, FairQueue()
        self.running: dict[Sequence, None] = {}
        self._max_step_tokens = max_step_tokens

    def add(self, sequence: Sequence) -> None:
        self.queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take back all that a finished or cancelled sequence holds."""
        if sequence in self.running:
            del self.running[sequence]
            self._release(sequence)
        elif sequence not in self.queue.waiting:  # it was cancelled before it was added
            return
        self.queue.remove(sequence)

    @property
    def sequences(self) -> int:
        return len(self.running) + len(self.queue.waiting)

    def appeal(self, sequence: Sequence) -> Appeal:
        spare_slots = self.cache.free_slots - len(self.queue.waiting)
        next_in_line = not self.queue.has_client_waiting(sequence)
        displaces = spare_slots < 1 and next_in_line and self.queue.may_displace_any(sequence)
        spare_tokens = self.cache.free_tokens - self.queue.waiting_tokens
        return Appeal(spare_slots > 0, displaces, min(spare_slots, 1), spare_tokens)

    def decoding(self, paused: Container[Sequence]) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.decoding and sequence not in paused]

    def schedule(self, paused: Container[Sequence], drafts: Mapping[Sequence, int]) -> Work:
        """The next step's work. The `paused` sequences keep their memory, and get no tokens.

        `drafts` are the most that each decode checks. They must fit in the step.
        """
        work = Work()
        unread = self._schedule_decodes(work, paused, drafts)
        if unread or self.queue.waiting:
            self._schedule_prefills(work, unread)
        self._adapters.end_turn(self)
        return work

    def _schedule_decodes(
        self, work: Work, paused: Container[Sequence], drafts: Mapping[Sequence, int]
    ) -> list[Sequence]:
        """Returns the running sequences whose prompts are not yet read."""
        decodes, unread = work.decodes, []
        for sequence in list(self.running):
            if sequence in paused:
                continue
            if not sequence.decoding:
                if sequence.computed < sequence.length:
                    unread.append(sequence)
            elif (room := sequence.max_length - sequence.length) > 0:
                count = min(1 + drafts[sequence], room) if sequence in drafts else 1
                end = sequence.computed + count
                if end <= sequence.memory.capacity or self._grow(work, sequence, end):
                    sequence.computed, sequence.length = end, end + 1
                    decodes[sequence] = count
        work.tokens = sum(decodes.values())
        return unread

    def _grow(self, work: Work, sequence: Sequence, end: int) -> bool:
        """Where a decode starts depends on the step in flight, so only what the host has seen is certain."""
        seen = len(sequence.tokens)
        self.cache.commit(sequence.memory, min(sequence.computed, seen))
        return self._reserve(work, sequence, seen - 1, end)

    def _schedule_prefills(self, work: Work, unread: list[Sequence]) -> None:
        """Merges the prompts that are begun with those that wait. Once one finds no room, none is admitted past it."""
        precedence, admitting = self.queue.precedence, True
        while self._budget(work) or not work.prefills:  # with no tokens left, a newcomer may still displace a decode
            unread = [sequence for sequence in unread if sequence in self.running]
            candidates = unread + self.queue.first_in_line() * admitting
            if not candidates:
                return
            sequence = min(candidates, key=precedence)
            if sequence in unread:
                unread.remove(sequence)
                if admitting and sequence.length - sequence.computed > self._budget(work):
                    self._let_short_prompts_pass(work, sequence)
                admitting &= self._continue(work, sequence)
            else:
                admitting = self._admit(work, sequence)

    def _let_short_prompts_pass(self, work: Work, long: Sequence) -> None:
        """A prompt that needs many steps leaves up to half of each to its equals that can be read at once."""
        standing = self.queue.precedence(long)
        for sequence in self.queue.first_in_line(MOST_OVERTAKERS):
            theirs = self.queue.precedence(sequence)
            if sequence.client is long.client or theirs.tier != standing.tier or theirs.load > standing.load:
                continue
            if sequence not in work.preempted:
                uncached = sequence.length - self.cache.match(sequence.memory, sequence.reusable_tokens)
                if uncached <= self._budget(work) - self._max_step_tokens // 2:
                    self._admit(work, sequence)

    def _continue(self, work: Work, sequence: Sequence) -> bool:
        if sequence not in self.running or not self._budget(work):
            return False
        end = self._chunk_end(work, sequence)
        if end == sequence.computed or not self._reserve(work, sequence, sequence.computed, end):
            return False
        self._add_chunk(work, sequence, end)
        return True

    def _admit(self, work: Work, sequence: Sequence) -> bool:
        if sequence in work.preempted:  # its newest tokens may still be in flight
            return False
        if self.cache.awaits_snapshot(sequence.memory, sequence.reusable_tokens):
            return False
        if sequence.adapter and not self._adapters.admits(sequence.adapter, self):
            return False
        if work.prefills and any(len(run) > self._budget(work) for run in sequence.indivisible):
            return False  # the next step may have room, with no one displaced
        while (end := self._try_to_start(work, sequence)) is None:
            victim = self._next_victim(work) if self.queue.may_displace_any(sequence) else None
            if victim is None or not self.queue.may_displace(sequence, victim):
                return False
            self._preempt(work, victim)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if sequence.adapter:
            sequence.adapter_slot = self._adapters.acquire(sequence.adapter)
        self.queue.start(sequence)
        self.running[sequence] = None
        work.admitted.append(sequence)
        self._add_chunk(work, sequence, end)
        return True

    def _try_to_start(self, work: Work, sequence: Sequence) -> int | None:
        """Returns the end of its first chunk, if there is room."""
        if not self.cache.free_slots or not self._budget(work):
            return None
        sequence.computed = self.cache.match(sequence.memory, sequence.reusable_tokens)
        end = self._chunk_end(work, sequence)
        if end == sequence.computed:
            return None
        return end if self.cache.reserve(sequence.memory, sequence.computed, end, sequence.length) else None

    def _chunk_end(self, work: Work, sequence: Sequence) -> int:
        most = sequence.chunk_end(self._budget(work))
        return self.cache.chunk_end(sequence.memory, sequence.computed, most, sequence.length)

    def _add_chunk(self, work: Work, sequence: Sequence, end: int) -> None:
        samples = end == sequence.length and sequence.max_tokens > 0
        work.prefills.append(Chunk(sequence, sequence.computed, end, samples))
        work.tokens += end - sequence.computed
        self.cache.snapshot(sequence.memory, end, sequence.length)
        sequence.computed, sequence.length, sequence.decoding = end, sequence.length + samples, samples
        self.cache.commit(sequence.memory, end)

    def _reserve(self, work: Work, sequence: Sequence, start: int, end: int) -> bool:
        """Room for a running sequence, taken if need be from those junior to it. If it gets none, it waits a step."""
        while not self.cache.reserve(sequence.memory, start, end, end):
            victim = self._next_victim(work)
            if victim is None or self.queue.seniority(victim) <= self.queue.seniority(sequence):
                return False
            self._preempt(work, victim)
        return True

    def _next_victim(self, work: Work) -> Sequence | None:
        """A scheduled prefill must run, since others may already share its pages."""
        protected = {chunk.sequence for chunk in work.prefills}
        return max(self.running.keys() - protected, key=self.queue.seniority, default=None)

    def _preempt(self, work: Work, sequence: Sequence) -> None:
        if count := work.decodes.pop(sequence, 0):
            sequence.roll_back(count)
            work.tokens -= count
        sequence.decoding = False
        work.preempted[sequence] = sequence.memory.slot
        del self.running[sequence]
        self._release(sequence)
        self.queue.put_back(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Its last pages may have been confirmed since it last grew. Its newest token may never be computed."""
        self.cache.commit(sequence.memory, min(sequence.computed, len(sequence.tokens) - 1))
        self.cache.release(sequence.memory)
        if sequence.adapter:
            self._adapters.release(sequence.adapter)

    def _budget(self, work: Work) -> int:
        return self._max_step_tokens - work.tokens
