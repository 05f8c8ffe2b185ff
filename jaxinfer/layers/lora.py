"""Many low-rank adapters beside one linear layer. Each lies in a slot, and each token says which slot it wants."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.linear import widen
from jaxinfer.layers.linear import Linear

Wanted = Bool[Array, "tokens slots*rank"]
Factors = Mapping[str, Any]
"""`a` is [parts * slots * rank, in]. `b` has a scaled [slots * rank, out] for each part of a fused layer."""


def wanted_columns(chosen: Int[Array, " tokens"], slots: int, rank: int) -> Wanted:
    """Slots count from 1, and 0 is the base."""
    return 1 + jnp.arange(slots * rank) // rank == chosen[:, None]


class AdaptedLinear(nnx.Module):
    """It multiplies by every slot's factors, so its cost does not depend on which tokens want which."""

    def __init__(self, base: Linear, factors: Factors, wanted: Wanted) -> None:
        self.base, self.factors, self.wanted = base, nnx.data(factors), nnx.data(wanted)

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y, parts = self.base(x), self.factors["b"]
        lows = jnp.split(_times("ti,ri->tr", x, self.factors["a"]), len(parts), axis=1)
        terms = [_times("tr,ro->to", jnp.where(self.wanted, low, 0), b) for low, b in zip(lows, parts, strict=True)]
        return (y + jnp.concatenate(terms, axis=1)).astype(y.dtype)


def adapt(layer: nnx.Module, factors: Mapping[str, Factors], wanted: Wanted) -> None:
    """Put an `AdaptedLinear` at each dotted path of a traced layer."""
    for path, own in factors.items():
        *parents, name = path.split(".")
        holder = layer
        for parent in parents:
            holder = getattr(holder, parent)
        setattr(holder, name, AdaptedLinear(getattr(holder, name), own, wanted))


def _times(formula: str, x: Array, factor: Array) -> Array:
    if factor.dtype == jnp.bfloat16:
        return jnp.einsum(formula, x.astype(factor.dtype), factor, preferred_element_type=jnp.float32)
    return jnp.einsum(formula, x, widen(factor), precision="highest")
