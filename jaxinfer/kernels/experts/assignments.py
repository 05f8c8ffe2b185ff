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
    return argsort(expert, experts + 1), starts


def argsort(values: Int[Array, " count"], bound: int) -> Int[Array, " count"]:
    """Of values below `bound`. Sorting one array, with the index in its low bits, compiles far faster for a TPU."""
    size = 1 << (len(values) - 1).bit_length()
    if bound * size > 2**31:
        return jnp.argsort(values)
    return jnp.sort(values * size + jnp.arange(len(values)), stable=False) & (size - 1)


def combine(
    outputs: Float[Array, "k tokens hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    experts: int,
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum, in float32. Rows that are not local were never written, and may hold anything."""
    weighted = outputs.astype(jnp.float32) * gates.T[..., None]
    return jnp.where(is_local(chosen, experts).T[..., None], weighted, 0).sum(axis=0)
