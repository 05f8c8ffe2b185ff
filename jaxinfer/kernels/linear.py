"""Dense matmuls and embedding look-ups. Weights are `[out, in]`.

On a CPU, bfloat16 weights are held as their bits, in uint16: XLA would widen a whole bfloat16 array before slicing it.
"""

from dataclasses import replace
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.loops import sums_in_one_loop
from jaxinfer.kernels.unpacking import decode, inputs_by_plane, line_up, upright

CPU_BLOCK = 2 << 20  # weights widened at a time, few enough to stay in the last-level cache
SUMS = 16  # running sums that a loop can hold in registers
BANDS = 8  # parts of a weight read side by side, since a core prefetches several streams faster than one
SMALLEST_BAND = 1 << 14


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


def in_one_pass(x: Float[Array, "tokens in"], weight: Array | Packed) -> Float[Array, "tokens out"]:
    """For a few tokens: one loop widens each weight in a register, and adds it to a sum for each token."""
    x, weight = _in_order(x, weight)
    rows, columns = weight.shape
    bands = max(1, min(BANDS, SUMS // len(x), rows * columns // SMALLEST_BAND))
    size = -(-rows // bands)
    starts = [min(band * size, rows - size) for band in range(bands)]  # the last may overlap the one before
    parts = [widen(jax.tree.map(itemgetter(slice(start, start + size)), weight)) for start in starts]
    inputs = lax.optimization_barrier(inputs_by_plane(x, weight) if isinstance(weight, Packed) else [x])
    terms = [
        reduce(jnp.add, map(jnp.multiply, part.planes if isinstance(part, Unpacked) else [part], token))
        for token in zip(*inputs, strict=True)
        for part in parts
    ]
    out = jnp.concatenate(sums_in_one_loop(terms)).reshape(len(x), -1)
    if bands * size > rows:
        out = jnp.concatenate([out[:, : rows - size], out[:, -size:]], axis=1)
    return out * widen(weight.scales).T if isinstance(weight, Packed) and weight.run is None else out


def times(x: Float[Array, "tokens in"], weight: Array | Unpacked) -> Float[Array, "tokens out"]:
    """For many tokens: the library's matmul, by a widened weight."""
    if isinstance(weight, Unpacked):
        products = map(times, inputs_by_plane(x, weight.packed), weight.planes)
        return reduce(jnp.add, products) * jnp.ravel(weight.row_scales)
    return jnp.einsum("ti,oi->to", x, weight, precision="highest")


def times_columns(weight: Float[Array, "out in"], columns: Float[Array, "in tokens"]) -> Float[Array, "out tokens"]:
    """`weight @ columns`. For a few dozen tokens: this way round, the library repacks them and not the weight."""
    if isinstance(weight, Unpacked):
        pairs = zip(weight.planes, inputs_by_plane(columns.T, weight.packed), strict=True)
        return reduce(jnp.add, [times_columns(w, x.T) for w, x in pairs]) * weight.row_scales
    # The barriers keep XLA from folding the callers' transposes into the product.
    return lax.optimization_barrier(jnp.dot(weight, lax.optimization_barrier(columns), precision="highest"))


def _in_order(x: Float[Array, "tokens in"], weight: Array | Packed) -> tuple[Array, Array | Packed]:
    """Apply a packed weight's order to `x`, since that is the one part of it that has no rows to slice."""
    if isinstance(weight, Packed):
        return line_up(x, weight.order, weight.shape[1]), replace(upright(weight), order=None)
    return x, weight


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
    if len(x) <= (1 if weight.dtype == jnp.float32 else SUMS):
        return in_one_pass(x, weight)
    if weight.dtype == jnp.float32:
        return times(x, widen(weight))
    if len(x) == 2 * SUMS:  # two passes are still quicker than widening in memory
        first, weight = lax.optimization_barrier((in_one_pass(x[:SUMS], weight), weight))  # or XLA widens for both
        return jnp.concatenate([first, in_one_pass(x[SUMS:], weight)])
    x, weight = _in_order(x, weight)
    out_size, in_size = weight.shape
    blocks = -(-out_size * in_size // CPU_BLOCK)
    if blocks == 1:
        return times(x, widen(weight))
    size = -(-out_size // blocks)

    def one_block(index: Array, out: Array) -> Array:
        start = index * size  # slices are clamped, so the last block overlaps the one before
        block = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, size), weight)
        return lax.dynamic_update_slice_in_dim(out, times(x, widen(block)), start, 1)

    return lax.fori_loop(0, blocks, one_block, jnp.zeros((len(x), out_size), jnp.float32))
