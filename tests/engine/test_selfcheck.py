"""A kernel that is wrong on the device is replaced by XLA before it can give a wrong token."""

import logging
import re

import numpy as np
import pytest

from tests.kernels import faults
from tests.models.engines import TOLERANCE, load
from tests.reference import tiny


def start(monkeypatch, caplog, name, *damage, **options):
    for change in (faults.check_at_start, *damage):
        change(monkeypatch.setattr)
    with caplog.at_level(logging.WARNING), load(tiny.checkpoint(name), **options) as engine:
        logits = engine.logits(tiny.expected(name).prompt)
    return {operation: choice.backend for operation, choice in engine.engine_config.choices.items()}, logits


def test_a_wrong_kernel_and_one_that_fails_are_left_to_xla_with_a_warning(monkeypatch, caplog):
    damage = faults.attention_misses_a_key, faults.experts_do_not_compile
    backends, logits = start(monkeypatch, caplog, "qwen3_moe", *damage, kernels="gpu", step=1)
    assert backends == {"attention": "xla", "experts": "xla", "matmul": "gpu"}
    assert re.search(
        r"takes over the attention: .* in a step of 1, its kernel differs from its reference by", caplog.text
    )
    assert re.search(
        r"takes over the experts: .* fails with NotImplementedError: Unimplemented primitive\.", caplog.text
    )
    np.testing.assert_allclose(logits, tiny.expected("qwen3_moe").logits, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
def test_wrong_routing_is_noticed(monkeypatch, caplog):
    backends, logits = start(monkeypatch, caplog, "qwen3_moe", faults.routing_takes_the_worst, kernels="gpu", step=1)
    assert backends["experts"] == "xla" and "for routing to" in caplog.text
    np.testing.assert_allclose(logits, tiny.expected("qwen3_moe").logits, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
def test_a_wrong_matmul_by_packed_weights_is_noticed_in_bfloat16(monkeypatch, caplog):
    options = {"kernels": "gpu", "quantize": "int4", "dtype": "bfloat16"}
    backends, _ = start(monkeypatch, caplog, "llama_tied", faults.matmul_drops_the_scales, **options)
    assert backends == {"attention": "gpu", "matmul": "xla"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {"kernels": "gpu", "dtype": "bfloat16", "ep": 2, "tp": 2}),
        ("deepseek_v3", {"kernels": "gpu", "step": 1}),
        ("qwen3_moe", {"kernels": "tpu", "dtype": "bfloat16", "quantize": "int4", "ep": 2}),
        ("llama", {"kernels": "gpu", "dtype": "bfloat16", "kv_cache_dtype": "fp8", "step": 1}),
        ("llama", {"kernels": "tpu", "kv_cache_dtype": "fp8", "step": 1}),
    ],
    ids=["sinks_and_biases", "latent", "turned", "fp8_cache_gpu", "fp8_cache_tpu"],
)
def test_sound_kernels_are_kept(monkeypatch, caplog, name, options):
    backends, _ = start(monkeypatch, caplog, name, **options)
    assert set(backends.values()) == {options["kernels"]} and "takes over" not in caplog.text
