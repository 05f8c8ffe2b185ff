"""Every family against transformers, through the engine: chunked prefill, then cached decode."""

import numpy as np
import pytest

from jaxinfer.engine.request import Image
from tests.models.engines import TOLERANCE, assert_matches, load, score
from tests.reference import tiny

# Between them, these have every kind of layer and of padding. The other families are sharded in the slow tests.
SHARDED = ("llama_tied", "granite", "xverse_moe", "olmoe", "deepseek_v3", "gpt_oss")


def meshes():
    for name in tiny.NAMES:
        yield pytest.param(name, 1, 1)
        yield pytest.param(name, 2, 2, marks=() if name in SHARDED else pytest.mark.slow)
    for name, ep, tp in [("llama_tied", 1, 2), ("olmoe", 1, 3), ("gpt_oss", 4, 1), ("gpt_oss", 1, 4)]:
        yield pytest.param(name, ep, tp, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "ep", "tp"), list(meshes()))
def test_family_matches_transformers(name, ep, tp):
    assert_matches(tiny.checkpoint(name), tiny.expected(name), ep, tp)


@pytest.mark.parametrize("tp", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_yi_vl_reads_an_image_as_transformers_does(tp):
    expected = tiny.expected_with_image()
    with load(tiny.checkpoint("yi_vl"), tp=tp) as engine:
        scores = score(engine, expected.prompt, (Image(expected.start, expected.pixels),))
    logprobs = expected.logits - np.log(np.exp(expected.logits).sum(axis=1, keepdims=True))
    after = np.arange(expected.start + len(expected.embeddings), len(expected.prompt))
    wanted = logprobs[after - 1, np.array(expected.prompt)[after]]
    np.testing.assert_allclose(scores[after - 1], wanted, atol=TOLERANCE, rtol=0)
