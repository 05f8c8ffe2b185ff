"""Every attention back end against a loop over tokens and heads. The Pallas kernels run under the interpreter."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels.attention import gpu, tpu, xla
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from tests.kernels.interpreters import jit, ragged_attention

pytestmark = pytest.mark.usefixtures("interpreted")
BACKENDS = {"xla": xla, "gpu": gpu, "tpu": tpu}
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}


@dataclass(frozen=True)
class Case:
    spec: AttentionSpec
    steps: tuple = (((150, 1), (0, 9), (63, 1), (60, 11)),)  # each step's (cached, new) lengths, one pair a sequence
    tokens: int = 24
    dtype: str = "float32"
    page_size: int = 128
    cores: int = 16  # of the imagined GPU: the more, the more ways a tile's keys are split


def heads(count, kv_heads, size, **rest):
    return AttentionSpec(count, kv_heads, size, size**-0.5, **rest)


DECODE, IDLE = ((0, 1), (15, 1), (16, 1), (199, 1)), ()
CASES = {
    "mixed_then_decode_then_idle": Case(heads(4, 2, 128), (*Case.steps, DECODE, IDLE, ((5, 24),))),
    "size_64_window": Case(heads(8, 4, 64, window=20), (((150, 1), (0, 30), (200, 45), (19, 1)),), 80, "bfloat16", 32),
    "size_80_no_sharing": Case(heads(3, 3, 80), cores=1),
    "size_256_one_token": Case(heads(14, 2, 256), (((600, 1),), ((0, 1),), IDLE), 1, "bfloat16"),
    "sinks_and_window": Case(heads(6, 2, 64, window=100, sinks=True), page_size=16),
    "pages_of_16_in_bfloat16": Case(heads(3, 1, 32), (DECODE,), 8, "bfloat16", 16),
    "latent": Case(heads(20, 1, 112, latent_dim=96), page_size=4),
}
SLOW_CASES = {
    "small_pages_window": Case(heads(2, 1, 32, window=16), (*Case.steps, DECODE), page_size=8),
    "long_prefill": Case(heads(3, 1, 32), (((70, 1), (30, 400), (0, 113)),), tokens=520, page_size=256),
} | {
    f"{count}_over_{kv_heads}_size_{size}_{dtype}": Case(heads(count, kv_heads, size), dtype=dtype)
    for count, kv_heads, size in [(32, 8, 128), (16, 16, 80), (12, 12, 128), (10, 5, 64), (4, 2, 256), (32, 1, 64)]
    for dtype in TOLERANCE
}


def naive(q, keys, values, position, spec, sinks):
    """One token's output, in float64."""
    first = max(0, position + 1 - spec.window) if spec.window else 0
    out = []
    for head in range(spec.heads):
        kv_head = head // (spec.heads // spec.kv_heads)
        weights = np.exp(keys[first : position + 1, kv_head] @ q[head] * spec.scale)
        total = weights.sum() + (np.exp(sinks[head]) if spec.sinks else 0)
        out.append(weights @ values[first : position + 1, kv_head] / total)
    return np.array(out)


class Bench:
    """A pool full of NaN, in which sequences own pages in no order."""

    seqs, longest = 5, 640

    def __init__(self, backend, case):
        self.case, self.rng = case, np.random.default_rng(0)
        self.width = -(-self.longest // case.page_size)
        self.pool = backend.pool_shape(case.spec, self.seqs * self.width + 1, case.page_size, jnp.dtype(case.dtype))
        self.sinks = self.rng.normal(2, 1, case.spec.heads).astype(np.float32) if case.spec.sinks else None
        device = SimpleNamespace(platform="cpu", core_count=case.cores)
        attend = partial(backend.attend, spec=case.spec, sinks=self.sinks, device=device)
        self.attend = jit(attend)
        self.write = jit(lambda *args: attend(*args)[1])  # the unused attention is never compiled

    def random(self, *shape):
        return self.rng.normal(size=shape).astype(jnp.dtype(self.case.dtype)).astype(np.float64)

    def step(self, chunks, pages, pool, tokens, data):
        """The arguments of `attend`, with NaN in every padding row."""
        starts = np.cumsum([0] + [new for _, new in chunks] + [0] * (self.seqs - len(chunks)))
        positions, slots, lengths = np.zeros(tokens), np.zeros(tokens), np.zeros(self.seqs)
        arrays = [np.full((tokens, *x.shape[2:]), np.nan) for x in data]
        for seq, (cached, new) in enumerate(chunks):
            rows, at, size = slice(starts[seq], starts[seq + 1]), cached + np.arange(new), self.case.page_size
            positions[rows], slots[rows], lengths[seq] = at, pages[seq, at // size] * size + at % size, cached + new
            for array, x in zip(arrays, data, strict=True):
                array[rows] = x[seq, at]
        layout = Layout(*(np.asarray(x, np.int32) for x in (positions, slots, starts, lengths, pages, [len(chunks)])))
        q, k, v = (x.astype(jnp.dtype(self.case.dtype)) for x in arrays)
        return q, k, None if self.case.spec.latent_dim else v, pool, layout

    def check(self, chunks):
        spec, dtype = self.case.spec, jnp.dtype(self.case.dtype)
        sizes = spec.heads, spec.kv_heads, spec.kv_heads
        q, k, v = data = [self.random(self.seqs, self.longest, count, spec.head_dim) for count in sizes]
        pages = 1 + self.rng.permutation(self.seqs * self.width).reshape(self.seqs, -1)
        pool = np.full(self.pool.shape, np.nan, dtype).view(self.pool.dtype)

        earlier = [(0, cached) for cached, _ in chunks]
        pool = self.write(*self.step(earlier, pages, pool, 2 * self.longest, data))
        out, _ = self.attend(*self.step(chunks, pages, pool, self.case.tokens, data))
        values = k[..., : spec.latent_dim] if spec.latent_dim else v
        expected = [
            naive(q[seq, at], k[seq], values[seq], at, spec, self.sinks)
            for seq, (cached, new) in enumerate(chunks)
            for at in range(cached, cached + new)
        ]
        assert out.shape == (self.case.tokens, spec.heads, spec.value_dim) and out.dtype == dtype
        out = np.asarray(out, np.float64)
        assert np.isfinite(out).all()
        expected = np.reshape(expected, (-1, *out.shape[1:]))
        np.testing.assert_allclose(out[: len(expected)], expected, atol=TOLERANCE[self.case.dtype], rtol=0)


def supported(cases, *marks):
    return [
        pytest.param(backend, case, id=f"{backend_name}-{name}", marks=marks)
        for backend_name, backend in BACKENDS.items()
        for name, case in cases.items()
        if backend.unsupported(case.spec, jnp.dtype(case.dtype)) is None
    ]


@pytest.mark.parametrize(("backend", "case"), supported(CASES) + supported(SLOW_CASES, pytest.mark.slow))
def test_equals_a_naive_loop_whatever_the_stale_memory_holds(backend, case):
    bench = Bench(backend, case)
    for chunks in case.steps:
        bench.check(chunks)


@pytest.mark.slow
def test_an_idle_step_leaves_no_tpu_transfer_pending(monkeypatch, capsys):
    """Only this, the slower interpreter, keeps count of the semaphores."""
    monkeypatch.setattr(tpu, "ragged_paged_attention", ragged_attention(interpret=pltpu.InterpretParams()))
    Bench(tpu, Case(heads(2, 1, 128), tokens=8)).check(IDLE)
    assert "non-zero count" not in capsys.readouterr().out


def test_only_the_tpu_refuses_a_case_and_it_says_why():
    refused = {
        (backend_name, name): reason
        for backend_name, backend in BACKENDS.items()
        for name, case in (CASES | SLOW_CASES).items()
        if (reason := backend.unsupported(case.spec, jnp.dtype(case.dtype)))
    }
    assert refused.keys() == {("tpu", name) for name in ("sinks_and_window", "latent", "4_over_2_size_256_float32")}
    assert "sinks" in refused["tpu", "sinks_and_window"] and "MLA" in refused["tpu", "latent"]


def test_narrow_heads_waste_no_tpu_cache():
    assert tpu.pool_shape(heads(16, 8, 64), 1, 1, jnp.bfloat16).size == 2 * 8 * 64


def test_a_page_table_too_large_for_a_tpu_is_refused_with_advice():
    bench = Bench(tpu, Case(heads(9, 3, 64), page_size=16))
    *args, layout = bench.step(IDLE, np.zeros((256, 2048)), bench.pool, 1, [np.zeros((1, 1, n, 64)) for n in (9, 3, 3)])
    with pytest.raises(InvalidOption, match=r"page_size=16 .* lower max_num_seqs"):
        bench.attend(*args, layout)
