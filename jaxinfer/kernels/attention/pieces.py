"""Attention for a few tokens a sequence, on a CPU, which takes longer to copy keys for a matmul than to use them.

A piece is one token and a run of its sequence's keys. The pieces of all sequences form one list, and each turn of a
loop spreads the next few over the threads. Keys are read where they lie. A sequence's tokens take each run one after
another, so only the first waits for memory.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.pool import read_keys, read_values
from jaxinfer.kernels.attention.softmax import MASKED, Queries, Softmax
from jaxinfer.kernels.loops import IN_BOUNDS, sums_in_one_loop

RUN = 16
PIECES_A_TOKEN, MOST_PIECES = 8, 32  # in a turn
LARGEST_GROUP = 8  # of query heads for a KV head, since each has a sum in a register

ByKey = Float[Array, "pieces kv_heads group run"]


class Pieces(NamedTuple):
    token: Int[Array, " pieces"]
    cache_indices: Int[Array, "pieces run"]
    visible: Bool[Array, "pieces run"]


def attend_in_pieces(
    softmax: Softmax,
    wanted: Bool[Array, " seqs"],
    first_keys: Int[Array, " seqs"],
    queries: Queries,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
) -> Softmax:
    """Add the keys of the `wanted` sequences, from `first_keys` on."""
    size, page_size = min(PIECES_A_TOKEN * len(queries), MOST_PIECES), pool.shape[1]
    tokens = jnp.diff(layout.starts)
    counts = jnp.where(wanted, tokens * lax.div(layout.lengths - first_keys + RUN - 1, RUN), 0)
    ends = jnp.cumsum(counts)
    by_sequence = jnp.stack([ends - counts, layout.starts[:-1], tokens, first_keys, layout.lengths], axis=1)

    def pieces_of(turn: Array) -> Pieces:
        """Those past the end of the list go on with its last sequence, and see nothing."""
        piece = turn * size + jnp.arange(size)[:, None]
        seq = (ends <= jnp.minimum(piece, ends[-1] - 1)).sum(axis=1)
        first_piece, first_token, tokens, first_key, length = jnp.split(by_sequence.at[seq].get(**IN_BOUNDS), 5, axis=1)
        run, row = lax.div(piece - first_piece, tokens), lax.rem(piece - first_piece, tokens)
        key = first_key + run * RUN + jnp.arange(RUN)
        # What lies past the end may be NaN, which a weight of 0 would keep. So the last key is read again instead.
        page, offset = _divmod(jnp.minimum(key, length - 1), page_size)
        cache_indices = layout.pages.at[seq[:, None], page].get(**IN_BOUNDS) * page_size + offset
        return Pieces((first_token + row)[:, 0], cache_indices, spec.sees(length - tokens + row, key))

    def add_pieces(turn: Array, softmax: Softmax) -> Softmax:
        token, cache_indices, visible = lax.optimization_barrier(pieces_of(turn))
        scores = _scores(queries.at[token].get(**IN_BOUNDS), pool, cache_indices, spec)
        scores = lax.optimization_barrier(jnp.where(visible[:, None, None], scores, MASKED))
        top = softmax.top.at[token].max(scores.max(axis=-1, keepdims=True), **IN_BOUNDS)
        weights, decay = jnp.exp(scores - top.at[token].get(**IN_BOUNDS)), jnp.exp(softmax.top - top)
        total = (softmax.total * decay).at[token].add(weights.sum(axis=-1, keepdims=True), **IN_BOUNDS)
        weighted = (softmax.weighted * decay).at[token].add(_weigh(weights, pool, cache_indices, spec), **IN_BOUNDS)
        return Softmax(top, total, weighted)

    return lax.fori_loop(0, lax.div(ends[-1] + size - 1, size), add_pieces, softmax)


def _scores(q: Queries, pool: Array, cache_indices: Int[Array, "pieces run"], spec: AttentionSpec) -> ByKey:
    keys, q = read_keys(pool, _divmod(cache_indices, pool.shape[1]), spec), lax.optimization_barrier(q)
    by_member = sums_in_one_loop([keys * q[:, None, :, member] for member in range(q.shape[2])])
    return jnp.stack(by_member).transpose(1, 3, 0, 2)


def _weigh(weights: ByKey, pool: Array, cache_indices: Int[Array, "pieces run"], spec: AttentionSpec) -> Queries:
    """XLA vectorises a `sum` only along the last axis, so this adds whole arrays. It would copy values that several
    heads use, so each head of a group looks them up for itself.
    """
    by_key = jnp.broadcast_to(cache_indices.T[:, :, None], (RUN, len(cache_indices), weights.shape[2]))
    by_key, weights = lax.optimization_barrier((by_key, weights))
    values = [read_values(pool, _divmod(indices, pool.shape[1]), spec).swapaxes(1, 2) for indices in by_key]
    return lax.optimization_barrier(reduce(jnp.add, [values[key] * weights[..., key, None] for key in range(RUN)]))


def _divmod(index: Array, size: int) -> tuple[Array, Array]:
    """Of an index that is not negative, which `jnp.divmod` would test for in the innermost loop."""
    return lax.div(index, size), lax.rem(index, size)
