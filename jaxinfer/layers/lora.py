"""Many low-rank adapters beside one linear layer. Each lies in a slot, and each token says which slot it wants."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.linear import widen
from jaxinfer.layers.linear import Linear

Factors = Mapping[str, Any]
"""`a` is [parts * slots * rank, in]. `b` has a [slots * rank, out] for each part of a fused layer, with the scale in it."""


@dataclass(frozen=True)
class SlotShape:
    slots: int
    rank: int  # a smaller one is padded with zeros


class AdaptedLinear(nnx.Module):
    """It multiplies by every slot's factors, so its cost does not depend on which tokens want which."""

    def __init__(self, base: Linear, factors: Factors, wanted: Float[Array, "tokens slots*rank"]) -> None:
        self.base, self.factors, self.wanted = base, nnx.data(factors), nnx.data(wanted)

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y, parts = self.base(x), self.factors["b"]
        lows = jnp.split(_times("ti,ri->tr", x, self.factors["a"]), len(parts), axis=1)
        terms = [_times("tr,ro->to", jnp.where(self.wanted, low, 0), b) for low, b in zip(lows, parts, strict=True)]
        return (y + jnp.concatenate(terms, axis=1)).astype(y.dtype)


def adapt(layer: nnx.Module, factors: Mapping[str, Factors], slots: Int[Array, " tokens"], rank: int) -> None:
    """Put an `AdaptedLinear` at each dotted path of a traced layer. Slots count from 1, and 0 is the base."""
    for path, own in factors.items():
        *parents, name = path.split(".")
        holder = layer
        for parent in parents:
            holder = getattr(holder, parent)
        wanted = 1 + jnp.arange(len(own["b"][0])) // rank == slots[:, None]
        setattr(holder, name, AdaptedLinear(getattr(holder, name), own, wanted))


def _times(formula: str, x: Array, factor: Array) -> Array:
    if factor.dtype == jnp.bfloat16:
        return jnp.einsum(formula, x.astype(factor.dtype), factor, preferred_element_type=jnp.float32)
    return jnp.einsum(formula, x, widen(factor), precision="highest")
