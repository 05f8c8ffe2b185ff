"""The logits of a prompt's own positions, for its logprobs and for `LLM.logits`."""

from typing import Any, NamedTuple

import numpy as np

from jaxinfer.engine.inputs import on_rank
from jaxinfer.engine.request import Logprobs
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Chunk
from jaxinfer.engine.sequence import Sequence


class Scores(NamedTuple):
    """Logprobs on their way from the device."""

    sequence: Sequence
    positions: range
    result: Any
    first_row: int

    def collect(self) -> bool:
        """Add them to the sequence's. False if they are not numbers."""
        sequence, rows = self.sequence, slice(self.first_row, self.first_row + len(self.positions))
        logprobs, top_ids, top_logprobs, places = (np.asarray(part)[rows] for part in self.result)
        if sequence.prompt_logprobs is not None:
            for row, position in enumerate(self.positions):
                target = sequence.tokens[position + 1]
                entry = logprobs_of(sequence, target, logprobs[row], top_ids[row], top_logprobs[row])
                sequence.prompt_logprobs.append(entry._replace(rank=int(places[row])))
        return not np.isnan(logprobs).any()


def launch_scores(runner: Runner, chunk: Chunk, first_row: int) -> list[Scores]:
    """For a chunk of the last forward pass, a few rows at a time. Raw logits are waited for, and kept, at once."""
    sequence, width, ranks = chunk.sequence, runner.programs.sizes.score_rows, runner.ranks
    launched = []
    while sequence.positions_to_score and sequence.positions_to_score.start < chunk.end:
        positions = sequence.positions_to_score[: min(width, chunk.end - sequence.positions_to_score.start)]
        sequence.positions_to_score = sequence.positions_to_score[len(positions) :]
        padded = np.resize(positions, width)
        rows = on_rank(sequence.rank, ranks, first_row + padded - chunk.start, 0)
        if sequence.logits is not None:
            logits = np.asarray(runner.logits(rows))
            sequence.logits.append(logits[sequence.rank * width :][: len(positions)])
        else:
            targets = on_rank(sequence.rank, ranks, [sequence.tokens[position + 1] for position in padded], 0)
            launched.append(Scores(sequence, positions, runner.score(rows, targets), sequence.rank * width))
    return launched


def logprobs_of(sequence: Sequence, token: int, logprob: np.ndarray, ids: np.ndarray, values: np.ndarray) -> Logprobs:
    """A token among the likeliest gets the very number that it has there. The device works the two out apart, and may
    round them differently, but evaluations compare them with `==` to tell whether an answer was greedy."""
    count = sequence.request.params.logprobs or 0
    top = tuple(zip(ids[:count].tolist(), values[:count].tolist(), strict=True))
    return Logprobs(dict(top).get(token, float(logprob)), top)
