"""Our paged attention kernel for TPUs: prefill, decode and both together, with a latent cache or with sinks.

A row is one token's query for one head. The grid visits each tile of rows once for each sequence that has rows in it.
A visit streams the pages that those rows see past them, with an online softmax. While it uses one buffer of pages the
other fills, with its next pages or with the next visit's first.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.mosaic import LANES, Visits, check_table, dot, in_hbm, pad_to, plan_visits, round_up

NO_SCORE = -1e30  # finite, so that a row that has seen no key yet gives no NaN
SUBLANES = 16  # rows of bfloat16 in a register
REGISTER_BYTES = 32  # of one lane
SMALLEST_VMEM = 16 * 2**20  # a v4's. Later chips have at least four times as much


class Slabs(NamedTuple):
    """How a token's row of the pool is cut. `tpu_slabs.py` explains it."""

    number: int
    abreast: int  # KV heads in each
    group: int  # query heads that read each
    key_lanes: slice  # the whole registers of a slab that hold its keys
    value_lanes: slice
    values_at: int  # the lane of its first value

    @property
    def width(self) -> int:
        return max(self.key_lanes.stop, self.value_lanes.stop)

    @property
    def value_width(self) -> int:
        return self.value_lanes.stop - self.value_lanes.start


class Blocking(NamedTuple):
    keys: int  # read at a time
    queries: int  # tokens in a tile


class Span(NamedTuple):
    """What one visit covers. Rows are counted through the whole step."""

    seq: Array
    first_row: Array
    end_row: Array
    to_position: Array  # from a token's place in the step
    first_page: Array  # of the sequence's table
    end_key: Array


class Scratch(NamedTuple):
    buffers: Any  # [2, keys, row of the pool]
    arrived: Any  # a semaphore for each buffer
    next_buffer: Any  # the one that the next visit starts with
    peak: Any  # [slabs, rows, LANES], the same in every lane
    total: Any
    weighted: Any  # [slabs, rows, value lanes]


def paged_attention(
    q: Float[Array, "slabs rows key_lanes"],
    pool: Array,
    layout: Layout,
    sinks: Float[Array, "slabs group"] | None,
    spec: AttentionSpec,
    slabs: Slabs,
    hardware: Hardware,
) -> Float[Array, "slabs rows value_lanes"]:
    """Rows of padding come back unwritten."""
    page_size, rows = pool.shape[1], q.shape[1]
    check_table(layout.pages.shape, page_size)
    if page_size % (least := REGISTER_BYTES // pool.dtype.itemsize) and not hardware.interpret:
        raise InvalidOption(f"page_size={page_size} does not fill a TPU's registers; use a multiple of {least}")
    blocking = choose_blocking(spec, slabs, rows // slabs.group, page_size, q.dtype, pool.dtype, hardware)
    height = blocking.queries * slabs.group
    q = pad_to(q, (slabs.number, round_up(rows, height), q.shape[2]))
    visits, count = plan_visits(layout.starts * slabs.group, height, q.shape[1] // height)
    by_row = slabs.number, height, LANES
    if sinks is not None:
        sinks = jnp.broadcast_to(jnp.tile(sinks.astype(jnp.float32), (1, blocking.queries))[..., None], by_row)

    def tile_of(lanes: int) -> pl.BlockSpec:
        return pl.BlockSpec((slabs.number, height, lanes), lambda visit, visits, *_: (0, visits.tile[visit], 0))

    same_for_all = None if sinks is None else pl.BlockSpec(by_row, lambda *_: (0, 0, 0))
    scratch = Scratch(
        buffers=pltpu.VMEM((2, blocking.keys, pool.shape[2]), pool.dtype),
        arrived=pltpu.SemaphoreType.DMA((2,)),
        next_buffer=pltpu.SMEM((1,), jnp.int32),
        peak=pltpu.VMEM(by_row, jnp.float32),
        total=pltpu.VMEM(by_row, jnp.float32),
        weighted=pltpu.VMEM((slabs.number, height, slabs.value_width), jnp.float32),
    )
    needed = vmem_bytes(slabs, blocking, q.dtype, pool.dtype)
    limit = SMALLEST_VMEM if hardware.chip.startswith("TPU v4") else max(SMALLEST_VMEM, 2 * needed)
    kernel = pl.pallas_call(
        partial(_kernel, spec, slabs),
        jax.ShapeDtypeStruct((*q.shape[:2], slabs.value_width), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(count,),
            in_specs=[tile_of(q.shape[2]), pl.BlockSpec(memory_space=pl.ANY), same_for_all],
            out_specs=tile_of(slabs.value_width),
            scratch_shapes=[scratch],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=limit),
        interpret=hardware.interpret,
        name="paged_attention",
    )
    return kernel(visits, count[None], layout.lengths, layout.pages, q, in_hbm(pool, hardware), sinks)[:, :rows]


def choose_blocking(
    spec: AttentionSpec,
    slabs: Slabs,
    tokens: int,
    page_size: int,
    dtype: DTypeLike,
    cache_dtype: DTypeLike,
    hardware: Hardware,
) -> Blocking:
    """Whole pages, and tiles of whole tokens in whole registers. At 512 rows a prefill no longer waits for memory."""
    itemsize = jnp.dtype(dtype).itemsize
    rows = min(1024, 2048 // slabs.number) // itemsize
    keys = 1024 if slabs.number * slabs.width == LANES else 512  # narrow rows make short transfers
    if spec.window:
        keys = min(keys, max(LANES, pl.next_power_of_2(spec.window + page_size)))
    default = Blocking(keys, queries=min(tokens, max(1, rows // slabs.group)))
    heads = {"heads": spec.heads, "kv_heads": spec.kv_heads, "head_dim": spec.head_dim}
    shape = {"tokens": tokens, **heads, "window": spec.window, "dtype": jnp.dtype(dtype).name}
    if jnp.dtype(cache_dtype).itemsize == 1:
        shape["cache"] = "fp8"
    heights = [height for height in (128, 256, 512, 1024) if slabs.group <= height <= tokens * slabs.group]
    queries = [height // slabs.group for height in heights]
    tuned = hardware.tiling("slab_attention", shape, default, keys=(128, 256, 512, 1024, 2048), queries=queries)
    fewest_queries = SUBLANES // math.gcd(SUBLANES, slabs.group)
    return Blocking(round_up(tuned.keys, page_size), round_up(tuned.queries, fewest_queries))


def vmem_bytes(slabs: Slabs, blocking: Blocking, dtype: DTypeLike, cache_dtype: DTypeLike) -> int:
    """An estimate, which takes every intermediate array of a slab to be alive at once."""
    height, itemsize = blocking.queries * slabs.group, jnp.dtype(dtype).itemsize
    tiles = 2 * ((slabs.key_lanes.stop + slabs.value_width) * itemsize + LANES * 4)  # queries, results and sinks
    sums = (2 * LANES + slabs.value_width) * 4
    buffers = 2 * blocking.keys * slabs.width * jnp.dtype(cache_dtype).itemsize
    entries = blocking.keys * slabs.width * (4 + itemsize)
    scores = height * blocking.keys * (3 * 4 + itemsize)  # the scores, their mask, and the weights in both types
    return slabs.number * (height * (tiles + sums) + buffers) + entries + scores + height * slabs.value_width * 4


def _kernel(
    spec: AttentionSpec,
    slabs: Slabs,
    visits: Visits,
    count: Any,
    lengths: Any,
    pages: Any,
    q: Any,
    pool: Any,
    sinks: Any,
    out: Any,
    scratch: Scratch,
) -> None:
    visit, height = pl.program_id(0), q.shape[1]
    page_size, keys = pool.shape[1], scratch.buffers.shape[1]

    def span_of(visit: Array) -> Span:
        seq, tile_start = visits.group[visit], visits.tile[visit] * height
        first_row = jnp.maximum(visits.starts[seq], tile_start)
        end_row = jnp.minimum(visits.starts[seq + 1], tile_start + height)
        to_position = lengths[seq] - lax.div(visits.starts[seq + 1], slabs.group)
        first_page = lax.div(spec.first_key(lax.div(first_row, slabs.group) + to_position), page_size)
        return Span(seq, first_row, end_row, to_position, first_page, lax.div(end_row, slabs.group) + to_position)

    def transfer(span: Span, block: Array | int, buffer: Array | int, wait: bool = False) -> None:
        """Start to copy a block's pages, or wait for them. Those beyond the last in view are left out."""
        first = span.first_page + block * (keys // page_size)

        @pl.loop(0, jnp.minimum(keys // page_size, pl.cdiv(span.end_key, page_size) - first))
        def _(index: Array) -> None:
            place = scratch.buffers.at[buffer, pl.ds(pl.multiple_of(index * page_size, page_size), page_size)]
            copy = pltpu.make_async_copy(pool.at[pages[span.seq, first + index]], place, scratch.arrived.at[buffer])
            copy.wait() if wait else copy.start()

    span, following = span_of(visit), span_of(jnp.minimum(visit + 1, count[0] - 1))
    first_key, tile_start = span.first_page * page_size, visits.tile[visit] * height
    blocks = pl.cdiv(span.end_key - first_key, keys)  # at least one, except in an idle step

    @pl.when(visit == 0)
    def _() -> None:
        scratch.next_buffer[0] = 0
        transfer(span, 0, 0)

    first_buffer = scratch.next_buffer[0]
    scratch.next_buffer[0] = lax.rem(first_buffer + blocks, 2)

    def attend(size: int, start: Array) -> None:
        """With `size` rows of the tile from `start`. Any among them of another sequence are computed, but not kept."""
        rows = pl.ds(pl.multiple_of(start, SUBLANES), size) if size < height else pl.ds(0, size)
        row = tile_start + start + lax.broadcasted_iota(jnp.int32, (size, 1), 0)
        position = lax.div(row, slabs.group) + span.to_position
        _start_softmax(scratch, size, None if sinks is None else sinks[:, rows, :])

        @pl.loop(0, blocks)
        def _(block: Array) -> None:
            buffer, is_last = lax.rem(first_buffer + block, 2), block == blocks - 1
            pl.when(~is_last)(lambda: transfer(span, block + 1, 1 - buffer))
            pl.when(is_last & (visit + 1 < count[0]))(lambda: transfer(following, 0, 1 - buffer))
            transfer(span, block, buffer, wait=True)

            at = first_key + block * keys
            key = at + lax.broadcasted_iota(jnp.int32, (size, keys), 1)
            seen = spec.sees(jnp.broadcast_to(position, key.shape), key)
            cached = at + lax.broadcasted_iota(jnp.int32, (keys, slabs.width), 0) < span.end_key
            for slab in range(slabs.number):
                entries = scratch.buffers[buffer, :, pl.ds(slab * slabs.width, slabs.width)].astype(jnp.float32)
                entries = jnp.where(cached, entries, 0).astype(q.dtype)  # a weight of zero would not silence a NaN
                scores = dot(q[slab, rows, :], entries[:, slabs.key_lanes], turned=False) * spec.scale
                _add_keys(scratch, slab, jnp.where(seen, scores, -jnp.inf), entries[:, slabs.value_lanes])

        row = jnp.broadcast_to(row, (size, slabs.value_width))
        ours = (row >= span.first_row) & (row < span.end_row)
        for slab in range(slabs.number):
            result = scratch.weighted[slab, :size, :] / scratch.total[slab, :size, :][:, :1]
            out[slab, rows, :] = jnp.where(ours, result, out[slab, rows, :].astype(jnp.float32)).astype(out.dtype)

    # A decode has few of a tile's rows, so a visit takes the least of a few sizes that covers its own.
    start = lax.div(span.first_row - tile_start, SUBLANES) * SUBLANES
    needed, sizes = span.end_row - tile_start - start, _sizes(slabs.group, height)
    for smaller, size in zip([0, *sizes], sizes, strict=False):
        pl.when((smaller < needed) & (needed <= size))(partial(attend, size, jnp.minimum(start, height - size)))


def _sizes(group: int, height: int) -> list[int]:
    """Rows for one token, for one with a few drafts, and for the whole tile."""
    one_token = round_up(group, SUBLANES)
    return [*(size for size in (one_token, 4 * one_token) if 2 * size <= height), height]


def _start_softmax(scratch: Scratch, size: int, sinks: Float[Array, "slabs size lanes"] | None) -> None:
    """As if each row had seen one key, whose value is zero: its sink, or one that any real key outweighs."""
    number, _, width = scratch.weighted.shape
    scratch.peak[:, :size, :] = jnp.full((number, size, LANES), NO_SCORE, jnp.float32) if sinks is None else sinks
    scratch.total[:, :size, :] = jnp.ones((number, size, LANES), jnp.float32)
    scratch.weighted[:, :size, :] = jnp.zeros((number, size, width), jnp.float32)


def _add_keys(scratch: Scratch, slab: int, scores: Float[Array, "size keys"], values: Array) -> None:
    at = slab, pl.ds(0, len(scores)), slice(None)
    peak = jnp.maximum(scratch.peak[at], scores.max(axis=1, keepdims=True))
    weights, decay = jnp.exp(scores - peak[:, :1]), jnp.exp(scratch.peak[at] - peak)
    scratch.peak[at] = peak
    scratch.total[at] = scratch.total[at] * decay + weights.sum(axis=1, keepdims=True)
    scratch.weighted[at] = scratch.weighted[at] * decay[:, :1] + dot(weights.astype(values.dtype), values, turned=True)
