"""What every back end does to multiply by a `Packed` weight.

Codes are int8 whatever they mean, and are decoded with integer operations alone, since most devices have no 4-bit
types and only the newest have 8-bit floats. A byte of 4-bit codes gives two planes, each for half of the inputs.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.lazy import Kind
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int, Int8


def decode(codes: Int8[Array, "*shape"], kind: Kind) -> list[Float[Array, "*shape"]]:
    """The float32 value of each plane of codes, before zero points and scales."""
    byte = codes.astype(jnp.int32)
    planes = [byte << 28 >> 28, byte >> 4] if kind in ("int4", "fp4") else [byte]
    if kind in ("int8", "int4"):
        return [plane.astype(jnp.float32) for plane in planes]
    return [_small_float(plane, *((4, 3) if kind == "fp8" else (2, 1))) for plane in planes]


def line_up(x: Float[Array, "rows in"], order: Int[Array, "*rows columns"] | None, columns: int) -> Array:
    """Give each of a packed weight's `columns` its input, or zero if it is padding."""
    if order is None:
        return jnp.pad(x, [(0, 0), (0, columns - x.shape[1])])
    picked = x[:, order] if order.ndim == 1 else jnp.take_along_axis(x, order, axis=1)
    return jnp.where(order >= 0, picked, 0)


def inputs_by_plane(x: Float[Array, "rows in"], weight: Packed) -> list[Float[Array, "rows bytes"]]:
    x = line_up(x, weight.order, weight.shape[-1])
    if weight.planes == 1 or weight.run is None:
        return [x]
    halves = x.reshape(len(x), -1, 2, weight.run // 2)
    return [halves[:, :, half].reshape(len(x), -1) for half in range(2)]


def upright(packed: Packed) -> Packed:
    """Undo `turn`, for the XLA path."""
    if packed.turned_rows is None:
        return packed
    runs = packed.shape[-1] // packed.run if packed.run else 1

    def back(part: Array, columns: int | None) -> Array:
        return part[..., :columns, : packed.turned_rows].swapaxes(-1, -2)

    zeros = None if packed.zeros is None else back(packed.zeros, runs)
    return replace(
        packed, codes=back(packed.codes, None), scales=back(packed.scales, runs), zeros=zeros, turned_rows=None
    )


def dequantize(packed: Packed) -> Float[Array, "... out columns"]:
    packed = upright(packed)
    runs = (*packed.scales.shape, -1)
    values = jnp.concatenate([plane.reshape(runs) for plane in decode(packed.codes, packed.kind)], axis=-1)
    if packed.zeros is not None:
        values -= packed.zeros.astype(jnp.float32)[..., None]
    return (values * packed.scales.astype(jnp.float32)[..., None]).reshape(packed.shape)


def _small_float(code: Array, exponent_bits: int, fraction_bits: int) -> Array:
    """`code` is sign-extended. Subnormals go their own way, since devices flush float32's to zero."""
    bias, magnitude = 2 ** (exponent_bits - 1) - 1, code & (2 ** (exponent_bits + fraction_bits) - 1)
    normal = lax.bitcast_convert_type((magnitude << (23 - fraction_bits)) + ((127 - bias) << 23), jnp.float32)
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits)
    value = jnp.where(magnitude < 2**fraction_bits, subnormal, normal)
    return jnp.where(code < 0, -value, value)
