"""Many low-rank adapters beside one linear layer. Each lies in a slot, and each token says which slot it wants."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.linear import FEW_TOKENS, widen
from jaxinfer.kernels.loops import IN_BOUNDS, sums_in_one_loop
from jaxinfer.layers.linear import Linear

Factors = Mapping[str, Any]
"""`a` is [parts, slots, rank, in]. `b` has a scaled [slots, rank, out] for each part of a fused layer."""

Chosen = Int[Array, " tokens"]
"""Slots count from 1, and 0 is the base."""

MOST_UNROLLED = 32  # of a rank


class AdaptedLinear(nnx.Module):
    def __init__(self, base: Linear, factors: Factors, chosen: Chosen) -> None:
        self.base, self.factors, self.chosen = base, nnx.data(factors), nnx.data(chosen)

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y, a, b = self.base(x), self.factors["a"], self.factors["b"]
        few = self.base.kernels.native_cpu and len(x) <= FEW_TOKENS and a.shape[2] <= MOST_UNROLLED
        terms = (_by_own_slot if few else _by_every_slot)(x, a, b, self.chosen)
        return (y + jnp.concatenate(terms, axis=1)).astype(y.dtype)


def adapt(layer: nnx.Module, factors: Mapping[str, Factors], chosen: Chosen) -> None:
    """Put an `AdaptedLinear` at each dotted path of a traced layer."""
    for path, own in factors.items():
        *parents, name = path.split(".")
        holder = layer
        for parent in parents:
            holder = getattr(holder, parent)
        setattr(holder, name, AdaptedLinear(getattr(holder, name), own, chosen))


def _by_every_slot(x: Array, a: Array, parts: list[Array], chosen: Chosen) -> list[Array]:
    """Plain matmuls, between which each token keeps only the columns of its own slot."""
    _, slots, rank, inputs = a.shape
    wanted = 1 + jnp.arange(slots * rank) // rank == chosen[:, None]
    lows = jnp.split(_times("ti,ri->tr", x, a.reshape(-1, inputs)), len(parts), axis=1)
    pairs = zip(lows, parts, strict=True)
    return [_times("tr,ro->to", jnp.where(wanted, low, 0), b.reshape(slots * rank, -1)) for low, b in pairs]


def _by_own_slot(x: Array, a: Array, parts: list[Array], chosen: Chosen) -> list[Array]:
    """For a CPU's decode. Each gather fuses into the loop that multiplies, so nothing is copied."""
    rank, slot = a.shape[2], jnp.maximum(chosen - 1, 0)
    (lows,) = sums_in_one_loop([widen(a.at[:, slot].get(**IN_BOUNDS)) * x[:, None]])  # [parts, tokens, rank]
    lows = jnp.where(chosen[:, None] > 0, lows, 0)

    def term(low: Array, b: Array) -> Array:
        rows = b.reshape(-1, b.shape[-1])
        products = [low[:, r, None] * widen(rows.at[slot * rank + r].get(**IN_BOUNDS)) for r in range(rank)]
        return sum(products[1:], products[0])

    return lax.optimization_barrier([term(low, b) for low, b in zip(lows, parts, strict=True)])


def _times(formula: str, x: Array, factor: Array) -> Array:
    if factor.dtype == jnp.bfloat16:
        return jnp.einsum(formula, x.astype(factor.dtype), factor, preferred_element_type=jnp.float32)
    return jnp.einsum(formula, x, widen(factor), precision="highest")
