"""The whole engine on the GPU and TPU kernels, under the interpreter, against transformers."""

import logging

import jax
import numpy as np
import pytest

from tests.models.engines import assert_matches, load
from tests.reference import tiny
from tests.tiers import tier, tiers

IN_CI = ("gemma4", "deepseek_v3", "gpt_oss")  # with windows, unlike heads, a latent, and sinks


def cases():
    for kernels in ("gpu", "tpu"):
        for name in tiny.MAIN_NAMES:
            yield pytest.param(kernels, name, 1, 1, marks=tier(name, ["qwen3_moe"], slow=IN_CI))
        yield pytest.param(kernels, "olmoe", 2, 2, marks=pytest.mark.slow)


@pytest.mark.parametrize(("kernels", "name", "ep", "tp"), list(cases()))
def test_family_matches_transformers(kernels, name, ep, tp):
    assert_matches(tiny.checkpoint(name), tiny.expected(name), ep, tp, kernels=kernels)


@pytest.mark.parametrize("quantize", tiers(["int8", "int4"], slow=["int4"]))
@pytest.mark.parametrize("kernels", ["gpu", "tpu"])
def test_rounded_weights_give_the_same_logits_in_each_back_ends_layout(kernels, quantize):
    def logits(kernels):
        with load(tiny.checkpoint("qwen3_moe"), tp=2, kernels=kernels, quantize=quantize) as engine:
            return engine.logits(tiny.expected("qwen3_moe").prompt)

    np.testing.assert_allclose(logits(kernels), logits("xla"), atol=2e-3, rtol=0)


def test_an_interpreted_engine_has_the_accelerators_layout_and_says_so(caplog):
    with caplog.at_level(logging.WARNING), load(tiny.checkpoint("gpt_oss"), kernels="tpu", dtype="auto") as engine:
        held = {str(leaf.dtype) for leaf in jax.tree.leaves(engine._runner.params)}
        assert engine.summary.endswith("attention: tpu, experts: tpu, matmul: tpu")
    assert held == {"bfloat16", "float32"}  # a CPU's own layout has uint16
    assert "under an interpreter" in caplog.messages[0] and "takes over" not in caplog.text
