"""Paged attention for NVIDIA GPUs from Ampere on: one Pallas-Triton kernel for prefill, decode and both together.

A row is one token's query for one head. A block takes a tile of one sequence's rows, all of which share a KV head, and
streams that head's keys and values past them with an online softmax. When a step has too few tiles to fill the card,
each tile's keys are split among several blocks, whose results are merged afterwards.

Such a step also reads a shared prefix with tiles of its own, whose rows come from several sequences. They are part of
the same launch, and their results are more splits to merge. Without a shared prefix they end at once.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.attention import fp8
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.prefix import shared_prefix
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul.gpu_codes import Decoder

LOG2_E = math.log2(math.e)  # scores are kept in base 2, in which the hardware exponentiates
NO_SCORE = -1e30  # finite, so that a row that has seen no key yet gives no NaN
MAX_SPLITS = 128
LEAST_SHARED = 256  # keys that a shared prefix must save reading
MOST_SUMS = 128 * 128  # of a tile, since they must stay in registers
SCRATCH_BYTES = 4 * 1024  # of shared memory, for page numbers and for sums across warps
# An fp8 pool holds two codes an element. As bytes, one of 2 to 4 GiB would be out of reach: see `triton.can_index`.
CODE_PAIR = jnp.int16


class Blocking(NamedTuple):
    rows: int  # in a tile
    keys: int  # read at a time
    splits: int  # blocks that share a tile's keys
    warps: int
    stages: int  # page numbers take half of the pipeline, so 3 gives keys one buffer, 5 two and 7 three


class Sharing(NamedTuple):
    """How a step reads its shared prefix."""

    tiles: triton.Tiles  # of all the step's rows. Their group is a sequence whose page table holds the prefix
    length: Int[Array, "1"]
    by_token: Int[Array, " tokens"]  # that length, or 0 for a token that does not share it


class MergeBlocking(NamedTuple):
    columns: int  # of one head's result
    warps: int


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    if triton.side(spec.value_dim) * jnp.dtype(dtype).itemsize > 1024:
        return f"heads of {spec.value_dim} in {jnp.dtype(dtype).name} do not fit in shared memory"
    if spec.scale <= 0:
        return f"the scale of its scores is {spec.scale}, and the kernel needs a positive one"
    return None


def page_size(max_num_seqs: int, max_model_len: int) -> int:
    return 16  # every key is addressed by itself, so small pages cost nothing


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A token's slot holds its keys, then its values."""
    heads = spec.kv_heads if spec.latent_dim else 2 * spec.kv_heads
    if dtype == fp8.FP8:
        return jax.ShapeDtypeStruct((pages, page_size, heads, spec.head_dim // 2), CODE_PAIR)
    return jax.ShapeDtypeStruct((pages, page_size, heads, spec.head_dim), dtype)


def write(k: Array, v: Array | None, pool: Array, cache_indices: Int[Array, " tokens"], spec: AttentionSpec) -> Array:
    entries = k if v is None else jnp.concatenate([k, v], axis=1)
    if spec.pool_heads:
        row = 2 * spec.pool_heads[0], spec.pool_heads[1]
        spare_heads = math.prod(row) // spec.head_dim - entries.shape[1]
        entries = jnp.pad(entries, ((0, 0), (0, spare_heads), (0, 0))).reshape(len(k), *row)
    if pool.dtype == CODE_PAIR:
        entries = lax.bitcast_convert_type(fp8.to_codes(entries).reshape(len(k), *pool.shape[2:], 2), CODE_PAIR)
    rows, entries = pool.reshape(-1, *pool.shape[2:]), entries.astype(pool.dtype)
    if len(k) == 1:  # XLA would turn a scatter into this, after a launch that reads the old row
        return lax.dynamic_update_slice_in_dim(rows, entries, cache_indices[0], axis=0).reshape(pool.shape)
    return rows.at[cache_indices].set(entries, mode="clip").reshape(pool.shape)


def read(pool: Array, pages: Int[Array, " pages"], spec: AttentionSpec) -> tuple[Array, Array]:
    entries = pool.at[pages].get(mode="clip")
    if pool.dtype == CODE_PAIR:
        entries = fp8.from_codes(lax.bitcast_convert_type(entries, jnp.int8).reshape(*entries.shape[:-1], -1))
    entries = entries.astype(jnp.float32)
    return entries[:, :, : spec.kv_heads], entries[:, :, -spec.kv_heads :, : spec.value_dim]


def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"] | None,
    v: Float[Array, "tokens kv_heads head_dim"] | None,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    hardware: Hardware,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    if k is not None:
        pool = write(k, v, pool, layout.cache_indices, spec)
    tokens, seqs, group = len(q), len(layout.lengths), spec.heads // spec.kv_heads
    fp8_cache = pool.dtype == CODE_PAIR
    compute_dtype = q.dtype if fp8_cache else pool.dtype
    blocking = _blocking(spec, tokens, compute_dtype, fp8_cache, hardware)
    fewest_tiles = pl.cdiv(tokens * group, blocking.rows)
    most_tiles = min(tokens * pl.cdiv(group, blocking.rows), fewest_tiles + min(seqs, tokens) - 1)
    tiles = triton.cut_into_tiles(layout.starts * group, blocking.rows, most_tiles)
    sharing = _find_sharing(layout, spec, blocking, pool.shape[1])
    if sharing:
        tiles = triton.Tiles(*map(jnp.concatenate, zip(sharing.tiles, tiles, strict=True)))
    shape = (blocking.splits * (2 if sharing else 1), tokens, spec.heads)
    results = (
        jax.ShapeDtypeStruct((*shape, spec.value_dim), q.dtype if blocking.splits == 1 else jnp.float32),
        jax.ShapeDtypeStruct(shape, jnp.float32),
    )
    body, grid = partial(_kernel, spec, blocking, hardware), (len(tiles.first), spec.kv_heads, blocking.splits)
    kernel = triton.launch(body, "paged_attention", results, grid, hardware, blocking.warps, blocking.stages)
    by_head = pool.reshape(*pool.shape[:2], -1, spec.head_dim // (2 if fp8_cache else 1))  # see `spec.as_pooled`
    parts, log_sums = kernel(tiles, layout.lengths, layout.pages, q.astype(compute_dtype), by_head, sinks, sharing)
    if blocking.splits == 1:
        return jnp.where(layout.live[:, None, None], parts[0], 0), pool  # no block writes the padding
    return _merge(layout.starts, parts, log_sums, sharing and sharing.by_token, q.dtype, hardware), pool


def _find_sharing(layout: Layout, spec: AttentionSpec, blocking: Blocking, page_size: int) -> Sharing | None:
    """None where it would take a launch more, or save nothing. It is the same for every layer, so XLA finds it once."""
    tokens, group = len(layout.positions), spec.heads // spec.kv_heads
    longest_chunk = blocking.rows // (2 * group)  # a longer one nearly fills its own tile
    if len(layout.lengths) == 1 or blocking.splits == 1 or spec.window or longest_chunk == 0:
        return None
    prefix = shared_prefix(layout, page_size, longest_chunk, longest_chunk + 1, LEAST_SHARED)
    by_token = prefix.by_token(layout)
    first = jnp.arange(0, tokens * group, blocking.rows)
    row_shares = jnp.pad(jnp.repeat(by_token > 0, group), (0, -tokens * group % blocking.rows))
    end = jnp.where(row_shares.reshape(len(first), -1).any(axis=1), tokens * group, 0)
    return Sharing(triton.Tiles(jnp.full_like(first, prefix.leader), first, end), prefix.length[None], by_token)


def _blocking(spec: AttentionSpec, tokens: int, dtype: DTypeLike, fp8_cache: bool, hardware: Hardware) -> Blocking:
    group, width, itemsize = spec.heads // spec.kv_heads, triton.side(spec.value_dim), jnp.dtype(dtype).itemsize
    # Small steps are mostly decode, where a tile need only hold one token's heads. Tall tiles reuse keys in prefill,
    # and at 64 rows the tensor cores still outrun memory, so decode loses little in a mixed step.
    wanted = group if tokens <= 64 else max(group, 64 if tokens <= 512 else 128)
    on_tensor_cores = itemsize == 2  # products in float32 hold both operands in registers, so their tiles are small
    # Hopper has room for twice the sums of DeepSeek's latent, in half of its registers, unless it must decode fp8.
    roomy = spec.latent_dim == 512 and triton.has_warp_groups(hardware) and not fp8_cache
    most_sums = 2 * MOST_SUMS if roomy else MOST_SUMS
    rows = triton.side(wanted, most=most_sums // width if on_tensor_cores else triton.MIN_SIDE)

    # A block has two buffers of keys, one in use and one filling. Blocks of short tiles leave room for a second block.
    query_bytes = (width + spec.head_dim - spec.value_dim) * itemsize
    key_bytes = query_bytes if spec.latent_dim else 2 * query_bytes  # with its value
    tall = rows >= 64
    room = hardware.shared_memory // (1 if tall else 2) - rows * query_bytes - SCRATCH_BYTES
    short_of_registers = not on_tensor_cores or (tall and width > 64 and not triton.has_warp_groups(hardware))
    sizes = (32,) if short_of_registers or _is_turned(spec, rows) else (64, 32)
    keys = next((size for size in sizes if 2 * size * key_bytes <= room), triton.MIN_SIDE)

    splits = pl.cdiv(triton.blocks_to_fill(hardware), pl.cdiv(tokens * group, rows) * spec.kv_heads)
    if tokens > 512:  # merging would cost more than it saves
        splits = 1
    warps = 8 if rows > 64 or rows * width > 64 * 128 else 4
    default = Blocking(rows, keys, min(splits, MAX_SPLITS), warps, stages=5)
    if fp8_cache and on_tensor_cores:  # buffers of codes are half the size, which leaves room for a third
        default = default._replace(stages=7)
    elif fp8_cache:  # decoding to float32 takes many registers
        default = default._replace(keys=triton.MIN_SIDE, warps=8)
    shape = {
        "tokens": tokens,
        "heads": spec.heads,
        "kv_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "window": spec.window,
        "dtype": jnp.dtype(dtype).name,
        **({"cache": "fp8"} if fp8_cache else {}),
    }
    return hardware.tiling(
        "paged_attention",
        shape,
        default,
        rows=[rows for rows in (16, 32, 64, 128) if rows <= triton.side(tokens * group)],
        keys=(16, 32, 64, 128),
        splits=sorted({min(max(1, splits * quarters // 4), MAX_SPLITS) for quarters in (0, 1, 2, 4, 8)}),
        warps=(2, 4, 8),
        stages=(3, 5, 7),
    )


def _is_turned(spec: AttentionSpec, rows: int) -> bool:
    """Whether a tile's products are made transposed. The warps then share out the latent, and so many sums fit."""
    return spec.latent_dim is not None and rows * triton.side(spec.latent_dim) > MOST_SUMS


def _kernel(
    spec: AttentionSpec,
    blocking: Blocking,
    hardware: Hardware,
    tiles: triton.Tiles,
    lengths: Any,
    pages: Any,
    q: Any,
    pool: Any,
    sinks: Any,
    sharing: Sharing | None,
    out: Any,
    log_sums: Any,
) -> None:
    tile, kv_head, split = (pl.program_id(axis) for axis in range(3))
    seq, first_row, end_row = (field[tile] for field in tiles)
    group, page_size, scale = spec.heads // spec.kv_heads, pool.shape[1], spec.scale * LOG2_E
    turned = _is_turned(spec, blocking.rows)

    def columns(ref: Any, index: tuple[Array, ...], live: Array, start: int, stop: int) -> Array:
        column = start + jnp.arange(triton.side(stop - start))[None, :]
        return triton.load(ref, (*index, column), live[:, None] & (column < stop))

    def cached_columns(index: tuple[Array, ...], live: Array, start: int, stop: int) -> Array:
        """Of the pool, in the queries' type."""
        if pool.dtype != CODE_PAIR:
            return columns(pool, index, live, start, stop)
        column = start // 2 + jnp.arange(triton.side(stop - start) // 2)[None, :]
        pairs = triton.load(pool, (*index, column), live[:, None] & (column < stop // 2))
        return _decode_pairs(pairs, triton.dtype_of(q), hardware)

    def score(queries: Array, keys: Array) -> Array:
        return triton.dot(keys, queries, transpose=True) if turned else triton.dot(queries, keys, transpose=True)

    @pl.when(first_row < end_row)
    def _() -> None:
        row = first_row + jnp.arange(blocking.rows)
        live, token, head = row < end_row, lax.div(row, group), kv_head * group + lax.rem(row, group)
        to_position = lengths[seq] - lax.div(end_row, group)
        position = (token + to_position)[:, None]

        # The keys that any row of the tile sees, and this block's share of them.
        stop = lax.div(jnp.minimum(first_row + blocking.rows, end_row) - 1, group) + to_position + 1
        start = spec.first_key(lax.div(first_row, group) + to_position) if spec.window else 0
        part, takes_sinks = split, split == 0
        if sharing:
            of_prefix, length = tile < sharing.tiles.first.shape[0], sharing.length[0]
            live &= ~of_prefix | (triton.load(sharing.by_token, (token,), live & of_prefix) > 0)
            start = jnp.where(of_prefix, 0, sharing.by_token[lax.div(first_row, group)])
            stop, position = jnp.where(of_prefix, length, stop), jnp.where(of_prefix, length - 1, position)
            part, takes_sinks = jnp.where(of_prefix, blocking.splits + split, split), takes_sinks & ~of_prefix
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
            keys = cached_columns((*slot, kv_head), cached, 0, spec.value_dim)
            scores = score(queries, keys)
            if rotary_queries is not None:
                rotary_keys = cached_columns((*slot, kv_head), cached, spec.value_dim, spec.head_dim)
                scores += score(rotary_queries, rotary_keys)
            scores = scores.T if turned else scores
            seen = at[None, :] <= position
            if spec.chunked:
                seen &= at[None, :] >= spec.first_key(position)
            elif spec.window:
                seen &= at[None, :] > position - spec.window
            scores = jnp.where(seen, scores, -jnp.inf)

            new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
            weights = _exp2(triton.multiply_add(scores, jnp.float32(scale), -new_peak[:, None], hardware), hardware)
            decay = _exp2(peak - new_peak, hardware)
            values = keys
            if not spec.latent_dim:
                values = cached_columns((*slot, spec.kv_heads + kv_head), cached, 0, spec.value_dim)
            if turned:
                weighted = weighted * decay[None, :] + triton.dot(values.T, weights.astype(values.dtype).T)
            else:
                weighted = weighted * decay[:, None] + triton.dot(weights.astype(values.dtype), values)
            return new_peak, total * decay + weights.sum(axis=1), weighted

        peak, total = jnp.full(blocking.rows, NO_SCORE, jnp.float32), jnp.zeros(blocking.rows, jnp.float32)
        if sinks is not None:  # the first split starts as if it had seen a key whose value is zero
            peak = jnp.where(takes_sinks, triton.load(sinks, (head,), live).astype(jnp.float32) * LOG2_E, peak)
            total = jnp.where(takes_sinks, 1.0, total)
        steps = pl.cdiv(jnp.maximum(stop - start, 0), blocking.keys)
        weighted = jnp.zeros(queries.shape[::-1] if turned else queries.shape, jnp.float32)
        peak, total, weighted = lax.fori_loop(0, steps, visit, (peak, total, weighted))
        weighted = weighted.T if turned else weighted

        total = jnp.where(total == 0, 1.0, total)  # no key in this split: NO_SCORE gives it no share
        column = jnp.arange(queries.shape[1])[None, :]
        index = (part, token[:, None], head[:, None], column)
        triton.store(out, index, weighted / total[:, None], live[:, None] & (column < spec.value_dim))
        triton.store(log_sums, (part, token, head), peak + jnp.log2(total), live)


def _decode_pairs(pairs: Int[Array, "keys half"], dtype: DTypeLike, hardware: Hardware) -> Float[Array, "keys dim"]:
    """By bit operations, since cards before Ada cannot convert E4M3."""
    low, high = (byte.astype(jnp.int8)[..., None] for byte in (pairs, pairs >> 8))
    codes = jnp.concatenate([low, high], axis=-1).reshape(len(pairs), -1)
    [values] = Decoder.of("fp8", dtype)(codes, "fp8", dtype, hardware)
    return values


def _exp2(x: Array, hardware: Hardware) -> Array:
    """Results below 2**-126 are zero, which makes it one instruction instead of four."""
    if hardware.interpret:
        return jnp.exp2(x)
    return triton.inline_ptx("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], jnp.float32)


def _merge(
    starts: Array,
    parts: Float[Array, "splits tokens heads value_dim"],
    log_sums: Float[Array, "splits tokens heads"],
    shared: Int[Array, " tokens"] | None,
    dtype: DTypeLike,
    hardware: Hardware,
) -> Float[Array, "tokens heads value_dim"]:
    """Weigh each split's result by its share of the softmax's denominator. XLA would take four launches.

    With `shared`, the later half of the parts are of a prefix, and exist for the tokens that have a length there.
    """
    _, tokens, heads, value_dim = parts.shape
    splits = len(parts) if shared is None else len(parts) // 2
    default = MergeBlocking(columns=triton.side(value_dim, most=128), warps=1 if splits <= 8 else 4)
    shape = {"splits": splits, "tokens": tokens, "heads": heads, "value_dim": value_dim}
    columns, warps = hardware.tiling("merge_attention", shape, default, columns=(32, 64, 128), warps=(1, 2, 4))
    out, grid = jax.ShapeDtypeStruct(parts.shape[1:], dtype), (tokens, heads, pl.cdiv(value_dim, columns))
    kernel = triton.launch(partial(_merge_kernel, columns), "merge_attention", out, grid, hardware, warps)
    return kernel(starts, parts, log_sums, shared)


def _merge_kernel(columns: int, starts: Any, parts: Any, log_sums: Any, shared: Any, out: Any) -> None:
    token, head = pl.program_id(0), pl.program_id(1)
    splits, _, _, value_dim = parts.shape
    split, column = jnp.arange(pl.next_power_of_2(splits)), pl.program_id(2) * columns + jnp.arange(columns)
    written = (split < splits) & (token < starts[starts.shape[0] - 1])  # padding was not, and comes out as zeros
    if shared is not None:
        written &= (split < splits // 2) | (shared[token] > 0)
    logs = jnp.where(written, triton.load(log_sums, (split, token, head), written), NO_SCORE)
    shares = jnp.exp2(logs - logs.max())
    inside = written[:, None] & (column[None, :] < value_dim)
    weighted = triton.load(parts, (split[:, None], token, head, column[None, :]), inside) * shares[:, None]
    triton.store(out, (token, head, column), weighted.sum(axis=0) / shares.sum(), column < value_dim)
