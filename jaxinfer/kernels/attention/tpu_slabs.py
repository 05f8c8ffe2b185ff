"""The pool of our TPU kernel, which `tpu_kernel.py` holds, and the way of the heads into that kernel and out of it.

A token has one row of the pool, cut into slabs of whole registers. A slab holds the keys of as many KV heads as fit
abreast in 128 lanes, and then their values. Each query is zero outside the lanes of its own head's key, so one matmul
serves a slab. A latent is a slab by itself, whose first lanes are also the values.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.tpu_kernel import Slabs, paged_attention
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.mosaic import LANES, heads_abreast, pad_to, round_up


def slabs_of(spec: AttentionSpec) -> Slabs:
    assert not spec.pool_heads, "no model with sinks or a latent has heads of two sizes"
    abreast = heads_abreast(spec.kv_heads, spec.head_dim)
    keys = abreast * spec.head_dim
    after_keys = keys if 2 * keys <= LANES else round_up(keys, LANES)  # a lone head of 64 shares its value's register
    values_at = 0 if spec.latent_dim else after_keys
    values_end = values_at + (abreast - 1) * spec.head_dim + spec.value_dim
    key_lanes = slice(0, round_up(keys, LANES))
    value_lanes = slice(values_at // LANES * LANES, round_up(values_end, LANES))
    group = abreast * spec.heads // spec.kv_heads
    return Slabs(spec.kv_heads // abreast, abreast, group, key_lanes, value_lanes, values_at)


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    slabs = slabs_of(spec)
    return jax.ShapeDtypeStruct((pages, page_size, slabs.number * slabs.width), dtype)


def write(k: Array, v: Array | None, pool: Array, cache_indices: Int[Array, " tokens"], spec: AttentionSpec) -> Array:
    slabs = slabs_of(spec)
    by_slab = len(k), slabs.number
    entries = k.reshape(*by_slab, -1)
    if v is not None:
        entries = jnp.concatenate([pad_to(entries, (*by_slab, slabs.values_at)), v.reshape(*by_slab, -1)], axis=-1)
    entries = pad_to(entries, (*by_slab, slabs.width)).reshape(len(k), -1)
    return pool.at[jnp.divmod(cache_indices, pool.shape[1])].set(entries.astype(pool.dtype), mode="clip")


def read(pool: Array, pages: Int[Array, " pages"], spec: AttentionSpec) -> tuple[Array, Array]:
    slabs = slabs_of(spec)
    entries = jax.lax.optimization_barrier(pool.at[pages].get(mode="clip"))  # no change of layout may reach the pool
    entries = entries.astype(jnp.float32).reshape(*entries.shape[:2], slabs.number, slabs.width)
    keys, values = (
        entries[..., start : start + slabs.abreast * spec.head_dim].reshape(*entries.shape[:2], spec.kv_heads, -1)
        for start in (0, slabs.values_at)
    )
    return keys, values[..., : spec.value_dim]


def attend(
    q: Float[Array, "tokens heads head_dim"],
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    hardware: Hardware,
) -> Float[Array, "tokens heads value_dim"]:
    slabs = slabs_of(spec)
    compute_dtype = q.dtype if pool.dtype.itemsize == 1 else pool.dtype
    rows = _as_rows(q.astype(compute_dtype), slabs)
    sinks = None if sinks is None else sinks.reshape(slabs.number, slabs.group)
    out = _as_heads(paged_attention(rows, pool, layout, sinks, spec, slabs, hardware), slabs, spec)
    return jnp.where(layout.live[:, None, None], out.astype(q.dtype), 0)  # the kernel leaves the padding unwritten


def _as_rows(q: Float[Array, "tokens heads head_dim"], slabs: Slabs) -> Float[Array, "slabs rows key_lanes"]:
    tokens, _, head_dim = q.shape
    own_lanes = jnp.eye(slabs.abreast, dtype=bool)[:, None, :, None]
    spread = jnp.where(own_lanes, q.reshape(tokens, slabs.number, slabs.abreast, -1, 1, head_dim), 0)
    rows = spread.swapaxes(0, 1).reshape(slabs.number, tokens * slabs.group, -1)
    return pad_to(rows, (*rows.shape[:2], slabs.key_lanes.stop))


def _as_heads(out: Float[Array, "slabs rows value_lanes"], slabs: Slabs, spec: AttentionSpec) -> Array:
    out = out.reshape(slabs.number, -1, slabs.abreast, slabs.group // slabs.abreast, out.shape[-1])
    starts = [slabs.values_at % LANES + head * spec.head_dim for head in range(slabs.abreast)]
    own = [out[:, :, head, :, start : start + spec.value_dim] for head, start in enumerate(starts)]
    return jnp.stack(own, axis=2).swapaxes(0, 1).reshape(-1, spec.heads, spec.value_dim)
