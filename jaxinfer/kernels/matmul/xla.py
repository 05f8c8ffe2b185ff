"""Dense matmuls left to XLA, on any device."""

from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float

from jaxinfer.kernels import linear
from jaxinfer.kernels.hardware import Hardware


def dense(
    x: Float[Array, "tokens in"], weight: Float[Array, "out in"] | Packed, dtype: DTypeLike, hardware: Hardware
) -> Float[Array, "tokens out"]:
    return linear.matmul(x, weight, hardware).astype(dtype)
