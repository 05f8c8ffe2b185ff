"""The XLA back end's cache. A token's row holds every head's key, and then every head's value."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.attention import fp8
from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.kernels.linear import widen
from jaxinfer.kernels.loops import IN_BOUNDS

AS_BITS = {jnp.dtype(jnp.bfloat16): jnp.uint16, jnp.dtype(fp8.FP8): jnp.int8}


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """At every step, XLA would widen a whole bfloat16 or fp8 pool on a CPU, so those are kept as bits; and on a TPU it
    would transpose a pool that had an axis for heads.
    """
    width = spec.head_dim if spec.latent_dim else 2 * spec.head_dim
    stored = AS_BITS.get(jnp.dtype(dtype), dtype)
    return jax.ShapeDtypeStruct((pages, page_size, spec.kv_heads * width), stored)


def write(k: Array, v: Array | None, pool: Array, cache_indices: Int[Array, " tokens"], spec: AttentionSpec) -> Array:
    entries = (k if v is None else jnp.concatenate([k, v], axis=1)).reshape(len(k), -1)
    if spec.pool_heads:
        entries = jnp.pad(entries, ((0, 0), (0, pool.shape[2] - entries.shape[1])))
    if pool.dtype == jnp.uint16:
        entries = lax.bitcast_convert_type(entries.astype(jnp.bfloat16), jnp.uint16)
    elif pool.dtype == jnp.int8:
        entries = fp8.to_codes(entries)
    return pool.at[jnp.divmod(cache_indices, pool.shape[1])].set(entries.astype(pool.dtype), mode="promise_in_bounds")


def read(pool: Array, pages: Int[Array, " pages"], spec: AttentionSpec) -> tuple[Array, Array]:
    return read_keys(pool, (pages,), spec), read_values(pool, (pages,), spec)


def read_keys(pool: Array, at: tuple[Array, ...], spec: AttentionSpec) -> Float[Array, "... kv_heads dim"]:
    """`at` gives pages, or pages and a place in each."""
    return _read(pool, at, 0, spec)


def read_values(pool: Array, at: tuple[Array, ...], spec: AttentionSpec) -> Float[Array, "... kv_heads dim"]:
    return _read(pool, at, 0 if spec.latent_dim else spec.kv_heads * spec.head_dim, spec)[..., : spec.value_dim]


def _read(pool: Array, at: tuple[Array, ...], start: int, spec: AttentionSpec) -> Array:
    columns = slice(start, start + spec.kv_heads * spec.head_dim)
    entries = pool.at[at].get(**IN_BOUNDS)[..., columns]
    entries = entries.reshape(*entries.shape[:-1], spec.kv_heads, spec.head_dim)
    return fp8.from_codes(entries) if entries.dtype == jnp.int8 else widen(entries)
