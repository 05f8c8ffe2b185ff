"""Paged attention for NVIDIA GPUs from Ampere on: one Pallas-Triton kernel for prefill, decode and both together.

A row is one token's query for one head. A block takes a tile of one sequence's rows, all of which share a KV head, and
streams that head's keys and values past them with an online softmax. When a step has too few tiles to fill the card,
each tile's keys are split among several blocks, whose results are merged afterwards.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxinfer.kernels import triton
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout

LOG2_E = math.log2(math.e)  # scores are kept in base 2, in which the hardware exponentiates
NO_SCORE = -1e30  # finite, so that a row that has seen no key yet gives no NaN
MAX_SPLITS = 128


class Blocking(NamedTuple):
    rows: int  # in a tile
    keys: int  # read at a time
    tiles: int  # the most that a step can need
    splits: int  # blocks that share a tile's keys
    warps: int


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    if triton.side(spec.value_dim) * jnp.dtype(dtype).itemsize > 1024:
        return f"heads of {spec.value_dim} in {jnp.dtype(dtype).name} do not fit in shared memory"
    return None


def page_size(max_num_seqs: int, max_model_len: int) -> int:
    return 16  # every key is addressed by itself, so small pages cost nothing


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A token's slot holds its keys, then its values."""
    heads = spec.kv_heads if spec.latent_dim else 2 * spec.kv_heads
    return jax.ShapeDtypeStruct((pages, page_size, heads, spec.head_dim), dtype)


def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"] | None,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    device: jax.Device,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    entries = k if v is None else jnp.concatenate([k, v], axis=1)
    slots = pool.reshape(-1, *pool.shape[2:]).at[layout.slots].set(entries.astype(pool.dtype), mode="clip")
    pool = slots.reshape(pool.shape)

    tokens = q.shape[0]
    blocking = _blocking(spec, tokens, layout.lengths.shape[0], pool.dtype.itemsize, device)
    tiles = triton.cut_into_tiles(layout.starts * (spec.heads // spec.kv_heads), blocking.rows, blocking.tiles)
    shape = (blocking.splits, tokens, spec.heads)
    results = (
        jax.ShapeDtypeStruct((*shape, spec.value_dim), q.dtype if blocking.splits == 1 else jnp.float32),
        jax.ShapeDtypeStruct(shape, jnp.float32),
    )
    grid = (blocking.tiles, spec.kv_heads, blocking.splits)
    kernel = triton.launch(partial(_kernel, spec, blocking), "paged_attention", results, grid, blocking.warps, device)
    parts, log_sums = kernel(tiles, layout.lengths, layout.pages, q.astype(pool.dtype), pool, sinks)
    if blocking.splits == 1:
        return jnp.where(layout.live[:, None, None], parts[0], 0), pool  # no block writes the padding
    out = jax.ShapeDtypeStruct(parts.shape[1:], q.dtype)
    warps = 1 if blocking.splits <= 8 else 4
    merge = triton.launch(_merge_kernel, "merge_attention", out, (tokens, spec.heads), warps, device)
    return merge(layout.starts, parts, log_sums), pool


def _blocking(spec: AttentionSpec, tokens: int, seqs: int, itemsize: int, device: jax.Device) -> Blocking:
    group = spec.heads // spec.kv_heads
    width = triton.side(spec.value_dim)
    # Small steps are mostly decode, where a tile need only hold one token's heads. Tall tiles reuse keys in prefill,
    # and at 64 rows the tensor cores still outrun memory, so decode loses little in a mixed step.
    wanted = group if tokens <= 64 else max(group, 64 if tokens <= 512 else 128)
    keys = triton.side(64, most=triton.TILE_BYTES // (width * itemsize))
    rows = triton.side(wanted, most=2 * triton.TILE_BYTES // (width * itemsize))
    fewest = pl.cdiv(tokens * group, rows)
    most = min(tokens * pl.cdiv(group, rows), fewest + min(seqs, tokens) - 1)
    splits = min(MAX_SPLITS, pl.cdiv(triton.blocks_to_fill(device), fewest * spec.kv_heads))
    if tokens > 512:  # merging would cost more than it saves
        splits = 1
    return Blocking(rows, keys, most, splits, warps=8 if rows * width > 64 * 128 else 4)


def _kernel(
    spec: AttentionSpec,
    blocking: Blocking,
    tiles: triton.Tiles,
    lengths: Any,
    pages: Any,
    q: Any,
    pool: Any,
    sinks: Any,
    out: Any,
    log_sums: Any,
) -> None:
    tile, kv_head, split = (pl.program_id(axis) for axis in range(3))
    seq, first_row, end_row = (field[tile] for field in tiles)
    group, page_size = spec.heads // spec.kv_heads, pool.shape[1]

    def columns(ref: Any, index: tuple[Array, ...], live: Array, start: int, stop: int) -> Array:
        column = start + jnp.arange(triton.side(stop - start))[None, :]
        return triton.load(ref, (*index, column), live[:, None] & (column < stop))

    @pl.when(first_row < end_row)
    def _() -> None:
        row = first_row + jnp.arange(blocking.rows)
        live, token, head = row < end_row, lax.div(row, group), kv_head * group + lax.rem(row, group)
        to_position = lengths[seq] - lax.div(end_row, group)
        position = (token + to_position)[:, None]

        # The keys that any row of the tile sees, and this block's share of them.
        stop = lax.div(jnp.minimum(first_row + blocking.rows, end_row) - 1, group) + to_position + 1
        start = jnp.maximum(lax.div(first_row, group) + to_position + 1 - spec.window, 0) if spec.window else 0
        share = pl.cdiv(stop - start, blocking.splits * blocking.keys) * blocking.keys
        start += split * share
        stop = jnp.minimum(stop, start + share)

        # With MLA, a key is a latent, which is also the value, followed by a rotary part.
        query = partial(columns, q, (token[:, None], head[:, None]), live)
        queries = query(0, spec.value_dim)
        rotary_queries = query(spec.value_dim, spec.head_dim) if spec.head_dim > spec.value_dim else None

        def visit(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = state
            at = start + step * blocking.keys + jnp.arange(blocking.keys)
            cached = at < stop  # what lies beyond is stale, and is never read
            page = triton.load(pages, (seq, lax.div(at, page_size)), cached)
            slot = (page[:, None], lax.rem(at, page_size)[:, None])
            keys = columns(pool, (*slot, kv_head), cached, 0, spec.value_dim)
            scores = triton.dot(queries, keys, transpose=True)
            if rotary_queries is not None:
                rotary_keys = columns(pool, (*slot, kv_head), cached, spec.value_dim, spec.head_dim)
                scores += triton.dot(rotary_queries, rotary_keys, transpose=True)
            seen = at[None, :] <= position
            if spec.window:
                seen &= at[None, :] > position - spec.window
            scores = jnp.where(seen, scores * (spec.scale * LOG2_E), -jnp.inf)

            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            values = keys
            if not spec.latent_dim:
                values = columns(pool, (*slot, spec.kv_heads + kv_head), cached, 0, spec.value_dim)
            weighted = weighted * decay[:, None] + triton.dot(weights.astype(values.dtype), values)
            return new_peak, total * decay + weights.sum(axis=1), weighted

        peak, total = jnp.full(blocking.rows, NO_SCORE, jnp.float32), jnp.zeros(blocking.rows, jnp.float32)
        if sinks is not None:  # the first split starts as if it had seen a key whose value is zero
            peak = jnp.where(split == 0, triton.load(sinks, (head,), live).astype(jnp.float32) * LOG2_E, peak)
            total = jnp.where(split == 0, 1.0, total)
        steps = pl.cdiv(jnp.maximum(stop - start, 0), blocking.keys)
        peak, total, weighted = lax.fori_loop(0, steps, visit, (peak, total, jnp.zeros(queries.shape, jnp.float32)))

        total = jnp.where(total == 0, 1.0, total)  # no key in this split: NO_SCORE gives it no share
        column = jnp.arange(queries.shape[1])[None, :]
        index = (split, token[:, None], head[:, None], column)
        triton.store(out, index, weighted / total[:, None], live[:, None] & (column < spec.value_dim))
        triton.store(log_sums, (split, token, head), peak + jnp.log2(total), live)


def _merge_kernel(starts: Any, parts: Any, log_sums: Any, out: Any) -> None:
    """Weigh each split's result by its share of the softmax's denominator. XLA would take four launches."""
    token, head = pl.program_id(0), pl.program_id(1)
    splits, _, _, value_dim = parts.shape
    split, column = jnp.arange(pl.next_power_of_2(splits)), jnp.arange(triton.side(value_dim))
    written = (split < splits) & (token < starts[starts.shape[0] - 1])  # padding was not, and comes out as zeros
    logs = jnp.where(written, triton.load(log_sums, (split, token, head), written), NO_SCORE)
    shares = jnp.exp2(logs - logs.max())
    inside = written[:, None] & (column[None, :] < value_dim)
    weighted = triton.load(parts, (split[:, None], token, head, column[None, :]), inside) * shares[:, None]
    triton.store(out, (token, head, column), weighted.sum(axis=0) / shares.sum(), column < value_dim)
