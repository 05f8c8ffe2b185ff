"""One vector for a whole prompt: its pooled final states, or the logprobs of a few tokens after it."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.engine.request import MAX_LABELS, Pooling
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Chunk
from jaxinfer.engine.sequence import Sequence


class _Span(NamedTuple):
    """The rows of the last forward pass that one sequence pools."""

    sequence: Sequence
    pooling: Pooling
    rows: range


class Pooled(NamedTuple):
    """Sums or logprobs on their way from the device."""

    spans: list[_Span]
    result: jax.Array  # each data rank's part has a row for each span, and means something for the rank's own
    ranks: int

    def collect(self) -> list[Sequence]:
        """Add them to their sequences' vectors. Returns the sequences for which they are not numbers."""
        by_rank, failed = np.split(np.asarray(self.result), self.ranks), []
        for place, (sequence, (positions, labels), _) in enumerate(self.spans):
            row = by_rank[sequence.rank][place]
            share = row[: len(labels)].copy() if labels else row / len(positions)
            sequence.pooled = share if sequence.pooled is None else sequence.pooled + share
            if not np.isfinite(share).all():
                failed.append(sequence)
        return failed


def launch_pooling(runner: Runner, chunks: Iterable[tuple[Chunk, int]]) -> list[Pooled]:
    """For chunks of the last forward pass, each with its first row. All the sequences of a step share the launches."""
    of_states: list[_Span] = []
    of_labels: list[_Span] = []
    for (sequence, start, end, _), first_row in chunks:
        pooling, remaining = sequence.request.pooling, sequence.positions_to_score
        if pooling and (positions := range(remaining.start, min(remaining.stop, end))):
            sequence.positions_to_score = remaining[len(positions) :]  # a preemption must not count them twice
            rows = range(first_row + positions.start - start, first_row + positions.stop - start)
            (of_labels if pooling.labels else of_states).append(_Span(sequence, pooling, rows))
    width = runner.programs.sizes.score_rows
    return [
        launch(runner, spans[first : first + width])
        for launch, spans in ((_sum_states, of_states), (_score_labels, of_labels))
        for first in range(0, len(spans), width)
    ]


def _sum_states(runner: Runner, spans: list[_Span]) -> Pooled:
    sizes = runner.programs.sizes
    no_segment = sizes.score_rows
    segments = np.full((runner.ranks, sizes.max_step_tokens), no_segment, np.int32)
    for place, (sequence, _, rows) in enumerate(spans):
        segments[sequence.rank, rows.start : rows.stop] = place
    return Pooled(spans, runner.pool(segments.ravel()), runner.ranks)


def _score_labels(runner: Runner, spans: list[_Span]) -> Pooled:
    hidden_rows = np.zeros((runner.ranks, runner.programs.sizes.score_rows), np.int32)
    labels = np.zeros((*hidden_rows.shape, MAX_LABELS), np.int32)
    for place, (sequence, pooling, rows) in enumerate(spans):
        hidden_rows[sequence.rank, place] = rows[0]
        labels[sequence.rank, place, : len(pooling.labels)] = pooling.labels
    return Pooled(spans, runner.score_labels(hidden_rows.ravel(), labels.reshape(-1, MAX_LABELS)), runner.ranks)
