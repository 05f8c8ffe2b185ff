"""The engine's step: schedule, launch, collect. The host stays one step ahead of the devices."""

import time
from dataclasses import dataclass, replace

import numpy as np
from jax.profiler import TraceAnnotation

from jaxinfer.cache.manager import CacheManager
from jaxinfer.engine.adapters.slots import Adapter, AdapterSlots, AdapterUse
from jaxinfer.engine.expert_load import ExpertLoad, LoadReader
from jaxinfer.engine.in_flight import InFlightStep
from jaxinfer.engine.masks import Masks
from jaxinfer.engine.ranks import choose_rank
from jaxinfer.engine.request import FinishReason, Logprobs, Update
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.slots import copy_state, hand_over_slots
from jaxinfer.engine.speculator import Speculator
from jaxinfer.errors import EngineError, InvalidRequest
from jaxinfer.sampling import NAN, OK

LEAST_PATIENCE, PATIENCE_ALONE = 0.002, 0.05  # seconds that a step waits for a mask
COSTLY_PERIOD = 32  # beside others, a sequence with a costly sampler joins one step in this many


@dataclass
class Stats:
    """Totals since start-up, then gauges. A step's time is shared out by its prompt and other tokens."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    generated_tokens: int = 0
    decode_seconds: float = 0.0
    steps: int = 0
    step_rows: int = 0
    checked_drafts: int = 0
    accepted_drafts: int = 0
    admitted_tokens: int = 0  # of prompts, whether they were cached or computed
    cached_tokens: int = 0
    preemptions: int = 0
    expert_load: ExpertLoad | None = None
    running: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    step_age: float = 0.0  # seconds that the step under way has taken so far
    page_size: int = 0
    pages: int = 0  # of all data ranks


class Loop:
    """Only one thread may use it, except for `stats` and `adapter_use`."""

    def __init__(self, runner: Runner, prefix_cache: bool, experts: LoadReader | None = None) -> None:
        self._experts = experts
        self.runner, sizes = runner, runner.programs.sizes
        self.schedulers = []
        self._adapters = AdapterSlots(sizes.adapter_slots)
        for _ in range(runner.ranks):
            cache = CacheManager(
                sizes.groups, sizes.blocks, sizes.page_size, sizes.max_num_seqs, prefix_cache, sizes.snapshot_rows
            )
            self.schedulers.append(Scheduler(cache, sizes.max_step_tokens, self._adapters))
        self._speculator = Speculator(sizes, [each.cache for each in self.schedulers]) if sizes.drafter else None
        self._masks = Masks(runner.programs.engine_config.model_config.vocab_size)
        self._unmasked: dict[Sequence, list[int]] = {}  # tokens just drawn, which their constraints have yet to see
        self._costly: set[Sequence] = set()
        self._in_flight: InFlightStep | None = None
        self._totals = Stats(page_size=sizes.page_size, pages=runner.ranks * sizes.kv_cache_tokens // sizes.page_size)
        self._turns = 0
        self._clock = self._step_seconds = 0.0

    @property
    def busy(self) -> bool:
        return self._in_flight is not None or any(each.running or each.queue.waiting for each in self.schedulers)

    def uses(self, adapter: Adapter) -> bool:
        return any(each.adapter is adapter for own in self.schedulers for each in (*own.running, *own.queue.waiting))

    def add(self, sequence: Sequence) -> None:
        if sequence.done:  # cancelled before it got here
            return
        if len(self.schedulers) > 1:
            sequence.rank = choose_rank(self.schedulers, sequence, self.runner.programs.sizes.max_num_seqs)
        self.schedulers[sequence.rank].add(sequence)
        if sequence.costly:
            self._costly.add(sequence)

    def drop(self, sequence: Sequence) -> None:
        """End a sequence in silence. Its tokens that are still in flight are thrown away."""
        if not sequence.done:
            sequence.done = True
            self.schedulers[sequence.rank].remove(sequence)
            self._masks.forget(sequence)
            self._costly.discard(sequence)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        if not sequence.done:
            self.drop(sequence)
            sequence.sink(Update(sequence.index, error=error))

    def abandon(self, error: Exception) -> None:
        self._in_flight = None
        for scheduler in self.schedulers:
            for sequence in [*scheduler.running, *scheduler.queue.waiting]:
                self.fail(sequence, error)
        self._masks.close()

    def step(self) -> None:
        """The sampler is launched last, since a constraint's mask depends on the token from the step before."""
        previous, self._in_flight = self._in_flight, None
        if previous is None:
            self._clock = time.perf_counter()
        with TraceAnnotation("schedule_and_launch"):
            self._in_flight = current = self._launch_forward()
        if self._speculator:
            self._speculator.note_launch(only_decodes=current is not None and current.only_decodes)
        if previous:
            if self._experts:
                self._experts.before_collection(last=current is None)
            with TraceAnnotation("collect"):
                self._collect(previous)
            self._request_masks(current)
        if current:
            with TraceAnnotation("launch_sampler"):
                current.launch_sampler(self._gather_masks(current))
        elif not previous:
            self._masks.wait_for_a_late_one()

    def stats(self) -> Stats:
        return replace(
            self._totals,
            expert_load=self._experts.load if self._experts else None,
            running=sum(len(each.running) for each in self.schedulers),
            waiting=sum(len(each.queue.waiting) for each in self.schedulers),
            cache_use=sum(each.cache.use for each in self.schedulers) / len(self.schedulers),
        )

    def adapter_use(self) -> AdapterUse:
        use = AdapterUse(self.runner.programs.sizes.adapter_slots, set(), set())
        for scheduler in self.schedulers:
            for names, sequences in (use.running, scheduler.running), (use.waiting, scheduler.queue.waiting):
                names.update(each.request.lora for each in list(sequences) if each.request.lora)  # a copy is atomic
        return use

    def _launch_forward(self) -> InFlightStep | None:
        paused = self._masks.still_late() | self._resting()
        drafts = self._speculator.allot([each.decoding(paused) for each in self.schedulers]) if self._speculator else {}
        ranks, new_pages, saves = [], [], []
        for rank, scheduler in enumerate(self.schedulers):
            work, updates = scheduler.schedule(paused, drafts), scheduler.cache.table_updates()
            if work.admitted or work.preempted:
                hand_over_slots(self.runner, rank, work, updates)
                self._totals.preemptions += len(work.preempted)
            for sequence in work.admitted:
                self._note_admission(sequence)
            ranks.append(work)
            new_pages.append(updates.entries)
            saves += [(rank, copy) for copy in updates.saves]
        for slot, adapter in self._adapters.take_loads().items():
            self.runner.load_adapter(np.array(slot, np.int32), *adapter.arrays)
        if not any(work.tokens for work in ranks):
            return None
        if self._speculator and (order := self._speculator.order(ranks, new_pages)):
            self.runner.draft(*order)
        step = InFlightStep(self.runner, ranks)
        step.launch_forward(new_pages)
        for rank, copy in saves:
            copy_state(self.runner, rank, copy)
        return step

    def _note_admission(self, sequence: Sequence) -> None:
        if sequence.start_time is None:
            sequence.start_time = time.monotonic()
            self._totals.admitted_tokens += sequence.prompt_length
            self._totals.cached_tokens += sequence.cached_tokens or 0
        if sequence.request.constraint and sequence.max_tokens and sequence not in self._masks.pending:
            self._masks.request(sequence, [], [], 0)
        if self._speculator:
            self._speculator.note_admission(sequence)

    def _resting(self) -> set[Sequence]:
        """Every row of a step waits for the longest list of sampler stages in it."""
        self._turns += 1
        if not self._costly or self._turns % COSTLY_PERIOD == 0:
            return set()
        running = [sequence for scheduler in self.schedulers for sequence in scheduler.running]
        others = [sequence for sequence in running if not sequence.costly]
        if not others:
            return set()
        costly = {sequence for sequence in running if sequence.costly and sequence.decoding}
        if all(sequence.request.background for sequence in others):  # no live request waits for a batch job
            return {sequence for sequence in costly if sequence.request.background}
        return costly

    @property
    def _patience(self) -> float:
        return max(LEAST_PATIENCE, self._step_seconds / 2)

    def _request_masks(self, step: InFlightStep | None) -> None:
        drafts = step.constrained_drafts() if step and self._unmasked else {}
        for sequence, tokens in self._unmasked.items():
            if not sequence.done:
                self._masks.request(sequence, tokens, drafts.get(sequence, []), self._patience / 2)
        self._unmasked.clear()

    def _gather_masks(self, step: InFlightStep) -> dict[Sequence, list[np.ndarray]]:
        """A sequence whose mask is late sits the step out."""
        if not self._masks.pending:
            return {}
        constrained = [sequence for _, sequence in step.drawing() if sequence in self._masks.pending]
        patience = self._patience
        alone = len(constrained) == 1 == sum(len(each.running) for each in self.schedulers)
        self._masks.wait(constrained, max(patience, PATIENCE_ALONE) if alone else patience, for_slow=alone)
        masks = {}
        for sequence in constrained:
            try:
                own = self._masks.take(sequence, slow_from=patience)
            except Exception as error:
                self.fail(sequence, error)
                continue
            if own is None:
                step.withdraw(sequence)
            else:
                masks[sequence] = own
        return masks

    def _collect(self, step: InFlightStep) -> None:
        totals = self._totals
        for sequence, token, status, logprobs in step.collect():
            if status == OK:
                totals.generated_tokens += 1
                self._accept(sequence, token, logprobs)
            elif status == NAN:
                self.fail(sequence, EngineError("the model gave logits that are not numbers for this request"))
            else:
                self.fail(sequence, InvalidRequest("logit_bias and the output constraint leave no token", "logit_bias"))
        for sequence in step.scored:
            if not sequence.done:
                self._emit(sequence, None, None, "length")
        self._count(step)
        if self._speculator:
            self._speculator.note_collection(self._step_seconds, step.checked)
            for sequence, drafts in step.guesses():
                sequence.drafts.expected = drafts

    def _count(self, step: InFlightStep) -> None:
        totals = self._totals
        started, self._clock = self._clock, time.perf_counter()
        self._step_seconds = self._clock - started
        prompt_share = step.prompt_tokens / step.tokens
        totals.prompt_seconds += self._step_seconds * prompt_share
        totals.decode_seconds += self._step_seconds * (1 - prompt_share)
        totals.prompt_tokens += step.prompt_tokens
        totals.steps += 1
        totals.step_rows += step.rows
        totals.checked_drafts += step.checked_drafts
        totals.accepted_drafts += step.accepted_drafts

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        sequence.tokens.append(token)
        if self._speculator:
            sequence.drafts.observe(token)
        reason: FinishReason | None = None
        if token in sequence.stop_ids:
            reason = "stop"
        elif len(sequence.tokens) == sequence.max_length:
            reason = "length"
        elif sequence.constrained:
            self._unmasked.setdefault(sequence, []).append(token)
        self._emit(sequence, token, logprobs, reason)

    def _emit(self, sequence: Sequence, token: int | None, logprobs: Logprobs | None, end: FinishReason | None) -> None:
        if end:
            self.drop(sequence)
        scores, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        cached = sequence.cached_tokens or 0
        drafts = sequence.drafts.counts if self._speculator else None
        pooled, started = sequence.pooled, sequence.start_time
        sequence.sink(Update(sequence.index, token, logprobs, end, cached, scores, None, drafts, pooled, started))
