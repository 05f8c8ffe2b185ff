"""Every expert back end against a loop over tokens and choices. The Pallas kernels run under the interpreter."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, ndtr

from jaxinfer.kernels.experts import gpu, tpu, xla
from jaxinfer.kernels.experts.assignments import argsort
from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.layers.activation import Glu
from tests.kernels.interpreters import jit, processor, stand_in
from tests.kernels.packing import FORMS

pytestmark = pytest.mark.usefixtures("interpreted")
BACKENDS = {"xla": xla, "gpu": gpu, "tpu": tpu}
ACTIVATIONS = {"silu": lambda x: x * expit(x), "gelu": lambda x: x * ndtr(x)}
TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Case:
    tokens: int
    k: int
    experts: int
    hidden: int
    width: int
    dtype: str = "float32"
    bias: bool = False
    activation: str = "silu"
    form: str | None = None  # of packed weights


CASES = {
    "one_token": Case(1, 4, 8, 64, 768, "bfloat16"),
    "width_96_with_bias": Case(37, 3, 6, 128, 96, bias=True),
    "many_tiles_an_expert": Case(300, 2, 4, 40, 24, "bfloat16"),
    "int8": Case(70, 2, 4, 72, 40, form="int8"),
    "int4_one_token": Case(1, 2, 4, 544, 48, form="int4"),
}
SLOW_CASES = {
    "exact_gelu": Case(9, 2, 4, 32, 48, bias=True, activation="gelu"),
    "width_1728": Case(5, 2, 3, 2100, 1728),
    "width_1728_bfloat16": Case(70, 6, 8, 256, 1728, "bfloat16"),
    "mxfp4_with_bias": Case(40, 4, 8, 96, 160, "bfloat16", bias=True, form="mxfp4"),
    "gptq_act_order": Case(9, 2, 4, 80, 40, bias=True, form="gptq_act_order"),
}


def naive(x, chosen, gates, weights, activation):
    gate_up, down, gate_up_bias, down_bias = weights
    out = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(chosen):
        if 0 <= expert < len(down):
            both = gate_up[expert] @ x[token] + (0 if gate_up_bias is None else gate_up_bias[expert])
            gate, up = np.split(both, 2)
            y = down[expert] @ (ACTIVATIONS[activation](gate) * up) + (0 if down_bias is None else down_bias[expert])
            out[token] += gates[token, choice] * y
    return out


def routings(case, rng):
    def among(experts):
        return np.array([rng.permutation(experts)[: case.k] for _ in range(case.tokens)], np.int32)

    elsewhere = np.full((case.tokens, case.k), case.experts, np.int32)
    yield "even", among(np.arange(case.experts))
    yield "some on other devices", among(np.arange(-case.experts, 2 * case.experts))
    yield "every other expert empty", among(np.arange(1, 4 * case.k, 2))
    yield "one expert takes every row", np.where(np.arange(case.k) == 1, case.experts - 1, elsewhere)
    yield "all on other devices", elsewhere


@pytest.mark.parametrize(
    "case",
    [*CASES.values(), *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES.values())],
    ids=[*CASES, *SLOW_CASES],
)
@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_equals_a_naive_loop_and_ignores_unchosen_experts_and_padding(backend, case):
    check(backend, case, stand_in(backend))


@pytest.mark.parametrize("tokens", [13, 45])
def test_so_does_a_cpu_that_takes_every_expert_in_passes(tokens):
    check(xla, Case(tokens, 2, 4, 40, 24, bias=True), processor(vector_registers=16))


def test_so_does_a_cpu_that_multiplies_in_bfloat16():
    case = Case(130, 2, 4, 40, 24, "bfloat16", bias=True)
    check(xla, case, processor(32, multiplies_bfloat16=True), as_bits=True)


def check(backend, case, hardware, as_bits=False):
    rng, dtype = np.random.default_rng(0), jnp.dtype(case.dtype)

    def random(*shape, scale=1.0):
        return (rng.standard_normal(shape, np.float32) * scale).astype(dtype).astype(np.float32)

    matrices = [(case.experts, 2 * case.width, case.hidden), (case.experts, case.hidden, case.width)]
    weights = ExpertWeights(
        *(random(*shape, scale=shape[2] ** -0.5) for shape in matrices),
        # With larger biases outputs pass 4, where one step of bfloat16 is more than the tolerance.
        *(random(*shape[:2], scale=0.5) if case.bias else None for shape in matrices),
    )
    stored = jax.tree.map(lambda stack: stack.astype(dtype), weights)
    if case.form:
        packed, floats = zip(*(FORMS[case.form].random(shape, rng, backend is tpu) for shape in matrices), strict=True)
        stored, weights = ExpertWeights(*packed, *stored[2:]), ExpertWeights(*floats, *weights[2:])
    run = jit(partial(backend.experts, activation=Glu(case.activation), hardware=hardware))

    for name, chosen in routings(case, rng):
        x, gates = random(case.tokens, case.hidden), rng.dirichlet(np.ones(case.k), case.tokens).astype(np.float32)
        if case.tokens > 1:
            x[-1], gates[-1], chosen[-1] = np.nan, np.nan, -1
        poisoned = jax.tree.map(np.copy, stored)
        for stack in jax.tree.leaves(poisoned):
            if jnp.issubdtype(stack.dtype, jnp.floating):
                stack[~np.isin(np.arange(case.experts), chosen)] = np.nan
        if as_bits:
            poisoned = ExpertWeights(*(stack.view(np.uint16) for stack in poisoned[:2]), *poisoned[2:])
        out = run(x.astype(dtype), chosen, gates, poisoned)
        assert out.dtype == dtype
        expected = naive(x, chosen, gates, weights, case.activation)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(out.astype(np.float32), expected, atol=TOLERANCE[case.dtype], rtol=0, err_msg=name)


@pytest.mark.parametrize("bound", [9, 2**25, 2**25 + 1, 2**30])
def test_argsort_is_stable_whether_or_not_an_index_fits_beside_a_value(bound):
    values = np.random.default_rng(0).choice([0, bound // 2, bound - 1], 50).astype(np.int32)
    np.testing.assert_array_equal(jit(partial(argsort, bound=bound))(values), np.argsort(values, kind="stable"))
