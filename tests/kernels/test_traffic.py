"""What the GPU kernels and our TPU attention read, counted load by load under the interpreter."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxinfer.kernels import triton
from jaxinfer.kernels.attention import gpu as attention
from jaxinfer.kernels.attention import tpu
from jaxinfer.kernels.attention.fp8 import FP8
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts import gpu as experts
from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.layers.activation import Glu
from tests.kernels.interpreters import as_hopper, jit, stand_in

CARD = stand_in(attention, cores=8)
HOPPER = as_hopper(CARD)


@pytest.fixture
def read(monkeypatch):
    """Runs a function, and gives the elements that it loaded from the arrays of each shape."""
    counts, load = Counter(), triton.load

    def counted(ref, index, mask):
        value, shape = load(ref, index, mask), ref.shape
        jax.debug.callback(lambda count: counts.update({shape: int(count)}), jnp.broadcast_to(mask, value.shape).sum())
        return value

    def run(function, *args):
        jax.block_until_ready(jit(function)(*args))
        jax.effects_barrier()
        return counts

    monkeypatch.setattr(triton, "load", counted)
    return run


@pytest.mark.parametrize(("window", "keys"), [(None, 300 + 17), (100, 100 + 17)])
def test_decode_reads_each_key_and_value_in_view_once_for_all_heads_that_share_it(read, window, keys):
    spec = AttentionSpec(16, 2, 32, 1.0, window)
    pool, q, k = np.zeros((65, 16, 4, 32), np.float32), np.zeros((2, 16, 32)), np.zeros((2, 2, 32))
    layout = [299, 16], [315, 544], [0, 1, 2], [300, 17], np.arange(1, 65).reshape(2, 32), [2]
    attend = partial(attention.attend, spec=spec, sinks=None, hardware=CARD)
    assert read(attend, q, k, k, pool, Layout(*map(np.int32, layout)))[pool.shape] == keys * 2 * 2 * 32


@pytest.mark.parametrize(
    ("card", "heads", "cache", "times"),
    [(HOPPER, 128, jnp.bfloat16, 2), pytest.param(CARD, 32, FP8, 1, marks=pytest.mark.slow)],
    ids=["hopper", "workstation-fp8"],
)
def test_a_latent_is_read_once_as_key_and_value_for_as_many_heads_as_registers_hold(read, card, heads, cache, times):
    spec = AttentionSpec(heads, 1, 576, 1.0, latent_dim=512)
    like = attention.pool_shape(spec, 9, 16, cache)
    pool, q = np.zeros(like.shape, like.dtype), np.zeros((2, heads, 576), jnp.bfloat16)
    layout = [49, 16], [0, 0], [0, 1, 2], [50, 17], np.arange(1, 9).reshape(2, 4), [2]
    attend = partial(attention.attend, spec=spec, sinks=None, hardware=card)
    counts = read(attend, q, None, None, pool, Layout(*map(np.int32, layout)))
    assert counts[pool.shape] == times * (50 + 17) * pool.shape[-1]


@pytest.mark.parametrize(("common", "keys"), [(0, 4 * 170), (10, 160 + 4 * 10)], ids=["apart", "shared"])
def test_sequences_whose_queries_fit_one_tile_read_their_common_pages_once(read, common, keys):
    spec, pages = AttentionSpec(8, 2, 32, 1.0), np.arange(1, 45).reshape(4, 11)
    pages[:, :common] = pages[0, :common]
    pool, q, k = np.zeros((45, 16, 4, 32), np.float32), np.zeros((4, 8, 32)), np.zeros((4, 2, 32))
    layout = [169] * 4, pages[:, -1] * 16 + 9, range(5), [170] * 4, pages, [4]
    attend = partial(attention.attend, spec=spec, sinks=None, hardware=CARD)
    assert read(attend, q, k, k, pool, Layout(*map(np.int32, layout)))[pool.shape] == keys * 2 * 2 * 32


@pytest.mark.parametrize("chosen", [[[5, 2]], [[5, 2], [2, 5], [-1, 2], [2, 8]]], ids=["one_token", "four"])
def test_only_the_chosen_experts_are_read_and_each_once(read, chosen):
    weights, chosen = ExpertWeights(np.zeros((8, 48, 600)), np.zeros((8, 600, 24))), np.int32(chosen)
    run = partial(experts.experts, activation=Glu("silu"), hardware=CARD)
    counts = read(run, np.zeros((len(chosen), 600)), chosen, np.ones(chosen.shape), weights)
    assert [counts[stack.shape] for stack in weights[:2]] == [2 * stack[0].size for stack in weights[:2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "in_view"),
    [
        (AttentionSpec(128, 1, 576, 1.0, latent_dim=512), [*range(1, 11), 11, 12, 21]),
        (AttentionSpec(16, 2, 64, 1.0, window=100, sinks=True), [8, 9, 10, 11, 12, 21]),
    ],
    ids=["latent", "window"],
)
def test_a_tpu_copies_each_page_in_view_once_for_all_heads_and_drafts(monkeypatch, spec, in_view):
    copied, make_copy = [], pltpu.make_async_copy

    def recorded(page, place, semaphore):
        jax.debug.callback(lambda number: copied.append(int(number)), page[...][0, 0].astype(jnp.float32))
        return make_copy(page, place, semaphore)

    monkeypatch.setattr(pltpu, "make_async_copy", recorded)
    like = tpu.pool_shape(spec, 31, 64, jnp.bfloat16)
    pool = np.broadcast_to(np.arange(31)[:, None, None], like.shape).astype(like.dtype)  # a page holds its number
    layout = [599, 62, 63, 64, 5], [0] * 5, [0, 1, 4, 5], [600, 65, 6], np.arange(1, 31).reshape(3, 10), [3]
    q, sinks = np.zeros((5, spec.heads, spec.head_dim), jnp.bfloat16), np.zeros(spec.heads) if spec.sinks else None
    attend = partial(tpu.attend, spec=spec, sinks=sinks, hardware=stand_in(tpu))
    jax.block_until_ready(jit(attend)(q, None, None, pool, Layout(*map(np.int32, layout))))
    jax.effects_barrier()
    assert Counter(copied) == dict.fromkeys(in_view, 2)  # each copy is named to start it, and again to wait for it
