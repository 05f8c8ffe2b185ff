"""Paged attention in plain XLA: an online softmax over blocks of pages, with trip counts taken from live lengths."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxinfer.kernels.attention.blocks import PAGE_SIZE, Gathered, InPlace
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.loops import for_each

QUERY_TILE = 64
KEY_BLOCK = 128
MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    return None


def page_size(max_num_seqs: int, max_model_len: int) -> int:
    return PAGE_SIZE


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A token's row holds each head's key and then its value.

    At every step, XLA would widen a whole bfloat16 pool on a CPU, so that is kept as bits; and on a TPU it would
    transpose a pool that had an axis for heads.
    """
    width = spec.head_dim if spec.latent_dim else 2 * spec.head_dim
    stored = jnp.uint16 if dtype == jnp.bfloat16 else dtype
    return jax.ShapeDtypeStruct((pages, page_size, spec.kv_heads * width), stored)


def attend(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"] | None,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    device: jax.Device,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    entries = (k if v is None else jnp.concatenate([k, v], axis=-1)).reshape(len(k), -1)
    if pool.dtype == jnp.uint16:
        entries = lax.bitcast_convert_type(entries.astype(jnp.bfloat16), jnp.uint16)
    pool = pool.at[jnp.divmod(layout.slots, pool.shape[1])].set(entries.astype(pool.dtype), mode="promise_in_bounds")

    tokens = q.shape[0]
    queries = q.astype(jnp.float32).reshape(tokens, spec.kv_heads, -1, spec.head_dim) * spec.scale

    def tile_of(size: int, seq: Array, first: Array, out: Array) -> Array:
        """Attend for the tokens of `seq` from `first` on, `size` at most."""
        start = jnp.minimum(first, tokens - size)
        rows = start + jnp.arange(size)
        end = layout.starts[seq + 1]
        offset = layout.lengths[seq] - end  # from a row of the step to its position in the sequence
        span = first + offset, jnp.minimum(first + size, end) + offset
        tile = lax.dynamic_slice_in_dim(queries, start, size)
        reader = InPlace if device.platform == "cpu" and InPlace.suits(size, pool, spec) else Gathered
        result = _attend_tile(tile, rows + offset, span, pool, layout.pages, seq, spec, sinks, reader)
        ours = ((rows >= first) & (rows < end))[:, None, None, None]
        result = jnp.where(ours, result, lax.dynamic_slice_in_dim(out, start, size))
        return lax.dynamic_update_slice_in_dim(out, result, start, 0)

    def prefill(seq: Array, out: Array) -> Array:
        first, size = layout.starts[seq], min(tokens, QUERY_TILE)
        return lax.fori_loop(0, -(-counts[seq] // size), lambda i, out: tile_of(size, seq, first + i * size, out), out)

    def decode(seq: Array, out: Array) -> Array:
        return tile_of(1, seq, layout.starts[seq], out)

    out, counts = jnp.zeros((*queries.shape[:-1], spec.value_dim), jnp.float32), jnp.diff(layout.starts)
    if tokens == 1:
        out = tile_of(1, jnp.int32(0), jnp.int32(0), out)
    else:
        out = for_each(counts > 1, prefill, for_each(counts == 1, decode, out))
    return out.reshape(tokens, spec.heads, spec.value_dim).astype(q.dtype), pool


def _attend_tile(
    q: Float[Array, "rows kv_heads group dim"],
    positions: Array,
    span: tuple[Array, Array],
    pool: Array,
    table: Array,
    seq: Array,
    spec: AttentionSpec,
    sinks: Array | None,
    reader: type[InPlace | Gathered],
) -> Float[Array, "rows kv_heads group value_dim"]:
    """`span` is the range of positions that the real rows of the tile cover."""
    pages_per_block = max(1, KEY_BLOCK // pool.shape[1])
    block = pages_per_block * pool.shape[1]
    oldest = jnp.maximum(span[0] - spec.window + 1, 0) if spec.window else 0
    q = q.transpose(1, 2, 0, 3)

    def fold(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, acc = carry
        columns = index * block + jnp.arange(block)
        pages = table.at[seq, index * pages_per_block + jnp.arange(pages_per_block)].get(mode="clip")
        cached = reader(pool, pages, columns < span[1], spec)
        distance = positions[:, None] - columns
        visible = (distance >= 0) & (distance < spec.window) if spec.window else distance >= 0
        scores = jnp.where(visible, cached.scores(q), MASKED)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        return new_top, total * decay + weights.sum(axis=-1, keepdims=True), acc * decay + cached.weigh(weights)

    shape = (*q.shape[:-1], 1)
    top, total = jnp.full(shape, MASKED, jnp.float32), jnp.zeros(shape, jnp.float32)
    if sinks is not None:
        top, total = jnp.broadcast_to(sinks.astype(jnp.float32).reshape(*shape[:2], 1, 1), shape), total + 1
    acc = jnp.zeros((*q.shape[:-1], spec.value_dim), jnp.float32)
    _, total, acc = lax.fori_loop(oldest // block, -(-span[1] // block), fold, (top, total, acc))
    return (acc / total).transpose(2, 0, 1, 3)
