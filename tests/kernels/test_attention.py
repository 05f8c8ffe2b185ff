"""Every attention back end against a loop over tokens and heads. The Pallas kernels run under the interpreter."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import tiles
from jaxinfer.kernels.attention import fp8, gpu, tpu, tpu_kernel, tpu_ragged, tpu_slabs, xla
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.hardware import Hardware
from tests.kernels.interpreters import as_hopper, jit, stand_in
from tests.tiers import tier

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
    fp8_cache: bool = False
    shared: tuple = ()  # for each sequence, how many leading tokens it has in common with the last
    hopper: bool = False
    longest: int = 640

    @property
    def cache_dtype(self):
        return jnp.dtype(ml_dtypes.float8_e4m3fn if self.fp8_cache else self.dtype)


def heads(count, kv_heads, size, **rest):
    return AttentionSpec(count, kv_heads, size, size**-0.5, **rest)


DECODE, IDLE = ((0, 1), (15, 1), (16, 1), (199, 1)), ()
SHARING = (
    ((70, 1), (620, 1), (560, 1), (60, 1), (630, 1)),  # the fourth shares too little to join the others
    ((3, 1), (610, 3), (600, 1), (48, 60), (608, 7)),
    ((9, 1), (40, 1)),  # the rest of the second's table is stale
)
DRAFTS = (((127, 1), (62, 4), (0, 1), (30, 40)),)
LONG = (((600, 1), (300, 150), (127, 4), (0, 1)), IDLE)
CASES = {
    "mixed_then_decode_then_idle": Case(heads(4, 2, 128), (*Case.steps, DECODE, IDLE, ((5, 24),))),
    "size_64_window": Case(heads(8, 4, 64, window=20), (((150, 1), (0, 30), (200, 45), (19, 1)),), 80, "bfloat16", 32),
    "size_80_no_sharing": Case(heads(3, 3, 80), cores=1),
    "size_256_one_token": Case(heads(14, 2, 256), (((600, 1),), ((0, 1),), IDLE), 1, "bfloat16"),
    "sinks_and_window": Case(heads(12, 4, 64, window=100, sinks=True), page_size=16),
    "pages_of_16_in_bfloat16": Case(heads(3, 1, 32), (DECODE,), 8, "bfloat16", 16),
    "latent": Case(heads(20, 1, 112, latent_dim=96), page_size=4),
    "chunks_of_32": Case(
        heads(4, 2, 32, window=32, chunked=True),
        (((150, 1), (0, 40), (63, 1), (20, 70), (64, 1)), IDLE),
        120,
        page_size=16,
    ),
    "shared_prefix": Case(heads(16, 2, 32, sinks=True), SHARING, 72, page_size=16, cores=64, shared=(0, 608, 560, 48)),
}
CASES |= {f"fp8_{name}": replace(CASES[name], fp8_cache=True) for name in ("size_64_window", "latent")}
SLOW_CASES = {
    f"fp8_{name}": replace(CASES[name], fp8_cache=True)
    for name in ("mixed_then_decode_then_idle", "size_80_no_sharing", "size_256_one_token", "sinks_and_window")
} | {
    "fp8_one_kv_head": Case(heads(3, 1, 32), (DECODE,), 8, "bfloat16", 16, fp8_cache=True),
    "fp8_four_heads_of_256": Case(heads(8, 4, 256), dtype="bfloat16", fp8_cache=True),
    "narrow_heads_in_spare_wide_ones": Case(heads(8, 4, 128, window=20, pool_heads=(3, 256)), dtype="bfloat16"),
    "small_pages_window": Case(heads(2, 1, 32, window=16), (*Case.steps, DECODE), page_size=8),
    "shared_prefix_wide_group": Case(heads(18, 2, 32), SHARING, 72, page_size=16, shared=(0, 608, 560, 48)),
    "deepseek": Case(heads(16, 1, 576, latent_dim=512), DRAFTS, 80, "bfloat16", 64, 2, hopper=True, longest=128),
    "gpt_oss_one_head": Case(heads(8, 1, 64, window=128, sinks=True), LONG, 160, "bfloat16", 64, fp8_cache=True),
    "long_prefill": Case(heads(3, 1, 32), (((70, 1), (30, 400), (0, 113)),), tokens=520, page_size=256),
}
HEAD_SHAPES = {
    f"{count}_over_{kv_heads}_size_{size}_{dtype}": Case(heads(count, kv_heads, size), dtype=dtype)
    for count, kv_heads, size in [(32, 8, 128), (16, 16, 80), (12, 12, 128), (10, 5, 64), (4, 2, 256), (32, 1, 64)]
    for dtype in TOLERANCE
}


def naive(q, keys, values, position, spec, sinks):
    """One token's output, in float64."""
    first = max(0, position + 1 - spec.window) if spec.window else 0
    if spec.chunked:
        first = position // spec.window * spec.window
    out = []
    for head in range(spec.heads):
        kv_head = head // (spec.heads // spec.kv_heads)
        weights = np.exp(keys[first : position + 1, kv_head] @ q[head] * spec.scale)
        total = weights.sum() + (np.exp(sinks[head]) if spec.sinks else 0)
        out.append(weights @ values[first : position + 1, kv_head] / total)
    return np.array(out)


class Bench:
    """A pool full of NaN, in which sequences own pages in no order."""

    seqs = 5

    def __init__(self, backend, case):
        self.case, self.longest, self.rng = case, case.longest, np.random.default_rng(0)
        self.width = -(-self.longest // case.page_size)
        self.pool = backend.pool_shape(
            case.spec.as_pooled, self.seqs * self.width + 1, case.page_size, case.cache_dtype
        )
        self.sinks = self.rng.normal(2, 1, case.spec.heads).astype(np.float32) if case.spec.sinks else None
        hardware = stand_in(backend, case.cores)
        hardware = as_hopper(hardware) if case.hopper else hardware
        attend = partial(backend.attend, spec=case.spec, sinks=self.sinks, hardware=hardware)
        self.attend = jit(attend)
        self.write = jit(lambda *args: attend(*args)[1])  # the unused attention is never compiled

    def random(self, heads, dtype):
        shape = self.seqs, self.longest, heads, self.case.spec.head_dim
        return self.rng.normal(size=shape).astype(dtype).astype(np.float64)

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
        q = self.random(spec.heads, dtype)
        k, v = (self.random(spec.kv_heads, self.case.cache_dtype) for _ in range(2))
        data = q, k, v
        pages = 1 + self.rng.permutation(self.seqs * self.width).reshape(self.seqs, -1)
        for seq, common in enumerate(self.case.shared):
            k[seq, :common], v[seq, :common] = k[-1, :common], v[-1, :common]
            pages[seq, : common // self.case.page_size] = pages[-1, : common // self.case.page_size]
        values_in_pool = self.pool.size * self.pool.dtype.itemsize // self.case.cache_dtype.itemsize
        pool = np.full(values_in_pool, np.nan, self.case.cache_dtype).view(self.pool.dtype).reshape(self.pool.shape)

        earlier = [(0, cached) for cached, _ in chunks]
        pool = self.write(
            *self.step(earlier, pages, pool, max(2 * self.longest, sum(cached for cached, _ in chunks)), data)
        )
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


QUICK = ("mixed_then_decode_then_idle", "size_64_window", "sinks_and_window", "fp8_latent", "shared_prefix")

IN_CI = ("deepseek", "gpt_oss_one_head", "narrow_heads_in_spare_wide_ones", "long_prefill", "fp8_four_heads_of_256")


def supported(cases):
    return [
        pytest.param(backend, case, id=f"{backend_name}-{name}", marks=tier(name, QUICK, slow=[*CASES, *IN_CI]))
        for backend_name, backend in BACKENDS.items()
        for name, case in cases.items()
        if backend.unsupported(case.spec, jnp.dtype(case.dtype)) is None
    ]


@pytest.mark.parametrize(("backend", "case"), supported(CASES | SLOW_CASES | HEAD_SHAPES))
def test_equals_a_naive_loop_whatever_the_stale_memory_holds(backend, case):
    bench = Bench(backend, case)
    for chunks in case.steps:
        bench.check(chunks)


@pytest.mark.slow
def test_an_idle_step_leaves_no_tpu_transfer_pending(monkeypatch, capsys):
    """Only this, the slower interpreter, keeps count of the semaphores."""
    strict = partial(tpu_ragged.interpreted_attention, pltpu.InterpretParams())
    monkeypatch.setattr(tpu_ragged, "interpreted_attention", strict)
    Bench(tpu, Case(heads(2, 1, 128), tokens=8)).check(IDLE)
    assert "non-zero count" not in capsys.readouterr().out


@pytest.mark.slow
def test_our_tpu_kernel_waits_for_each_page_before_it_reads_it_and_leaves_no_transfer_pending(monkeypatch, capsys):
    """This interpreter makes a copy only when it is waited for, fills buffers with NaN, and checks all bounds."""
    strict = replace(stand_in(tpu), interpret=pltpu.InterpretParams(dma_execution_mode="on_wait"))
    bench = Bench(tpu, Case(heads(16, 2, 64, sinks=True), tokens=20, page_size=256))
    bench.attend = jit(partial(tpu.attend, spec=bench.case.spec, sinks=bench.sinks, hardware=strict))
    for chunks in (((600, 1), (505, 18), (0, 1)), IDLE):
        bench.check(chunks)
    assert "non-zero count" not in capsys.readouterr().out


@pytest.mark.parametrize("cache_dtype", [jnp.bfloat16, fp8.FP8, jnp.float32], ids=["bfloat16", "fp8", "float32"])
def test_our_tpu_kernel_fits_the_smallest_chip_in_the_shapes_of_deepseek_and_gpt_oss(cache_dtype):
    dtype = jnp.float32 if cache_dtype == jnp.float32 else jnp.bfloat16
    deepseek = [heads(count, 1, 576, latent_dim=512) for count in (2, 4, 8, 16, 128)]
    gpt_oss = [heads(8 * kv, kv, 64, window=window, sinks=True) for kv in (1, 2, 8) for window in (None, 128)]
    for spec, tokens, page_size in product(deepseek + gpt_oss, (1, 64, 2048), (64, 256)):
        slabs = tpu_slabs.slabs_of(spec)
        blocking = tpu_kernel.choose_blocking(spec, slabs, tokens, page_size, dtype, cache_dtype, stand_in(tpu))
        assert tpu_kernel.vmem_bytes(slabs, blocking, dtype, cache_dtype) < 16 * 2**20, (spec, tokens)
        assert blocking.keys % page_size == blocking.keys % 128 == blocking.queries * slabs.group % 16 == 0


@pytest.mark.parametrize(
    "spec", [heads(4, 1, 576, latent_dim=512), heads(8, 4, 64, sinks=True), heads(3, 3, 32, sinks=True)], ids=str
)
def test_the_pool_of_our_tpu_kernel_gives_back_what_was_written(spec):
    k, v = np.random.default_rng(0).normal(size=(2, 8, spec.kv_heads, spec.head_dim)).astype(np.float32)
    pool = jnp.zeros(tpu.pool_shape(spec, 3, 8, jnp.float32).shape)
    pool = tpu.write(k, None if spec.latent_dim else v, pool, np.arange(16, 24), spec)
    keys, values = tpu.read(pool, np.array([2]), spec)
    np.testing.assert_array_equal(keys[0], k)
    np.testing.assert_array_equal(values[0], k[..., : spec.latent_dim] if spec.latent_dim else v)


def test_only_the_tpu_refuses_a_case_and_it_says_why():
    refused = {
        (backend_name, name): reason
        for backend_name, backend in BACKENDS.items()
        for name, case in (CASES | SLOW_CASES | HEAD_SHAPES).items()
        if (reason := backend.unsupported(case.spec, jnp.dtype(case.dtype)))
    }
    assert refused.keys() == {("tpu", "4_over_2_size_256_float32")}
    assert "float32" in refused["tpu", "4_over_2_size_256_float32"]


def test_narrow_heads_waste_no_tpu_cache():
    for spec in (heads(16, 8, 64), heads(64, 8, 64, sinks=True), heads(8, 1, 64, sinks=True)):
        assert tpu.pool_shape(spec, 1, 1, jnp.bfloat16).size == 2 * spec.kv_heads * 64


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("spec", [heads(32, 8, 128), heads(16, 8, 64), heads(8, 4, 256), heads(32, 32, 80)], ids=str)
def test_an_fp8_pool_takes_half_the_bytes(backend, spec):
    narrow, wide = (backend.pool_shape(spec, 3, 64, dtype) for dtype in (fp8.FP8, jnp.bfloat16))
    assert 2 * narrow.size * narrow.dtype.itemsize == wide.size * wide.dtype.itemsize


@pytest.mark.parametrize("backend", [gpu, tpu], ids=["gpu", "tpu"])
def test_tiles_are_tuned_apart_for_an_fp8_cache(backend, monkeypatch):
    keys = []

    def choose(self, kernel, shape, default, candidates):
        keys.append(tiles.entry_key(kernel, shape))
        return default

    monkeypatch.setattr(tiles.TileTable, "choose", choose)
    for fp8_cache in (False, True):
        bench = Bench(backend, Case(heads(2, 2, 128), cores=1, fp8_cache=fp8_cache))
        bench.attend.trace(*bench.step(IDLE, np.zeros((5, 5)), bench.pool, 1, [np.zeros((1, 1, 2, 128))] * 3))
    assert keys[0].endswith("dtype=float32") and keys[1:] == [f"{keys[0]} cache=fp8"]


def test_every_fp8_code_is_read_as_ml_dtypes_reads_it():
    codes = np.arange(-128, 128).astype(np.int8)
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(
        np.asarray(jit(fp8.from_codes)(codes))[np.isfinite(values)], values[np.isfinite(values)]
    )


def test_fp8_rounds_to_the_nearest_code_and_clips_what_is_beyond_the_largest():
    rng, scales = np.random.default_rng(0), np.float32([0.25, 4])
    x = (rng.normal(size=(64, 2, 64)) * 2.0 ** rng.integers(-12, 14, (64, 2, 64))).astype(np.float32)
    expected = np.clip(x / scales[:, None], -448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(np.asarray(jit(fp8.quantize)(x, scales)).view(np.int8), expected.view(np.int8))


def score_errors(keys, rounded, queries):
    """The typical error of any token's query on any token's key."""
    return np.einsum("thd,shd->hts", queries, np.asarray(rounded, np.float64) - keys).std()


@pytest.mark.parametrize(("in_common", "most"), [(4, 0.6), (0, 1.1)], ids=["alike", "unrelated"])
def test_keys_rounded_for_their_queries_give_truer_scores_if_queries_are_alike_and_cost_little_if_not(in_common, most):
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(64) < 2, 8, 1)  # real models have a few large channels
    means = in_common * sizes * rng.choice([-1, 1], (2, 2, 64))
    q, k = (np.float32(mean + 2 * rng.normal(size=(200, 2, 64))) for mean in means)
    nearest = k.astype(ml_dtypes.float8_e4m3fn)
    assert score_errors(k, jit(fp8.quantize_for_queries)(k, q), q) < most * score_errors(k, nearest, q)


def test_no_query_moves_a_key_far():
    k = np.float32(np.random.default_rng(0).normal(size=(4, 1, 64)))
    k[3, 0, 0] = 1e6
    q = np.float32([[np.zeros(64)], [np.eye(64)[0]], [np.eye(64)[0] + 1e-3], [np.ones(64)]])
    rounded, clipped = np.asarray(jit(fp8.quantize_for_queries)(k, q), np.float32), np.clip(k, -448, 448)
    assert (np.linalg.norm(rounded - clipped, axis=-1) < np.linalg.norm(k[0]) / 16).all()


def test_a_page_table_too_large_for_a_tpu_is_refused_with_advice():
    bench = Bench(tpu, Case(heads(9, 3, 64), page_size=16))
    *args, layout = bench.step(IDLE, np.zeros((256, 2048)), bench.pool, 1, [np.zeros((1, 1, n, 64)) for n in (9, 3, 3)])
    with pytest.raises(InvalidOption, match=r"page_size=16 .* lower max_num_seqs"):
        bench.attend(*args, layout)


def test_pages_that_split_a_tpus_registers_are_refused_with_advice():
    bench = Bench(tpu, Case(heads(8, 1, 64, sinks=True), page_size=16, fp8_cache=True))
    args = bench.step(IDLE, np.zeros((5, 5)), bench.pool, 1, [np.zeros((1, 1, n, 64)) for n in (8, 1, 1)])
    with pytest.raises(InvalidOption, match=r"page_size=16 .* a multiple of 32"):
        jit(partial(tpu.attend, spec=bench.case.spec, sinks=bench.sinks, hardware=Hardware("tpu"))).trace(*args)
