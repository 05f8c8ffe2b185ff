import jax
import numpy as np
import pytest

from jaxinfer.speculation.lookup import NO_DRAFT
from jaxinfer.speculation.ngram import LONGEST_MATCH, SHORTEST_MATCH, NgramLookup


def naive(tokens, count):
    for size in range(LONGEST_MATCH, SHORTEST_MATCH - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[:count]
    return [NO_DRAFT] * count


@pytest.mark.parametrize("alphabet", [1, 2, 5])
def test_drafts_follow_the_latest_longest_match_and_ignore_what_lies_beyond_the_length(alphabet):
    rng = np.random.default_rng(alphabet)
    history, lengths = rng.integers(alphabet, size=(300, 40)), rng.integers(1, 41, size=300)
    drafts = jax.jit(NgramLookup(5).propose)(history, lengths)
    assert drafts.tolist() == [naive(row[:length].tolist(), 5) for row, length in zip(history, lengths, strict=True)]
