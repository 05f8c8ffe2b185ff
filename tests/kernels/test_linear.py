"""The CPU's dense matmul in each of its forms, compiled as the engine compiles it, against NumPy."""

from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxinfer.kernels import linear
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS
from tests.kernels.packing import FORMS

SHAPE = (515, 256)  # rows that no number of bands or blocks divides


@pytest.mark.parametrize("tokens", [1, 3, 16, 32, 40])
@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4", "gptq_act_order"])
def test_equals_the_product_by_the_widened_weight_and_keeps_nan_to_its_row(form, tokens, monkeypatch):
    monkeypatch.setattr(linear, "CPU_BLOCK", 50_000)
    rng = np.random.default_rng(0)
    if form == "bfloat16":
        floats = rng.normal(0, SHAPE[1] ** -0.5, SHAPE).astype(ml_dtypes.bfloat16)
        weight = floats.view(np.uint16)
    else:
        weight, floats = FORMS[form].random(SHAPE, rng, turned=False)
    x = rng.standard_normal((tokens, SHAPE[1]), np.float32)
    x[1:2, 0] = np.nan
    out = jax.jit(partial(linear.matmul, platform="cpu"), compiler_options=CPU_MATMUL_OPTIONS)(x, weight)
    np.testing.assert_allclose(out, x @ floats.astype(float).T, atol=2e-5, rtol=0)
