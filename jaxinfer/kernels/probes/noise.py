"""Random arrays that cost next to nothing to compile. `jax.random` would double the time of the start-up check."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, UInt

Seed = UInt[Array, ""]
_GOLDEN_RATIO, _MURMUR_1, _MURMUR_2 = np.uint32(0x9E3779B9), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def split(seed: Seed, count: int) -> list[Seed]:
    return [_mix(seed * _GOLDEN_RATIO + index + 1) for index in range(count)]


def bits(seed: Seed, shape: tuple[int, ...]) -> UInt[Array, "*shape"]:
    """A hash of each element's place."""
    place = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        place += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
    return _mix(place * _GOLDEN_RATIO + seed)


def noise(seed: Seed, shape: tuple[int, ...], dtype: DTypeLike, deviation: float = 1.0) -> Array:
    """Uniform, around zero."""
    centred = lax.bitcast_convert_type(bits(seed, shape), jnp.int32).astype(jnp.float32) / 2.0**32
    return (centred * (12**0.5 * deviation)).astype(dtype)


def _mix(x: UInt[Array, "*shape"]) -> UInt[Array, "*shape"]:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * _MURMUR_1
    x = (x ^ x >> 13) * _MURMUR_2
    return x ^ x >> 16
