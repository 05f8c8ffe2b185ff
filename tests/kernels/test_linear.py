"""The CPU's dense matmul in each of its forms, compiled as the engine compiles it, against NumPy."""

from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxinfer.kernels import linear, tiles
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS
from tests.kernels.interpreters import processor
from tests.kernels.packing import FORMS

SHAPE = (515, 256)  # rows that no number of bands or blocks divides


@pytest.mark.parametrize(("registers", "tokens"), [(32, 1), (32, 16), (32, 32), (32, 40), (16, 3), (16, 10)])
@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4", "gptq_act_order"])
def test_equals_the_product_by_the_widened_weight_and_keeps_nan_to_its_row(form, registers, tokens, monkeypatch):
    monkeypatch.setattr(linear, "CPU_BLOCK", 50_000)
    rng = np.random.default_rng(0)
    if form == "bfloat16":
        floats = rng.normal(0, SHAPE[1] ** -0.5, SHAPE).astype(ml_dtypes.bfloat16)
        weight = floats.view(np.uint16)
    else:
        weight, floats = FORMS[form].random(SHAPE, rng, turned=False)
    x = rng.standard_normal((tokens, SHAPE[1]), np.float32)
    x[1:2, 0] = np.nan
    out = jax.jit(partial(linear.matmul, hardware=processor(registers)), compiler_options=CPU_MATMUL_OPTIONS)(x, weight)
    np.testing.assert_allclose(out, x @ floats.astype(float).T, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("tokens", "seen_as"), [(127, np.float32), (128, ml_dtypes.bfloat16)])
def test_a_processor_that_multiplies_in_bfloat16_rounds_the_inputs_of_large_steps_only(tokens, seen_as, monkeypatch):
    monkeypatch.setattr(linear, "CPU_BLOCK", 50_000)
    rng = np.random.default_rng(0)
    floats = rng.normal(0, SHAPE[1] ** -0.5, SHAPE).astype(ml_dtypes.bfloat16)
    x = rng.standard_normal((tokens, SHAPE[1]), np.float32)
    matmul = partial(linear.matmul, hardware=processor(32, multiplies_bfloat16=True))
    out = jax.jit(matmul, compiler_options=CPU_MATMUL_OPTIONS)(x, floats.view(np.uint16))
    np.testing.assert_allclose(out, x.astype(seen_as).astype(float) @ floats.astype(float).T, atol=2e-5, rtol=0)


def test_a_start_takes_the_form_that_was_saved_for_this_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shape, cpu = "tokens=40 weight=515x256 type=uint16", jax.devices("cpu")[0]
    untuned = Hardware.of(cpu)
    tiles.save_entries(
        untuned.chip, {f"dense {shape}": {"widened": False}, f"one_pass {shape}": {"bands": 2, "group": 8}}
    )
    rng = np.random.default_rng(0)
    x, floats = rng.standard_normal((40, SHAPE[1]), np.float32), rng.normal(0, 0.06, SHAPE).astype(ml_dtypes.bfloat16)
    before, after = (jax.jit(partial(linear.matmul, hardware=each)) for each in (untuned, Hardware.of(cpu)))
    arguments = x, floats.view(np.uint16)
    assert (
        "dot_general" in before.lower(*arguments).as_text() and "dot_general" not in after.lower(*arguments).as_text()
    )
    np.testing.assert_allclose(after(*arguments), x @ floats.astype(float).T, atol=2e-5, rtol=0)
