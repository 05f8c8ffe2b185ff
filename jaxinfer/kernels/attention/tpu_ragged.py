"""JAX's `ragged_paged_attention` for TPUs, with heads rearranged into the shapes that it takes.

It wants heads in multiples of 128 lanes, and 1, 2, 4 or a multiple of 8 KV heads. Narrow KV heads are laid side by
side in one wide head, and each query is zero outside its own head's lanes. Whatever is still missing is padded. Of
wider heads it can load only one, so each has pages of its own in the pool, and a launch of its own.

It loads 32-bit words, which in fp8 hold the keys and values of two heads. There those counts go by pairs of heads.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels.attention.fp8 import FP8
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.tpu_interpreter import interpreted_attention
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.mosaic import LANES, check_table, heads_abreast, in_hbm, pad_to

BLOCK_BYTES = 2 * 1024 * 1024  # of keys and values read at a time


class Packing(NamedTuple):
    """The heads as the kernel sees them."""

    abreast: int  # of the model's KV heads in one of the kernel's
    kv_heads: int
    group: int  # query heads for each KV head
    width: int


class Blocking(NamedTuple):
    keys: int  # read at a time
    queries: int  # tokens in a block


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    if spec.head_dim > LANES and dtype == jnp.float32:
        return f"JAX's TPU kernel cannot load float32 heads wider than {LANES}"
    return None


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A token's slot holds each head's key followed by its value."""
    launches, spec = _split(spec, dtype)
    packing = _packing(spec, dtype)
    return jax.ShapeDtypeStruct((launches * pages, page_size, 2 * packing.kv_heads, packing.width), dtype)


def write(k: Array, v: Array | None, pool: Array, cache_indices: Int[Array, " tokens"], spec: AttentionSpec) -> Array:
    assert v is not None
    if spec.pool_heads:
        k, v = (_as_pooled(x, spec) for x in (k, v))
        spec = spec.as_pooled
    launches, part = _split(spec, pool.dtype)
    packing, tokens = _packing(part, pool.dtype), len(k)
    rows = pool.reshape(-1, *pool.shape[2:])
    for index, own in enumerate(zip(jnp.split(k, launches, axis=1), jnp.split(v, launches, axis=1), strict=True)):
        pairs = jnp.stack([x.reshape(tokens, -1, packing.abreast * spec.head_dim) for x in own], axis=2)
        entries = pad_to(pairs, (tokens, packing.kv_heads, 2, packing.width)).reshape(tokens, *pool.shape[2:])
        rows = rows.at[cache_indices + index * (len(rows) // launches)].set(entries.astype(pool.dtype), mode="clip")
    return rows.reshape(pool.shape)


def read(pool: Array, pages: Int[Array, " pages"], spec: AttentionSpec) -> tuple[Array, Array]:
    launches, part = _split(spec, pool.dtype)
    packing = _packing(part, pool.dtype)
    entries = pool.at[pages[:, None] + jnp.arange(launches) * (len(pool) // launches)].get(mode="clip")
    entries = jax.lax.optimization_barrier(entries).astype(jnp.float32)  # so that no change of layout reaches the pool
    entries = entries.swapaxes(1, 2)[..., : 2 * part.kv_heads // packing.abreast, : packing.abreast * spec.head_dim]
    shape = len(pages), pool.shape[1], spec.kv_heads, spec.head_dim
    return entries[..., 0::2, :].reshape(shape), entries[..., 1::2, :].reshape(shape)


def attend(
    q: Float[Array, "tokens heads head_dim"],
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    hardware: Hardware,
) -> Float[Array, "tokens heads head_dim"]:
    if not spec.pool_heads:
        return _attend(q, pool, layout, spec, spec.kv_heads, hardware)
    packing = _pool_packing(spec)
    wide = replace(spec.as_pooled, heads=packing.kv_heads * packing.group)
    out = _attend(_pack_queries(q, spec, packing), pool, layout, wide, spec.kv_heads // packing.abreast, hardware)
    return _unpack_outputs(out, spec, packing)


def _attend(q: Array, pool: Array, layout: Layout, spec: AttentionSpec, in_use: int, hardware: Hardware) -> Array:
    """Only the first `in_use` of the KV heads need a launch."""
    launches, part = _split(spec, pool.dtype)
    outputs = []
    for index, queries in enumerate(jnp.split(q, launches, axis=1)):
        own = layout._replace(pages=layout.pages + index * (len(pool) // launches))
        spare = index * part.kv_heads >= in_use
        outputs.append(jnp.zeros_like(queries) if spare else _launch(queries, pool, own, part, hardware))
    return jnp.concatenate(outputs, axis=1)


def _pool_packing(spec: AttentionSpec) -> Packing:
    """How a layer's heads lie in the wider ones of `spec.as_pooled`."""
    pooled = spec.as_pooled
    abreast = math.gcd(spec.kv_heads, pooled.head_dim // spec.head_dim)
    return Packing(abreast, pooled.kv_heads, abreast * spec.heads // spec.kv_heads, pooled.head_dim)


def _as_pooled(x: Float[Array, "tokens kv_heads head_dim"], spec: AttentionSpec) -> Array:
    packing = _pool_packing(spec)
    return pad_to(x.reshape(len(x), -1, packing.abreast * spec.head_dim), (len(x), packing.kv_heads, packing.width))


def _heads_in_a_word(dtype: DTypeLike) -> int:
    """The fewest KV heads that the kernel can load from a cache of this type."""
    return 2 if dtype == FP8 else 1


def _split(spec: AttentionSpec, dtype: DTypeLike) -> tuple[int, AttentionSpec]:
    """The number of launches, and the heads of each."""
    if spec.head_dim <= LANES:
        return 1, spec
    kv_heads = math.gcd(spec.kv_heads, _heads_in_a_word(dtype))
    launches = spec.kv_heads // kv_heads
    return launches, replace(spec, heads=spec.heads // launches, kv_heads=kv_heads)


def _launch(q: Array, pool: Array, layout: Layout, spec: AttentionSpec, hardware: Hardware) -> Array:
    packing, page_size = _packing(spec, pool.dtype), pool.shape[1]
    if spec.window and spec.chunked:
        layout, spec = _by_block(layout, spec.window, page_size), replace(spec, window=None, chunked=False)
    check_table(layout.pages.shape, page_size)

    visited = _never_empty(_from_window(layout, spec.window, page_size) if spec.window else layout)
    fp8_cache = pool.dtype == FP8
    compute_dtype = q.dtype if fp8_cache else pool.dtype
    unit_scale = 1.0 if fp8_cache else None  # only if it has scales does the kernel widen keys to the queries' type
    blocking = _blocking(spec, len(q), compute_dtype, pool.dtype, hardware)
    kernel = interpreted_attention() if hardware.interpret else ragged_paged_attention
    with jax.default_matmul_precision("highest" if compute_dtype == jnp.float32 else "default"):
        out = kernel(
            _pack_queries(q.astype(compute_dtype), spec, packing),
            in_hbm(pool, hardware),
            visited.lengths,
            visited.pages,
            visited.starts,
            visited.count,
            sm_scale=spec.scale,
            sliding_window=spec.window,
            k_scale=unit_scale,
            v_scale=unit_scale,
            num_kv_pages_per_block=max(1, min(blocking.keys // page_size, visited.pages.shape[1])),
            num_queries_per_block=blocking.queries,
        )
    out = _unpack_outputs(out, spec, packing).astype(q.dtype)
    return jnp.where(layout.live[:, None, None], out, 0)  # the kernel leaves the padding unwritten


def _blocking(
    spec: AttentionSpec, tokens: int, dtype: DTypeLike, cache_dtype: DTypeLike, hardware: Hardware
) -> Blocking:
    """The kernel takes up to 8 KV heads at a time, or 16 in fp8. It multiplies a whole block of queries for each
    sequence in the block, so blocks stay short in steps small enough to be all decode."""
    packing = _packing(spec, cache_dtype)
    at_a_time = min(packing.kv_heads, 8 * _heads_in_a_word(cache_dtype))
    key_bytes = 2 * at_a_time * packing.width * jnp.dtype(cache_dtype).itemsize
    default = Blocking(keys=min(512, BLOCK_BYTES // key_bytes), queries=min(tokens, 8 if tokens <= 256 else 32))
    heads = {"heads": spec.heads, "kv_heads": spec.kv_heads, "head_dim": spec.head_dim}
    shape = {"tokens": tokens, **heads, "window": spec.window, "dtype": jnp.dtype(dtype).name}
    if cache_dtype == FP8:
        shape["cache"] = "fp8"
    queries = [size for size in (8, 16, 32, 64, 128) if size <= tokens]
    return hardware.tiling("ragged_attention", shape, default, keys=(128, 256, 512, 1024, 2048), queries=queries)


def _packing(spec: AttentionSpec, dtype: DTypeLike) -> Packing:
    abreast = heads_abreast(spec.kv_heads, spec.head_dim)
    kv_heads, group = spec.kv_heads // abreast, abreast * spec.heads // spec.kv_heads
    words = pl.cdiv(kv_heads, _heads_in_a_word(dtype))
    words = pl.next_power_of_2(words) if words < 8 else pl.cdiv(words, 8) * 8
    return Packing(abreast, words * _heads_in_a_word(dtype), group, pl.cdiv(spec.head_dim, LANES) * LANES)


def _pack_queries(q: Array, spec: AttentionSpec, packing: Packing) -> Array:
    tokens, kv_heads = q.shape[0], spec.kv_heads // packing.abreast
    own_lanes = jnp.eye(packing.abreast, dtype=bool)[:, None, :, None]
    spread = jnp.where(own_lanes, q.reshape(tokens, kv_heads, packing.abreast, -1, 1, spec.head_dim), 0)
    spread = spread.reshape(tokens, kv_heads, -1, packing.abreast * spec.head_dim)
    return pad_to(spread, (tokens, packing.kv_heads, packing.group, packing.width)).reshape(tokens, -1, packing.width)


def _unpack_outputs(out: Array, spec: AttentionSpec, packing: Packing) -> Array:
    tokens, group, size = out.shape[0], spec.heads // spec.kv_heads, spec.head_dim
    out = out.reshape(tokens, packing.kv_heads, packing.group, packing.width)[:, : spec.kv_heads // packing.abreast]
    own = [out[:, :, n * group : (n + 1) * group, n * size : (n + 1) * size] for n in range(packing.abreast)]
    return jnp.stack(own, axis=2).reshape(tokens, spec.heads, size)


def _from_window(layout: Layout, window: int, page_size: int) -> Layout:
    """Drop the pages that the window has left behind, which the kernel would read only to mask."""
    behind = jnp.maximum(layout.lengths - jnp.diff(layout.starts) + 1 - window, 0) // page_size
    in_view = min(layout.pages.shape[1], pl.cdiv(window + len(layout.positions), page_size) + 1)
    pages = jnp.take_along_axis(layout.pages, behind[:, None] + jnp.arange(in_view), axis=1, mode="clip")
    return layout._replace(pages=pages, lengths=layout.lengths - behind * page_size)


def _by_block(layout: Layout, block: int, page_size: int) -> Layout:
    """The kernel has no chunked attention, so each block of positions is shown to it as a sequence of its own."""
    if block % page_size:
        raise InvalidOption(
            f"page_size={page_size} does not divide the model's attention chunks of {block}, as a TPU needs; "
            "choose one that does, or leave page_size unset and lower max_num_seqs or max_model_len"
        )
    tokens, seqs = len(layout.positions), len(layout.lengths)
    starts_a_chunk = (jnp.arange(tokens)[:, None] == layout.starts).any(axis=1)
    starts_a_block = layout.live & (starts_a_chunk | (layout.positions % block == 0))
    most = min(tokens, 2 * seqs + tokens // block)
    (starts,) = jnp.nonzero(starts_a_block, size=most + 1, fill_value=layout.starts[-1])
    counts, position = jnp.diff(starts), layout.positions.at[starts[:-1]].get(mode="clip")
    seq = (layout.starts[1:-1] <= starts[:-1, None]).sum(axis=1)
    pages_a_block = block // page_size
    own_pages = (position // block * pages_a_block)[:, None] + jnp.arange(min(pages_a_block, layout.pages.shape[1]))
    return layout._replace(
        starts=starts,
        lengths=jnp.where(counts > 0, position % block + counts, 0),
        pages=layout.pages.at[seq[:, None], own_pages].get(mode="clip"),
        count=starts_a_block.sum()[None],
    )


def _never_empty(layout: Layout) -> Layout:
    """The kernel starts its first transfer unasked and must wait for it, so an idle step gets one dummy token."""
    idle = layout.count == 0
    return layout._replace(
        starts=jnp.where(idle, jnp.minimum(jnp.arange(len(layout.starts)), 1), layout.starts),
        lengths=jnp.where(idle, 1, layout.lengths),
        count=jnp.maximum(layout.count, 1),
    )
