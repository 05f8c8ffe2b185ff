"""Which prefix a step's sequences are found to share."""

import numpy as np
import pytest

from jaxinfer.kernels.attention.layout import Layout
from jaxinfer.kernels.attention.prefix import shared_prefix
from tests.kernels.interpreters import jit

CASES = {  # each sequence's pages of 4, cached tokens and new tokens; and the length that each is found to share
    "none": ([([1, 2, 3, 4], 14, 1), ([5, 6, 7, 8], 14, 1), ([9, 0, 0, 0], 2, 1)], [0, 0, 0]),
    "a_stranger_first": ([([9, 8, 7, 6], 14, 1), ([1, 2, 3, 4], 14, 1), ([1, 2, 5, 0], 9, 1)], [0, 8, 8]),
    "stale_pages_match": ([([1, 2, 3, 4], 14, 1), ([1, 2, 3, 4], 8, 1), ([0, 0, 0, 0], 0, 0)], [8, 8, 0]),
    "longer_for_fewer": ([([1, 2, 3, 4], 14, 1), ([1, 2, 3, 5], 14, 1), ([1, 6, 0, 0], 5, 1)], [12, 12, 0]),
    "shorter_for_more": ([([1, 2, 3, 4], 14, 1), ([1, 2, 3, 5], 14, 1), ([1, 2, 6, 0], 9, 1)], [8, 8, 8]),
    "a_long_chunk": ([([1, 2, 3, 4], 8, 5), ([1, 2, 5, 0], 9, 1), ([1, 2, 6, 0], 9, 1)], [0, 8, 8]),
    "too_little": ([([1, 2, 3, 4], 14, 1), ([1, 5, 0, 0], 5, 1), ([0, 0, 0, 0], 0, 0)], [0, 0, 0]),
}
find = jit(lambda layout: shared_prefix(layout, page_size=4, longest_chunk=2, fewest_tokens=2, least_gain=8))


@pytest.mark.parametrize(("sequences", "expected"), CASES.values(), ids=CASES)
def test_the_prefix_is_the_one_that_saves_the_most_reading(sequences, expected):
    pages, cached, new = map(np.int32, zip(*sequences, strict=True))
    unused = np.zeros(8, np.int32)
    prefix = find(Layout(unused, unused, np.cumsum([0, *new]), cached + new, pages, np.int32([3])))
    assert prefix.by_sequence.tolist() == expected and prefix.length == max(expected)
    assert expected[prefix.leader] == max(expected)
