"""What the GPU kernels read, counted load by load under the interpreter."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.kernels import triton
from jaxinfer.kernels.attention import gpu as attention
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts import gpu as experts
from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.layers.activation import Glu
from tests.kernels.interpreters import jit, stand_in

CARD = stand_in(attention, cores=8)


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
