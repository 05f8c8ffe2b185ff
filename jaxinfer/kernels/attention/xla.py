"""Paged attention in plain XLA: an online softmax, in loops whose trip counts come from the live lengths.

A long chunk is taken a tile at a time, by matmuls, and so is a prefix that the short chunks share. Each token of a
short chunk then sees the rest of its keys by itself.
"""

from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.attention.blocks import Tile, attend_tiles
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.pieces import LARGEST_GROUP, attend_in_pieces
from jaxinfer.kernels.attention.pool import pool_shape, read, write
from jaxinfer.kernels.attention.prefix import SharedPrefix, shared_prefix
from jaxinfer.kernels.attention.softmax import Softmax
from jaxinfer.kernels.hardware import Hardware

__all__ = ["attend", "page_size", "pool_shape", "read", "unsupported", "write"]

PAGE_SIZE = 16
TILE, KEY_BLOCK = 64, 128
TALL_TILE, TALL_FROM = 256, 384  # for as many keys at a time. XLA gives a smaller matmul only one of a CPU's threads
SHORT_CHUNK = 32  # where tokens can be taken in pieces. Elsewhere only a single token is short
# A shared prefix is worth a tile if so many queries read each of its keys, and so many keys need not be read again.
FEWEST_SHARERS, LEAST_SHARED = 16, 1024


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    return None


def page_size(max_num_seqs: int, max_model_len: int) -> int:
    return PAGE_SIZE


def attend(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"] | None,
    v: Float[Array, "tokens kv_heads dim"] | None,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    hardware: Hardware,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    if k is not None:
        pool = write(k, v, pool, layout.cache_indices, spec)
    tokens = len(q)
    queries = q.astype(jnp.float32).reshape(tokens, spec.kv_heads, -1, spec.head_dim) * spec.scale
    add_tiles = partial(attend_tiles, queries=queries, pool=pool, layout=layout, spec=spec)
    in_pieces = hardware.platform == "cpu" and spec.heads <= LARGEST_GROUP * spec.kv_heads
    longest_short = SHORT_CHUNK if in_pieces else 1

    counts = jnp.diff(layout.starts)
    cached = layout.lengths - counts
    short = (counts > 0) & (counts <= longest_short)
    first_keys = spec.first_key(cached)
    softmax = Softmax.start(tokens, spec, sinks)

    tall = counts > (TALL_FROM if tokens > TALL_FROM else tokens)
    if tokens > TALL_FROM:
        softmax = add_tiles(softmax, _chunk_tiles(layout, tall, TALL_FROM, TALL_TILE, spec), TALL_TILE)

    long = (counts > longest_short) & ~tall
    lists = [_chunk_tiles(layout, long, longest_short, TILE, spec)] if tokens > longest_short else []
    fewest_tokens = max(2, -(-FEWEST_SHARERS * spec.kv_heads // spec.heads))
    if tokens >= fewest_tokens and not spec.window:
        prefix = shared_prefix(layout, pool.shape[1], longest_short, fewest_tokens, LEAST_SHARED)
        first_keys = prefix.by_sequence
        lists.append(_prefix_tiles(layout, prefix))
    if lists:
        softmax = add_tiles(softmax, Tile(*map(jnp.concatenate, zip(*lists, strict=True))), KEY_BLOCK)

    if in_pieces:
        softmax = attend_in_pieces(softmax, short, first_keys, queries, pool, layout, spec)
    else:
        lone = Tile(layout.starts[:-1], cached, short[:, None], jnp.arange(len(short)), first_keys, layout.lengths)
        softmax = add_tiles(softmax, lone, KEY_BLOCK)
    return softmax.result().reshape(tokens, spec.heads, spec.value_dim).astype(q.dtype), pool


def _chunk_tiles(
    layout: Layout, long: Bool[Array, " seqs"], longer_than: int, height: int, spec: AttentionSpec
) -> Tile:
    """Tiles that cover the `long` chunks, and then some with no rows."""
    tokens = len(layout.positions)
    size = min(tokens, height)
    counts = jnp.where(long, (jnp.diff(layout.starts) + size - 1) // size, 0)
    ends = jnp.cumsum(counts)
    tile = jnp.arange(tokens // size + min(len(long), tokens // (longer_than + 1)))
    seq = (ends[:-1] <= tile[:, None]).sum(axis=1)
    first = layout.starts[seq] + (tile - (ends - counts)[seq]) * size
    end = jnp.minimum(first + size, layout.starts[seq + 1])
    start, rows = _place(first, end, size, tokens)
    to_position = layout.lengths[seq] - layout.starts[seq + 1]
    rows &= (tile < ends[-1])[:, None]
    return Tile(start, start + to_position, rows, seq, spec.first_key(first + to_position), end + to_position)


def _prefix_tiles(layout: Layout, prefix: SharedPrefix) -> Tile:
    """Tiles that cover the step. The tokens that share the prefix take part, as if they all came right after it."""
    tokens = len(layout.positions)
    size = min(tokens, TILE)
    shares = prefix.by_token(layout) > 0
    first = jnp.arange(0, tokens, size)
    start, rows = _place(first, first + size, size, tokens)
    rows &= shares[start[:, None] + jnp.arange(size)]
    leader, length = jnp.full_like(first, prefix.leader), jnp.full_like(first, prefix.length)
    return Tile(start, length, rows, leader, jnp.zeros_like(first), length)


def _place(first: Array, end: Array, size: int, tokens: int) -> tuple[Int[Array, " tiles"], Bool[Array, "tiles size"]]:
    """Where tiles start so as to hold tokens `first` to `end` without overhanging the step, and which rows they are."""
    start = jnp.minimum(first, tokens - size)
    token = start[:, None] + jnp.arange(size)
    return start, (token >= first[:, None]) & (token < end[:, None])
