"""The real TPU and CUDA compilers, at full size. This shows what they build, not how fast it runs."""

import re

import pytest

from benchmarks.sampler import compile_for
from tests.sampling.batch import sorted_lengths

ROWS, VOCAB = 256, 151_936


@pytest.mark.compile
@pytest.mark.parametrize("target", ["v6e-1", "h100"])
def test_the_sampler_compiles_without_sorting_the_vocabulary_or_copying_its_state(target):
    compiled = compile_for(target, ROWS, VOCAB)
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert max(sorted_lengths(text)) < VOCAB / 16
    assert not re.search(rf"s32\[{ROWS},({2 * VOCAB}|32768)\]\S* (copy|reshape)\(", text)
    assert memory.temp_size_in_bytes < 6 * ROWS * VOCAB * 4
