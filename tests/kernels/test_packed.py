"""The accelerators' matmuls by packed weights, under the interpreter, against NumPy on the unpacked floats."""

from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.matmul import gpu, tpu
from tests.kernels.interpreters import jit, stand_in
from tests.kernels.packing import FORMS

pytestmark = pytest.mark.usefixtures("interpreted")
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
CASES = [  # tokens, outputs, inputs
    ("int8", (1, 70, 1100), "bfloat16"),
    ("int4", (3, 140, 1100), "float32"),
    ("int4", (600, 40, 96), "bfloat16"),
    ("int8_with_zeros", (20, 24, 50), "float32"),
    ("fp8_by_row", (2, 24, 50), "float32"),
    ("fp8_in_blocks", (140, 130, 384), "float32"),
    ("mxfp4", (2, 1100, 64), "float32"),
    ("awq", (17, 24, 2304), "float32"),
    ("gptq_act_order", (5, 24, 200), "float32"),
    ("int4", (1, 24, 1100), "bfloat16"),
    ("awq", (1, 24, 600), "bfloat16"),
    ("int8_with_zeros", (40, 24, 50), "bfloat16"),
]


@pytest.mark.parametrize(("form", "sizes", "dtype"), CASES, ids=[f"{form}-{dtype}" for form, _, dtype in CASES])
@pytest.mark.parametrize("backend", [gpu, tpu], ids=["gpu", "tpu"])
def test_a_dense_layer_equals_the_unpacked_product(backend, form, sizes, dtype):
    rng, (tokens, outputs, inputs) = np.random.default_rng(0), sizes
    weight, floats = FORMS[form].random((outputs, inputs), rng, turned=backend is tpu)
    x = rng.standard_normal((tokens, inputs)).astype(jnp.dtype(dtype))
    out = jit(partial(backend.dense, dtype=jnp.float32, hardware=stand_in(backend)))(x, weight)
    assert out.dtype == jnp.float32
    np.testing.assert_allclose(out, x.astype(float) @ floats.T, atol=TOLERANCE[dtype], rtol=0)


def test_a_gpu_too_old_for_the_kernel_still_multiplies():
    rng = np.random.default_rng(0)
    weight, floats = FORMS["gptq_act_order"].random((24, 200), rng, turned=False)
    x = rng.standard_normal((3, 200), np.float32)
    kernels = Kernels.select(
        "auto", SimpleNamespace(platform="gpu", device_kind="T4", compute_capability="7.5"), "float32"
    )
    np.testing.assert_allclose(jit(kernels.linear)(x, weight), x @ floats.T, atol=TOLERANCE["float32"], rtol=0)
