"""Dense matmuls and embedding look-ups. Weights are `[out, in]`."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


def rows(table: Float[Array, "vocab hidden"], ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    return table.at[ids].get(mode="clip")


def matmul(x: Float[Array, "tokens in"], weight: Array, platform: str) -> Float[Array, "tokens out"]:
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32)
