"""A recurrent layer's convolution and step, against a loop over tokens in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.attention import Chunk
from jaxinfer.kernels.probes.base import Trial
from jaxinfer.kernels.probes.recurrence import RecurrenceProbe
from jaxinfer.kernels.recurrence.chunked import Tokens, triangular_inverse
from jaxinfer.kernels.recurrence.convolution import convolve
from jaxinfer.kernels.recurrence.state import Chunks, RecurrenceSpec

BUCKET, SEQS, ROWS, DRAFTS = 160, 4, 5, 2
# Each chunk is a row of the state, its first position and its length. What follows a lower start has been rejected.
STEPS = [
    [(2, 0, 150), (0, 0, 1), (4, 0, 2)],
    [(0, 1, 3), (2, 150, 3), (4, 2, 70), (1, 0, 64)],
    [],
    [(2, 151, 1), (0, 4, 3), (1, 63, 1)],
    [(0, 4, 2), (4, 72, 4), (2, 0, 5), (1, 64, 65)],
    [(4, 75, 3), (1, 129, 1), (0, 6, 1), (2, 5, 2)],
]


def naive(spec, weight, inputs, decays, strengths):
    """The outputs for a whole sequence."""
    padded = np.pad(inputs.astype(np.float64), [(spec.taps - 1, 0), (0, 0)])
    matrix, outputs = np.zeros((spec.heads, spec.key_dim, spec.value_dim)), []
    for at, (decay, strength) in enumerate(zip(decays, strengths, strict=True)):
        q, k, v = np.split((padded[at : at + spec.taps] * weight).sum(axis=0), [spec.key_width, 2 * spec.key_width])
        q, k = (np.repeat(x.reshape(spec.key_heads, -1), spec.heads // spec.key_heads, axis=0) for x in (q, k))
        matrix, update = matrix * np.exp(decay)[:, None, None], v.reshape(spec.heads, -1)
        if spec.corrects:
            update = strength[:, None] * (update - np.einsum("hkv,hk->hv", matrix, k))
        matrix = matrix + np.einsum("hk,hv->hkv", k, update)
        outputs.append(np.einsum("hkv,hk->hv", matrix, q))
    return np.array(outputs)


def lay_out(step):
    rows, firsts, counts = np.pad(np.array(step, np.int32).reshape(-1, 3), [(0, SEQS - len(step)), (0, 0)]).T
    positions = [position for _, first, count in step for position in range(first, first + count)]
    starts = np.cumsum([0, *counts], dtype=np.int32)
    return Chunks(np.int32(positions + [0] * (BUCKET - len(positions))), starts, firsts + counts, rows)


@pytest.mark.parametrize(
    ("backend", "corrects"),
    [
        ("xla", True),
        pytest.param("gpu", True, marks=pytest.mark.slow),
        pytest.param("tpu", True, marks=pytest.mark.slow),
        pytest.param("gpu", False, marks=pytest.mark.slow),
    ],
)
def test_mixed_steps_with_rollbacks_give_what_a_loop_over_the_tokens_that_stand_gives(backend, corrects):
    """The state starts as NaNs, and so does the padding."""
    spec, random = RecurrenceSpec(4, 2, 12, 10, taps=3, corrects=corrects), np.random.default_rng(0)
    kernels, channels = Kernels.select(backend, jax.devices()[0], jnp.float32), 2 * spec.key_width + spec.value_width
    weight = random.normal(size=(spec.taps, channels)).astype(np.float32) / 6

    @jax.jit
    def run(state, chunks, inputs, decay, strength):
        qkv, ring = convolve(inputs, weight, state.inputs, chunks)
        q, k, v = jnp.split(qkv, [spec.key_width, 2 * spec.key_width], axis=1)
        q, k, v = q.reshape(BUCKET, 2, -1), k.reshape(BUCKET, 2, -1), v.reshape(BUCKET, 4, -1)
        return kernels.recur(
            Tokens(q, k, v, decay, strength if corrects else None), state._replace(inputs=ring), chunks
        )

    state = jax.tree.map(lambda like: np.full(like.shape, np.nan, np.float32), spec.state_shape(ROWS, DRAFTS))
    state, standing = state._replace(absorbed=np.zeros(ROWS, np.int32)), {}
    for step in STEPS:
        chunks = lay_out(step)
        decay = -random.exponential([0.001, 0.05, 0.5, 5], (BUCKET, 4))
        parts = [np.float32(x) for x in (random.normal(size=(BUCKET, channels)), decay, random.random((BUCKET, 4)))]
        for part in parts:
            part[chunks.starts[-1] :] = np.nan
        outputs, state = run(state, chunks, *parts)
        for (row, first, count), start in zip(step, chunks.starts, strict=False):
            pairs = zip(standing.get(row, parts), parts, strict=True)
            standing[row] = [np.concatenate([old[:first], new[start : start + count]]) for old, new in pairs]
            expected = naive(spec, weight, *standing[row])[first:]
            np.testing.assert_allclose(outputs[start : start + count], expected, atol=2e-5, rtol=1e-4)


def test_a_run_of_one_repeated_token_is_inverted_exactly():
    inverse = jax.jit(triangular_inverse)(np.ones((64, 64), np.float32))
    np.testing.assert_array_equal(inverse, np.eye(64) - np.eye(64, k=-1))


@pytest.mark.slow
def test_the_probe_passes_the_gpu_kernels_on_a_matrix_of_several_bands():
    spec, device = RecurrenceSpec(2, 1, 256, 40, taps=4, corrects=True), jax.devices()[0]
    probe = RecurrenceProbe(40, spec, (Chunk(9, 1), Chunk(0, 1), Chunk(5, 35)), drafts=0)
    trial = Trial(probe, Kernels.select("gpu", device, jnp.float32), device)
    assert trial.has_kernel and trial.error() < trial.tolerance
