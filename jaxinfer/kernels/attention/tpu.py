"""Paged attention for TPUs. Layers with a latent cache or with sinks take our kernel, and all others JAX's."""

from types import ModuleType

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.attention import tpu_ragged, tpu_slabs
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.mosaic import table_fits


def unsupported(spec: AttentionSpec, dtype: DTypeLike) -> str | None:
    return tpu_ragged.unsupported(spec, dtype) if _form(spec) is tpu_ragged else None


def page_size(max_num_seqs: int, max_model_len: int) -> int:
    """Each page is one transfer, so pages start large, and grow until the page table fits."""
    size = 64
    while size < max_model_len and not table_fits(max_num_seqs, pl.cdiv(max_model_len, size)):
        size *= 2
    return size


def pool_shape(spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return _form(spec).pool_shape(spec, pages, page_size, dtype)


def write(k: Array, v: Array | None, pool: Array, cache_indices: Int[Array, " tokens"], spec: AttentionSpec) -> Array:
    return _form(spec).write(k, v, pool, cache_indices, spec)


def read(pool: Array, pages: Int[Array, " pages"], spec: AttentionSpec) -> tuple[Array, Array]:
    return _form(spec).read(pool, pages, spec)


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
    if _form(spec) is tpu_slabs:
        return tpu_slabs.attend(q, pool, layout, spec, sinks, hardware), pool
    return tpu_ragged.attend(q, pool, layout, spec, hardware), pool


def _form(spec: AttentionSpec) -> ModuleType:
    """JAX's kernel has no sinks, and cannot take its values from the keys."""
    return tpu_slabs if spec.sinks or spec.latent_dim else tpu_ragged
