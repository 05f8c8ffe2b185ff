"""Dense matmuls and embedding look-ups. Weights are `[out, in]`.

On a CPU, bfloat16 weights are held as their bits, in uint16: XLA would widen a whole bfloat16 array before slicing it.
"""

import math
from dataclasses import replace
from functools import reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.loops import sums_in_one_loop
from jaxinfer.kernels.unpacking import decode, inputs_by_plane, line_up, upright

CPU_BLOCK = 2 << 20  # weights widened at a time, few enough to stay in the last-level cache
MOST_BANDS, SMALLEST_BAND = 8, 1 << 14
FEW_TOKENS = 32  # for more, widening a weight in memory is usually quicker than widening it in registers
MANY_TOKENS = 128  # from here on, a processor that multiplies in bfloat16 gains enough by it to round the inputs


class PassShape(NamedTuple):
    """What `in_one_pass` keeps in the processor's vector registers: a sum for each band and each token of a group."""

    bands: int  # parts of a weight read side by side, since a core prefetches several streams faster than one
    group: int  # tokens that share a widened weight. Another group reads it again, from the nearest cache


class Form(NamedTuple):
    """How a CPU multiplies."""

    widened: bool  # in memory, for the library's matmul, and not in registers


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


def matmul(x: Float[Array, "tokens in"], weight: Array | Packed, hardware: Hardware) -> Float[Array, "tokens out"]:
    # A GPU too old for the kernels also unpacks a block at a time.
    if hardware.platform == "cpu" or isinstance(weight, Packed):
        return _cpu_matmul(x.astype(jnp.float32), weight, hardware)
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32)


def in_one_pass(x: Float[Array, "tokens in"], weight: Array | Packed, hardware: Hardware) -> Float[Array, "tokens out"]:
    """For a few tokens: one loop widens each weight in a register, and adds it to a sum for each token."""
    x, weight = _in_order(x, weight)
    rows = weight.shape[0]
    tokens, (bands, group) = len(x), _pass_shape(len(x), weight, hardware)
    size = -(-rows // bands)
    starts = [min(band * size, rows - size) for band in range(bands)]  # the last may overlap the one before
    parts = [widen(jax.tree.map(itemgetter(slice(start, start + size)), weight)) for start in starts]
    planes_by_band = [part.planes if isinstance(part, Unpacked) else [part] for part in parts]
    x = jnp.pad(x, ((0, -tokens % group), (0, 0)))
    inputs = lax.optimization_barrier(inputs_by_plane(x, weight) if isinstance(weight, Packed) else [x])
    if tokens > group:  # the groups are an axis between the weight's rows and its columns
        planes_by_band = [[plane[:, None] for plane in planes] for planes in planes_by_band]
        inputs = [own.reshape(-1, group, own.shape[-1]).swapaxes(0, 1)[:, None] for own in inputs]
    terms = [
        reduce(jnp.add, map(jnp.multiply, planes, token))
        for token in zip(*inputs, strict=True)
        for planes in planes_by_band
    ]
    out = jnp.concatenate(sums_in_one_loop(terms)).reshape(group, bands * size, -1)
    out = out.transpose(2, 0, 1).reshape(-1, bands * size)[:tokens]
    if bands * size > rows:
        out = jnp.concatenate([out[:, : rows - size], out[:, -size:]], axis=1)
    return out * widen(weight.scales).T if isinstance(weight, Packed) and weight.run is None else out


def times(x: Float[Array, "tokens in"], weight: Array | Unpacked) -> Float[Array, "tokens out"]:
    """For many tokens: the library's matmul, by a widened weight."""
    if isinstance(weight, Unpacked):
        products = map(times, inputs_by_plane(x, weight.packed), weight.planes)
        return reduce(jnp.add, products) * jnp.ravel(weight.row_scales)
    return jnp.einsum("ti,oi->to", x, weight, precision="highest")


def times_in_bfloat16(x: Float[Array, "tokens in"], bits: Array) -> Float[Array, "tokens out"]:
    """As an accelerator multiplies: the inputs are rounded, and the sums are in float32."""
    weight = lax.bitcast_convert_type(bits, jnp.bfloat16)
    return jnp.einsum("ti,oi->to", x.astype(jnp.bfloat16), weight, preferred_element_type=jnp.float32)


def rounds_inputs(tokens: int, weight: Array | Packed, hardware: Hardware) -> bool:
    in_bfloat16 = not isinstance(weight, Packed) and weight.dtype == jnp.uint16
    return in_bfloat16 and hardware.multiplies_bfloat16 and tokens >= MANY_TOKENS


def widens_quickly(weight: Array | Packed) -> bool:
    """Floats do, and int8 with a scale for each row."""
    return not isinstance(weight, Packed) or (weight.kind == "int8" and not weight.run)


def times_columns(weight: Float[Array, "out in"], columns: Float[Array, "in tokens"]) -> Float[Array, "out tokens"]:
    """`weight @ columns`. For a few dozen tokens: this way round, the library repacks them and not the weight."""
    if isinstance(weight, Unpacked):
        pairs = zip(weight.planes, inputs_by_plane(columns.T, weight.packed), strict=True)
        return reduce(jnp.add, [times_columns(w, x.T) for w, x in pairs]) * weight.row_scales
    # The barriers keep XLA from folding the callers' transposes into the product.
    return lax.optimization_barrier(jnp.dot(weight, lax.optimization_barrier(columns), precision="highest"))


def describe(weight: Array | Packed) -> dict[str, object]:
    """As a table of tuned forms knows it."""
    kind = f"{weight.kind}/{weight.run or 'row'}" if isinstance(weight, Packed) else weight.dtype.name
    return {"weight": "x".join(map(str, weight.shape)), "type": kind}


def _pass_shape(tokens: int, weight: Array | Packed, hardware: Hardware) -> PassShape:
    """Sums that do not fit the registers, beside the weights and the inputs, would be kept in memory."""
    few_registers = hardware.vector_registers == 16
    group = min(tokens, 4 if few_registers or widens_quickly(weight) else 16)
    sums = (12 if group == 4 else 9) if few_registers else 16  # smaller groups have more bands, each with a weight
    most_bands = max(1, min(MOST_BANDS, math.prod(weight.shape) // SMALLEST_BAND))
    default = PassShape(min(sums // group, most_bands), group)
    bands = [bands for bands in (1, 2, 3, 4, 6, 8) if bands <= most_bands and bands * min(tokens, 4) <= 24]
    groups = sorted({min(tokens, group) for group in (4, 8, 16)})
    return hardware.tiling("one_pass", {"tokens": tokens, **describe(weight)}, default, bands=bands, group=groups)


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


def _cpu_matmul(x: Float[Array, "tokens in"], weight: Array | Packed, hardware: Hardware) -> Float[Array, "tokens out"]:
    form = Form(widened=len(x) > (1 if weight.dtype == jnp.float32 else FEW_TOKENS))
    if 1 < len(x) <= 4 * FEW_TOKENS:
        form = hardware.tiling("dense", {"tokens": len(x), **describe(weight)}, form, widened=(False, True))
    if not form.widened:
        return in_one_pass(x, weight, hardware)
    if weight.dtype == jnp.float32:
        return times(x, widen(weight))
    x, weight = _in_order(x, weight)
    out_size, in_size = weight.shape
    blocks = -(-out_size * in_size // CPU_BLOCK)
    size = -(-out_size // blocks)
    rounded = rounds_inputs(len(x), weight, hardware)
    x = x.astype(jnp.bfloat16) if rounded else x

    def product(block: Any) -> Array:
        return times_in_bfloat16(x, block) if rounded else times(x, widen(block))

    def one_block(index: Array, out: Array) -> Array:
        start = index * size  # slices are clamped, so the last block overlaps the one before
        block = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, size), weight)
        return lax.dynamic_update_slice_in_dim(out, product(block), start, 1)

    if blocks == 1:
        return product(weight)
    return lax.fori_loop(0, blocks, one_block, jnp.zeros((len(x), out_size), jnp.float32))
