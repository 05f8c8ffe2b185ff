"""Attention by matmuls: a tile of tokens against a block of keys at a time, which is gathered from its pages."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.pool import read as read_xla_pool
from jaxinfer.kernels.attention.softmax import MASKED, Queries, Softmax
from jaxinfer.kernels.loops import for_each

Reader = Callable[[Array, Array, AttentionSpec], tuple[Array, Array]]
"""A back end's `read`."""


class Tile(NamedTuple):
    """Some of a run of the step's tokens, and the keys that they are to see."""

    start: Int[Array, ""]  # of the run
    position: Int[Array, ""]  # of that token in its sequence; the others count on from it
    rows: Bool[Array, " size"]  # which of its tokens take part
    seq: Int[Array, ""]  # whose page table holds the keys
    first_key: Int[Array, ""]
    end_key: Int[Array, ""]


def attend_tiles(
    softmax: Softmax, tiles: Tile, keys: int, queries: Queries, pool: Array, layout: Layout, spec: AttentionSpec
) -> Softmax:
    """Each field of `tiles` has one more axis. A block holds about so many `keys`."""

    def add_tile(index: Array, softmax: Softmax) -> Softmax:
        return attend_tile(softmax, Tile(*(field[index] for field in tiles)), keys, queries, pool, layout, spec)

    return for_each(tiles.rows.any(axis=1), add_tile, softmax)


def attend_tile(
    softmax: Softmax,
    tile: Tile,
    keys: int,
    queries: Queries,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    read: Reader = read_xla_pool,
) -> Softmax:
    pages_per_block = max(1, keys // pool.shape[1])
    block = pages_per_block * pool.shape[1]

    def own_rows(array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, tile.start, len(tile.rows))

    q, positions = own_rows(queries).transpose(1, 2, 0, 3), tile.position + jnp.arange(len(tile.rows))

    def add_block(index: Array, state: Softmax) -> Softmax:
        """The state's tokens are its third axis, as a matmul gives them."""
        columns = index * block + jnp.arange(block)
        pages = layout.pages.at[tile.seq, index * pages_per_block + jnp.arange(pages_per_block)].get(mode="clip")
        wanted = (columns >= tile.first_key) & (columns < tile.end_key)
        keys, values = (part.reshape(block, spec.kv_heads, -1) for part in read(pool, pages, spec))
        values = jnp.where(wanted[:, None, None], values, 0)  # the others may be NaN, which a weight of 0 would keep
        keys, values = lax.optimization_barrier((keys.swapaxes(0, 1), values.swapaxes(0, 1)))

        visible = wanted & spec.sees(positions[:, None], columns)
        scores = jnp.where(visible, jnp.einsum("hgrd,hcd->hgrc", q, keys, precision="highest"), MASKED)
        top = jnp.maximum(state.top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - top), jnp.exp(state.top - top)
        weighted = jnp.einsum("hgrc,hcd->hgrd", weights, values, precision="highest")
        return Softmax(
            top, state.total * decay + weights.sum(axis=-1, keepdims=True), state.weighted * decay + weighted
        )

    def put_back(whole: Array, part: Array) -> Array:
        part = jnp.where(tile.rows[:, None, None, None], part.transpose(2, 0, 1, 3), own_rows(whole))
        return lax.dynamic_update_slice_in_dim(whole, part, tile.start, 0)

    before = jax.tree.map(lambda whole: own_rows(whole).transpose(1, 2, 0, 3), softmax)
    after = lax.fori_loop(tile.first_key // block, -(-tile.end_key // block), add_block, before)
    return jax.tree.map(put_back, softmax, after)
