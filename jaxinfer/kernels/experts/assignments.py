"""Assignment `token * k + choice` sends a token to an expert. Sorted by expert, they make a grouped matmul."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def is_local(chosen: Int[Array, "*shape"], experts: int) -> Bool[Array, "*shape"]:
    return (chosen >= 0) & (chosen < experts)


def sort_by_expert(
    chosen: Int[Array, "tokens k"], experts: int
) -> tuple[Int[Array, " tokens*k"], Int[Array, " experts+1"]]:
    """The assignments in order of expert, and where each expert's run starts. Other devices' come after the last."""
    expert = jnp.where(is_local(chosen, experts), chosen, experts).reshape(-1)
    starts = (expert < jnp.arange(experts + 1)[:, None]).sum(axis=1, dtype=jnp.int32)
    return jnp.argsort(expert), starts


def combine(
    outputs: Float[Array, "tokens*k hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    experts: int,
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum, in float32. Rows that are not local were never written, and may hold anything."""
    weighted = outputs.reshape(*chosen.shape, -1).astype(jnp.float32) * gates[..., None]
    return jnp.where(is_local(chosen, experts)[..., None], weighted, 0).sum(axis=1)
