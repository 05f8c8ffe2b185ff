"""One step on its way through the devices: launched, then sampled, then read back."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxinfer.engine.inputs import pack
from jaxinfer.engine.request import Logprobs
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Chunk
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.sizes import SCORE_ROWS, bucket_for
from jaxinfer.sampling import Sampled


class Flight:
    """Making one launches the forward pass. `ranks` has each data rank's chunks; all ranks share one bucket."""

    def __init__(self, runner: Runner, ranks: list[list[Chunk]], admitted: list[Sequence]) -> None:
        self._runner, self._ranks, self._sizes = runner, ranks, runner.step.sizes
        self._scores: list[tuple[Sequence, int, Any]] = []  # with the number of rows, and the device's answer
        self._sampled: Sampled | None = None
        self.scored: list[Sequence] = []  # those that end with this step and draw no token

        for sequence in admitted:
            self._admit(sequence)
        totals, prefills_by_rank, self._drawing, last_rows = zip(*map(_survey, ranks), strict=True)
        prefills = [prefill for own in prefills_by_rank for prefill in own]
        self.tokens, self.rows = sum(totals), sum(map(len, last_rows))
        self.prompt_tokens = sum(min(c.end, c.sequence.prompt_length) - c.start for c, _ in prefills)

        vision = runner.step.blueprint.config.vision
        for chunk, offset in prefills if vision else ():
            self._splice(chunk, offset, vision.tokens)  # type: ignore[union-attr]
        bucket = bucket_for(max(totals), self._sizes.token_buckets)
        packed = pack(ranks, bucket, self._sizes, vision.tokens if vision else 0)
        if any(chunk.sequence.traced is not None for chunk, _ in prefills):
            self._trace(packed, bucket, prefills)
        else:
            runner.forward(packed)
        for chunk, offset in prefills:
            self._score(chunk, offset)

        self._width = bucket_for(max(map(len, last_rows)), self._sizes.row_buckets)
        if self.rows:
            runner.head(self._padded(last_rows, 0))

    def sample(self, fail: Callable[[Sequence, Exception], None]) -> None:
        """Launch the sampler. This waits for the step before, since a constraint's mask depends on its token."""
        if not self.rows:
            return
        mask = None
        for row, sequence in self._by_row():
            if (constraint := sequence.request.constraint) and not sequence.done:
                mask = self._runner.full_mask(len(self._ranks) * self._width) if mask is None else mask
                try:
                    constraint.fill_mask(mask[row])
                except Exception as error:
                    fail(sequence, error)
        slots = [[-1 if sequence.done else sequence.slot for sequence in own] for own in self._drawing]
        self._sampled = self._runner.sample(self._padded(slots, -1), mask)

    def land(self) -> Iterator[tuple[Sequence, int, int, Logprobs | None]]:
        """Wait for the step. Yields the token, the sampler's status and the logprobs of each sequence still wanted."""
        for sequence, count, result in self._scores:
            if sequence.prompt_logprobs is not None:
                columns = [np.asarray(part)[sequence.rank * SCORE_ROWS :][:count] for part in result]
                sequence.prompt_logprobs += [_logprobs(sequence, *row) for row in zip(*columns, strict=True)]
        if self._sampled is None:
            return
        tokens, statuses = np.asarray(self._sampled.token).tolist(), np.asarray(self._sampled.status).tolist()
        reported = None
        for row, sequence in self._by_row():
            logprobs = None
            if sequence.request.params.logprobs is not None:
                reported = reported or jax.device_get(self._sampled[2:])
                logprobs = _logprobs(sequence, *(part[row] for part in reported))
            if not sequence.done:
                yield sequence, tokens[row], statuses[row], logprobs

    def _by_row(self) -> Iterator[tuple[int, Sequence]]:
        """The sequences that draw a token, with their rows of the sampler."""
        return chain.from_iterable(enumerate(own, rank * self._width) for rank, own in enumerate(self._drawing))

    def _padded(self, ranks: Iterable[list], filler: int) -> np.ndarray:
        """An input with a value for each row of the sampler."""
        return np.array([own + [filler] * (self._width - len(own)) for own in ranks], np.int32).ravel()

    def _admit(self, sequence: Sequence) -> None:
        slot = self._on_rank(sequence, [sequence.slot], self._sizes.max_num_seqs)  # other ranks write to the spare
        if sequence.settings is not None:
            self._runner.admit(slot, np.array(sequence.tokens, np.int32), *jax.tree.leaves(sequence.settings))
            sequence.settings = None
        if self._sizes.page_size <= sequence.computed:  # some of its pages may have come from the prefix cache
            self._runner.set_pages(slot, np.array(sequence.pages, np.int32))

    def _splice(self, chunk: Chunk, offset: int, image_tokens: int) -> None:
        for image in chunk.sequence.request.images:
            positions = np.arange(max(chunk.start, image.start), min(chunk.end, image.start + image_tokens))
            if len(positions):
                sources = np.full(self._sizes.max_step_tokens, -1)
                sources[positions + offset] = positions - image.start
                digest = np.frombuffer(image.digest, np.uint8)
                self._runner.splice(digest, image.pixels, self._on_rank(chunk.sequence, sources, -1))

    def _trace(self, packed: np.ndarray, bucket: int, prefills: list[tuple[Chunk, int]]) -> None:
        seen = jax.device_get(self._runner.trace(packed))
        for (sequence, _, end, _), offset in prefills:
            if sequence.traced is not None:
                positions = np.arange(sequence.unscored.start, end)  # a preempted sequence repeats earlier ones
                sequence.unscored = sequence.unscored[len(positions) :]
                sequence.traced.append(jax.tree.map(itemgetter(sequence.rank * bucket + offset + positions), seen))

    def _score(self, chunk: Chunk, offset: int) -> None:
        sequence = chunk.sequence
        while positions := sequence.unscored[: max(0, min(SCORE_ROWS, chunk.end - sequence.unscored.start))]:
            sequence.unscored = sequence.unscored[len(positions) :]
            padded = np.resize(positions, SCORE_ROWS)
            rows = self._on_rank(sequence, padded + offset, 0)
            if sequence.logits is not None:
                logits = np.asarray(self._runner.logits(rows))
                sequence.logits.append(logits[sequence.rank * SCORE_ROWS :][: len(positions)])
            else:
                targets = self._on_rank(sequence, [sequence.tokens[position + 1] for position in padded], 0)
                self._scores.append((sequence, len(positions), self._runner.score(rows, targets)))
        if not sequence.limit and chunk.end == sequence.length:
            self.scored.append(sequence)

    def _on_rank(self, sequence: Sequence, values: Any, elsewhere: int) -> np.ndarray:
        """An input that holds `values` on the sequence's data rank."""
        array = np.full((len(self._ranks), len(values)), elsewhere, np.int32)
        array[sequence.rank] = values
        return array.ravel()


def _survey(chunks: list[Chunk]) -> tuple[int, list[tuple[Chunk, int]], list[Sequence], list[int]]:
    """One rank's number of tokens, its chunks of prompts, the sequences that draw, and the rows they draw from.

    With a chunk comes the offset that turns its positions into rows of the step.
    """
    rows, prefills, drawing, last_rows = 0, [], [], []
    for sequence, start, end, samples in chunks:
        rows += end - start
        if start < sequence.prompt_length:
            prefills.append((Chunk(sequence, start, end, samples), rows - end))
        if samples:
            drawing.append(sequence)
            last_rows.append(rows - 1)
    return rows, prefills, drawing, last_rows


def _logprobs(sequence: Sequence, logprob: np.ndarray, ids: np.ndarray, values: np.ndarray) -> Logprobs:
    count = sequence.request.params.logprobs or 0
    return Logprobs(float(logprob), tuple(zip(ids[:count].tolist(), values[:count].tolist(), strict=True)))
