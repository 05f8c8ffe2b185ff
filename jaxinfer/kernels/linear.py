"""Dense matmuls and embedding look-ups. Weights are `[out, in]`.

On a CPU, bfloat16 weights are held as their bits, in uint16: XLA would widen a whole bfloat16 array before slicing it.
"""

from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.unpacking import decode, inputs_by_plane, line_up, upright

CPU_COMPILER_OPTIONS = {
    # Both defaults cut a sum off from what feeds it. Without them, slicing a weight, widening it, multiplying and
    # summing are one loop that runs at the speed of memory.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
CPU_BLOCK = 2 << 20  # weights widened at a time, few enough to stay in the last-level cache


class Unpacked(NamedTuple):
    """A widened `Packed`. Its planes stay apart, since a loop that interleaves them does not vectorise."""

    planes: list[Float[Array, "out bytes"]]
    row_scales: Float[Array, "out 1"] | float  # left out of the planes, to be applied after the sum
    packed: Packed


def widen(stored: Array | Packed) -> Any:
    """The float32 values of an array as it is stored."""
    if isinstance(stored, Packed):
        return _unpack(upright(stored))
    if stored.dtype == jnp.uint16:
        return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return stored.astype(jnp.float32)


def rows(table: Float[Array, "vocab hidden"], ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    found = widen(jax.tree.map(lambda part: part.at[ids].get(mode="clip"), table))
    return found.planes[0] * found.row_scales if isinstance(found, Unpacked) else found


def matmul(x: Float[Array, "tokens in"], weight: Array | Packed, platform: str) -> Float[Array, "tokens out"]:
    if platform == "cpu" or isinstance(weight, Packed):  # a GPU too old for the kernels also unpacks a block at a time
        return _cpu_matmul(x.astype(jnp.float32), weight)
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32)


def times_columns(weight: Float[Array, "out in"], columns: Float[Array, "in tokens"]) -> Float[Array, "out tokens"]:
    """`weight @ columns`. This way round, the CPU's matmul repacks the activations and reads the weight in place."""
    if isinstance(weight, Unpacked):
        pairs = list(zip(weight.planes, inputs_by_plane(columns.T, weight.packed), strict=True))
        if columns.shape[1] == 1:  # one pass over the bytes serves both planes
            terms = reduce(jnp.add, [w * lax.optimization_barrier(x) for w, x in pairs])
            return lax.optimization_barrier(terms.sum(axis=-1))[:, None] * weight.row_scales
        return reduce(jnp.add, [times_columns(w, x.T) for w, x in pairs]) * weight.row_scales
    if columns.shape[1] == 1:
        return lax.optimization_barrier((weight * columns[:, 0]).sum(axis=-1))[:, None]
    # The barriers keep XLA from folding the callers' transposes into the product.
    return lax.optimization_barrier(jnp.dot(weight, lax.optimization_barrier(columns), precision="highest"))


def _unpack(packed: Packed) -> Unpacked:
    def spread(part: Array) -> Array:
        return jnp.repeat(widen(part), packed.run // packed.planes, axis=-1) if packed.run else widen(part)

    planes = decode(packed.codes, packed.kind)
    if packed.zeros is not None:
        planes = [plane - spread(packed.zeros) for plane in planes]
    if packed.run is None:
        return Unpacked(planes, widen(packed.scales), packed)
    return Unpacked([plane * spread(packed.scales) for plane in planes], 1.0, packed)


def _cpu_matmul(x: Float[Array, "tokens in"], weight: Array | Packed) -> Float[Array, "tokens out"]:
    if isinstance(weight, Packed):  # an order is the one part that has no rows to slice
        x, weight = line_up(x, weight.order, weight.shape[1]), replace(upright(weight), order=None)
    out_size, in_size = weight.shape
    blocks = -(-out_size * in_size // CPU_BLOCK)
    columns = x.T
    if blocks == 1 or len(x) == 1 or weight.dtype == jnp.float32:
        return times_columns(widen(weight), columns).T
    size = -(-out_size // blocks)

    def one_block(index: Array, out: Array) -> Array:
        start = index * size  # slices are clamped, so the last block overlaps the one before
        block = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, size), weight)
        return lax.dynamic_update_slice_in_dim(out, times_columns(widen(block), columns), start, 0)

    return lax.fori_loop(0, blocks, one_block, jnp.zeros((out_size, len(x)), jnp.float32)).T
