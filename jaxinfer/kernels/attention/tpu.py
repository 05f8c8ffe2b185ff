"""Paged attention for TPUs: JAX's `ragged_paged_attention`, with heads rearranged into the shapes that it takes.

It wants heads in multiples of 128 lanes, and 1, 2, 4 or a multiple of 8 KV heads. Narrow KV heads are laid side by
side in one wide head, and each query is zero outside its own head's lanes. Whatever is still missing is padded. Of
wider heads it can load only one, so each has pages of its own in the pool, and a launch of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.mosaic import LANES, in_hbm

TABLE_ENTRIES = 192 * 1024  # the page table lives in 1 MiB of scalar memory, beside the kernel's other scalars
BLOCK_BYTES = 2 * 1024 * 1024  # of keys and values read at a time


class Packing(NamedTuple):
    """The heads as the kernel sees them."""

    abreast: int  # of the model's KV heads in one of the kernel's
    kv_heads: int
    group: int  # query heads for each KV head
    width: int


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    if spec.sinks:
        return "JAX's TPU kernel has no attention sinks"
    if spec.latent_dim:
        return "JAX's TPU kernel cannot take values from a latent cache (MLA)"
    if spec.head_dim > LANES and dtype == jnp.float32:
        return f"JAX's TPU kernel cannot load float32 heads wider than {LANES}"
    return None


def page_size(max_num_seqs: int, max_model_len: int) -> int:
    """Each page is one transfer, so pages start large, and grow until the page table fits."""
    size = 64
    while size < max_model_len and _table_entries(max_num_seqs, pl.cdiv(max_model_len, size)) > TABLE_ENTRIES:
        size *= 2
    return size


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A token's slot holds each head's key followed by its value."""
    launches, spec = _split(spec)
    packing = _packing(spec)
    return jax.ShapeDtypeStruct((launches * pages, page_size, 2 * packing.kv_heads, packing.width), dtype)


def attend(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"] | None,
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    device: jax.Device,
) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
    assert v is not None and sinks is None, unsupported(spec, pool.dtype)
    launches, part = _split(spec)
    outputs, pages = [], len(pool) // launches
    qs, ks, vs = (jnp.split(x, launches, axis=1) for x in (q, k, v))
    for index in range(launches):
        own = layout._replace(slots=layout.slots + index * pages * pool.shape[1], pages=layout.pages + index * pages)
        out, pool = _launch(qs[index], ks[index], vs[index], pool, own, part, device)
        outputs.append(out)
    return jnp.concatenate(outputs, axis=1), pool


def _split(spec: AttentionSpec) -> tuple[int, AttentionSpec]:
    """The number of launches, and the heads of each."""
    if spec.head_dim <= LANES:
        return 1, spec
    return spec.kv_heads, replace(spec, heads=spec.heads // spec.kv_heads, kv_heads=1)


def _launch(
    q: Array, k: Array, v: Array, pool: Array, layout: Layout, spec: AttentionSpec, device: jax.Device
) -> tuple[Array, Array]:
    packing, tokens, page_size = _packing(spec), q.shape[0], pool.shape[1]
    if _table_entries(*layout.pages.shape) > TABLE_ENTRIES:
        seqs, pages = layout.pages.shape
        raise InvalidOption(
            f"page_size={page_size} needs a table of {seqs} x {pages} pages, more than a TPU's scalar memory holds; "
            "leave page_size unset, or lower max_num_seqs or max_model_len"
        )

    pairs = jnp.stack([x.reshape(tokens, -1, packing.abreast * spec.head_dim) for x in (k, v)], axis=2)
    entries = _pad_to(pairs, (tokens, packing.kv_heads, 2, packing.width)).reshape(tokens, *pool.shape[2:])
    slots = pool.reshape(-1, *pool.shape[2:]).at[layout.slots].set(entries.astype(pool.dtype), mode="clip")
    pool = slots.reshape(pool.shape)

    visited = _never_empty(_from_window(layout, spec.window, page_size) if spec.window else layout)
    # The kernel takes up to 8 KV heads at a time. It multiplies a whole block of queries for each sequence in the
    # block, so blocks stay short in steps small enough to be all decode.
    keys = min(512, BLOCK_BYTES // (2 * min(packing.kv_heads, 8) * packing.width * pool.dtype.itemsize))
    queries = min(tokens, 8 if tokens <= 256 else 32)
    with jax.default_matmul_precision("highest" if pool.dtype == jnp.float32 else "default"):
        out = ragged_paged_attention(
            _pack_queries(q.astype(pool.dtype), spec, packing),
            in_hbm(pool, device),
            visited.lengths,
            visited.pages,
            visited.starts,
            visited.count,
            sm_scale=spec.scale,
            sliding_window=spec.window,
            num_kv_pages_per_block=max(1, min(keys // page_size, visited.pages.shape[1])),
            num_queries_per_block=queries,
        )
    out = _unpack_outputs(out, spec, packing).astype(q.dtype)
    return jnp.where(layout.live[:, None, None], out, 0), pool  # the kernel leaves the padding unwritten


def _table_entries(seqs: int, pages: int) -> int:
    return pl.cdiv(seqs, 8) * 8 * pl.cdiv(pages, LANES) * LANES


def _packing(spec: AttentionSpec) -> Packing:
    abreast = max(n for n in range(1, max(1, LANES // spec.head_dim) + 1) if spec.kv_heads % n == 0)
    kv_heads, group = spec.kv_heads // abreast, abreast * spec.heads // spec.kv_heads
    kv_heads = pl.next_power_of_2(kv_heads) if kv_heads < 8 else pl.cdiv(kv_heads, 8) * 8
    return Packing(abreast, kv_heads, group, pl.cdiv(spec.head_dim, LANES) * LANES)


def _pad_to(x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _pack_queries(q: Array, spec: AttentionSpec, packing: Packing) -> Array:
    tokens, kv_heads = q.shape[0], spec.kv_heads // packing.abreast
    own_lanes = jnp.eye(packing.abreast, dtype=bool)[:, None, :, None]
    spread = jnp.where(own_lanes, q.reshape(tokens, kv_heads, packing.abreast, -1, 1, spec.head_dim), 0)
    spread = spread.reshape(tokens, kv_heads, -1, packing.abreast * spec.head_dim)
    return _pad_to(spread, (tokens, packing.kv_heads, packing.group, packing.width)).reshape(tokens, -1, packing.width)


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


def _never_empty(layout: Layout) -> Layout:
    """The kernel starts its first transfer unasked and must wait for it, so an idle step gets one dummy token."""
    idle = layout.count == 0
    return layout._replace(
        starts=jnp.where(idle, jnp.minimum(jnp.arange(len(layout.starts)), 1), layout.starts),
        lengths=jnp.where(idle, 1, layout.lengths),
        count=jnp.maximum(layout.count, 1),
    )
