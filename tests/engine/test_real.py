"""The real models in float32, against what transformers computes from them."""

from contextlib import closing

import numpy as np
import pytest

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from tests.engine.driver import greedy, run, tokens
from tests.reference import real


def assert_matches(updates, case):
    assert tokens(updates) == case.continuation
    np.testing.assert_allclose([update.logprobs.logprob for update in updates], case.logprobs, atol=2e-3, rtol=0)
    if scores := updates[0].prompt_logprobs:
        np.testing.assert_allclose([score.logprob for score in scores], case.prompt_logprobs, atol=2e-3, rtol=0)


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (real.SMOLLM, {"tp": 1}),
        pytest.param(real.GRANITE, {"tp": 1}, marks=pytest.mark.exhaustive),
        (real.GRANITE, {"dp": 2, "ep": 2, "dp_attention": True}),
    ],
)
def test_greedy_tokens_and_logprobs_are_those_of_transformers_alone_and_in_a_batch(model, mesh):
    options = EngineOptions(
        dtype="float32", **mesh, max_num_seqs=8, max_model_len=1024, kv_cache_tokens=2048, prefix_cache=False
    )
    cases = real.cases(model)
    with closing(Engine.load(real.fetch(model), options)) as engine:
        for case in cases[:-1] if "dp" in mesh else cases:  # four devices on two cores take minutes over the longest
            (updates,) = run(engine, greedy(case.prompt, len(case.continuation), score_prompt=True, logprobs=0))
            assert updates[0].prompt_logprobs
            assert_matches(updates, case)
        batch = run(engine, *[greedy(case.prompt, len(case.continuation), logprobs=0) for case in cases])
        for updates, case in zip(batch, cases, strict=True):
            assert_matches(updates, case)
