"""Every family against transformers, through the engine: chunked prefill, then cached decode."""

import numpy as np
import pytest

from jaxinfer.engine.request import Image
from tests.models.engines import TOLERANCE, assert_matches, generate, load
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
def test_yi_vl_answers_about_an_image_as_transformers_does(tp):
    expected = tiny.expected_with_image()
    with load(tiny.checkpoint("yi_vl"), tp=tp) as engine:
        images = (Image(expected.start, expected.pixels),)
        updates = list(generate(engine, expected.prompt, len(expected.continuation), images))
    assert [update.token for update in updates] == expected.continuation
    last = expected.logits[-1]
    assert updates[0].logprobs.logprob == pytest.approx(last.max() - np.log(np.exp(last).sum()), abs=TOLERANCE)
