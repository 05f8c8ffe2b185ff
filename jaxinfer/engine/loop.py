"""The engine's step: schedule, launch, record. The host stays one step ahead of the devices."""

import time
from dataclasses import dataclass, replace
from functools import partial

from jaxinfer.engine.flight import Flight
from jaxinfer.engine.request import FinishReason, Logprobs, Update
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.errors import EngineError, InvalidRequest
from jaxinfer.parallel.mesh import DATA
from jaxinfer.sampling import NAN, OK

_update = partial(tuple.__new__, Update)  # half the cost of `Update(...)`, which runs Python code


@dataclass
class Stats:
    """Totals since start-up, then three gauges. A step's time is shared out by its prompt and other tokens."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    generated_tokens: int = 0
    decode_seconds: float = 0.0
    steps: int = 0
    step_rows: int = 0
    running: int = 0
    waiting: int = 0
    cache_use: float = 0.0


class Loop:
    """Only one thread may use it, except for `stats`."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self.runner = runner
        sizes = runner.step.sizes
        self.schedulers = [
            Scheduler(sizes.pages, sizes.page_size, sizes.max_num_seqs, sizes.max_step_tokens, prefix_cache)
            for _ in range(runner.step.mesh.shape[DATA])
        ]
        self._flight: Flight | None = None
        self._totals = Stats()
        self._clock = 0.0

    @property
    def busy(self) -> bool:
        return self._flight is not None or any(each.running or each.waiting for each in self.schedulers)

    def add(self, sequence: Sequence) -> None:
        """It goes to the rank with most free cache among those with a free slot, or else to the shortest queue."""
        if sequence.done:  # cancelled before it got here
            return
        merits = [(min(each.spare_slots, 1), each.room) for each in self.schedulers]
        sequence.rank = merits.index(max(merits))
        self.schedulers[sequence.rank].add(sequence)

    def drop(self, sequence: Sequence) -> None:
        """End a sequence in silence. A token of its that is still in flight is thrown away."""
        if not sequence.done:
            sequence.done = True
            self.schedulers[sequence.rank].remove(sequence)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        if not sequence.done:
            self.drop(sequence)
            sequence.sink(Update(sequence.index, error=error))

    def abandon(self, error: Exception) -> None:
        self._flight = None
        for scheduler in self.schedulers:
            for sequence in [*scheduler.running, *scheduler.waiting]:
                self.fail(sequence, error)

    def step(self) -> None:
        previous, self._flight = self._flight, None
        if previous is None:
            self._clock = time.perf_counter()
        plans = [scheduler.schedule() for scheduler in self.schedulers]
        if any(chunks for chunks, _ in plans):
            admitted = [sequence for _, sequences in plans for sequence in sequences]
            self._flight = Flight(self.runner, [chunks for chunks, _ in plans], admitted)
        if previous is not None:
            self._record(previous)
        if self._flight is not None:
            self._flight.sample(self.fail)

    def stats(self) -> Stats:
        return replace(
            self._totals,
            running=sum(len(each.running) for each in self.schedulers),
            waiting=sum(len(each.waiting) for each in self.schedulers),
            cache_use=1 - sum(each.pool.available / each.pool.size for each in self.schedulers) / len(self.schedulers),
        )

    def _record(self, flight: Flight) -> None:
        totals = self._totals
        for sequence, token, status, logprobs in flight.land():
            if status == OK:
                totals.generated_tokens += 1
                self._accept(sequence, token, logprobs)
            elif status == NAN:
                self.fail(sequence, EngineError("the model gave logits that are not numbers for this request"))
            else:
                self.fail(sequence, InvalidRequest("logit_bias and the output constraint leave no token", "logit_bias"))
        for sequence in flight.scored:
            if not sequence.done:
                self._emit(sequence, None, None, "length")

        started, self._clock = self._clock, time.perf_counter()
        prompt_share = flight.prompt_tokens / flight.tokens
        totals.prompt_seconds += (self._clock - started) * prompt_share
        totals.decode_seconds += (self._clock - started) * (1 - prompt_share)
        totals.prompt_tokens += flight.prompt_tokens
        totals.steps += 1
        totals.step_rows += flight.rows

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        sequence.tokens.append(token)
        reason: FinishReason | None = None
        if token in sequence.stop_ids:
            reason = "stop"
        elif len(sequence.tokens) > sequence.last:
            reason = "length"
        elif sequence.request.constraint:
            try:
                sequence.request.constraint.advance(token)
            except Exception as error:
                return self.fail(sequence, error)
        self._emit(sequence, token, logprobs, reason)

    def _emit(self, sequence: Sequence, token: int | None, logprobs: Logprobs | None, end: FinishReason | None) -> None:
        if end:
            self.drop(sequence)
        scores, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        sequence.sink(_update((sequence.index, token, logprobs, end, sequence.cached_tokens, scores, None)))
