"""Attention within an image, read from every back end's pool, against a loop over tokens."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.kernels.attention import images
from tests.kernels.interpreters import jit
from tests.kernels.test_attention import BACKENDS, Bench, Case, heads

CHUNKS = ((70, 1), (590, 30), (0, 14))  # cached and new tokens
IMAGES = ((1, 590, 601), (1, 601, 620), (2, 3, 12))  # the sequence, and from where to where in it
CASES = {
    "narrow_heads_and_a_window": Case(heads(8, 4, 64, window=6), tokens=48, page_size=16),
    "wide_heads": Case(heads(4, 2, 256), tokens=48, dtype="bfloat16"),
    "padded_heads_in_fp8": Case(heads(3, 3, 80, window=100), tokens=48, page_size=32, fp8_cache=True),
}


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize(
    "name", [name if "narrow" in name else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_an_images_tokens_see_each_other_and_nothing_after(backend, name, monkeypatch):
    monkeypatch.setattr(images, "TILE", 8)
    case = CASES[name]
    bench, spec = Bench(backend, case), case.spec
    q = bench.random(spec.heads, jnp.dtype(case.dtype))
    k, v = (bench.random(spec.kv_heads, case.cache_dtype) for _ in range(2))
    pages = 1 + bench.rng.permutation(bench.seqs * bench.width).reshape(bench.seqs, -1)
    values_in_pool = bench.pool.size * bench.pool.dtype.itemsize // case.cache_dtype.itemsize
    pool = np.full(values_in_pool, np.nan, case.cache_dtype).view(bench.pool.dtype).reshape(bench.pool.shape)
    pool = bench.write(*bench.step([(0, sum(chunk)) for chunk in CHUNKS], pages, pool, 720, (q, k, v)))
    queries, _, _, _, layout = bench.step(CHUNKS, pages, pool, case.tokens, (q, k, v))

    ends, expected = np.zeros(case.tokens, np.int32), np.full(queries.shape, 7.0)
    for seq, start, end in IMAGES:
        to_row = layout.starts[seq] - CHUNKS[seq][0]
        ends[start + to_row : end + to_row] = end + to_row
        for at in range(start, end):
            first = max(0, at + 1 - spec.window) if spec.window else 0
            keys, values = (np.repeat(x[seq, first:end], spec.heads // spec.kv_heads, axis=1) for x in (k, v))
            weights = np.exp(np.einsum("hd,khd->hk", q[seq, at], keys) * spec.scale)
            expected[at + to_row] = np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), values)

    attend = jit(partial(images.attend_within_images, spec=spec, sinks=None, read=backend.read))
    out = attend(np.full(queries.shape, 7, np.float32), queries, pool, layout._replace(image_ends=ends))
    np.testing.assert_allclose(out, expected, atol=2e-5, rtol=0)
