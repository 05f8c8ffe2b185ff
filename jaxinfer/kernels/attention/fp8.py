"""The 8-bit cache. It holds `clip(x / scale, ±448)` as E4M3, and no back end sees a scale.

Attention is linear in the keys up to the softmax, and in the values after it. So the keys' scale multiplies the
queries instead, and the values' scale the result.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8

from jaxinfer.kernels.unpacking import decode

FP8 = jnp.float8_e4m3fn
LARGEST = 448.0  # the type has no infinity: whatever is rounded beyond this becomes NaN
ROUNDS = (4.0, 1.0)  # of `quantize_for_queries`: each settles the channels whose term is this many times the mean
DAMPING = 1 / 32  # how much an error in any direction counts, against one along the query


class CacheScales(NamedTuple):
    """None stands for 1."""

    keys: Float[Array, " kv_heads"] | None = None
    values: Float[Array, " kv_heads"] | None = None


UNSCALED = CacheScales()


def quantize(x: Float[Array, "tokens kv_heads dim"], scale: Float[Array, " kv_heads"] | None) -> Array:
    x = x.astype(jnp.float32)
    scaled = x if scale is None else x / scale[:, None]
    return jnp.clip(scaled, -LARGEST, LARGEST).astype(FP8)


def quantize_for_queries(k: Float[Array, "tokens kv_heads dim"], q: Float[Array, "tokens heads dim"]) -> Array:
    """Round keys so that their errors cancel in a score, and not each to the nearest code.

    A head's queries have much in common, so a token's own stand in for those that will read its key. A few channels
    make up most of a score, and are large, where E4M3 is coarse. Those are rounded first. The rest then move, as
    little as they can, to make up what the score has lost or gained.
    """
    k = jnp.clip(k.astype(jnp.float32), -LARGEST, LARGEST)
    query = q.astype(jnp.float32).reshape(*k.shape[:2], -1, k.shape[2]).sum(axis=2)
    terms = jnp.abs(query * k)
    damping = DAMPING * _dot(query, query) + jnp.finfo(jnp.float32).tiny
    moved = k
    for threshold in ROUNDS:
        settled = terms > threshold * terms.mean(axis=-1, keepdims=True)
        moved = jnp.where(settled, from_codes(to_codes(quantize(moved, None))), moved)
        score_error = _dot(query, moved - k)
        direction = jnp.where(settled, 0, query)
        moved -= direction * score_error / (_dot(direction, direction) + damping)
    return quantize(moved, None)


def rescale(x: Float[Array, "tokens heads dim"], scale: Float[Array, " kv_heads"] | None) -> Array:
    """Multiply each head by the scale of the KV head that it reads."""
    if scale is None:
        return x
    by_head = jnp.repeat(scale, x.shape[1] // len(scale))
    return (x * by_head[:, None]).astype(x.dtype)


def to_codes(x: Float[Array, "*shape"]) -> Int8[Array, "*shape"]:
    """The bits of values that E4M3 can hold."""
    return lax.bitcast_convert_type(x.astype(FP8), jnp.int8)


def from_codes(codes: Int8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """In float32."""
    return lax.platform_dependent(codes, cpu=_through_float16, default=lambda codes: decode(codes, "fp8")[0])


def _through_float16(codes: Int8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A CPU widens a float16 in one instruction, and keeps its subnormals, which other devices may not."""
    sign_and_magnitude = (codes.astype(jnp.int16) << 7) & ~0x4000
    bias_gap = 15 - 7  # between the two types' exponents
    return lax.bitcast_convert_type(sign_and_magnitude, jnp.float16).astype(jnp.float32) * 2.0**bias_gap


def _dot(a: Float[Array, "*shape dim"], b: Float[Array, "*shape dim"]) -> Float[Array, "*shape 1"]:
    return (a * b).sum(axis=-1, keepdims=True)
