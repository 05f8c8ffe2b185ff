"""The weights of the experts that one device holds."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Activation = Callable[..., Array]
"""Combines the gate's and the up projection's outputs, as in `silu(gate) * up`. With no gate, it takes only `up`."""


def projections(activation: Activation) -> tuple[str, ...]:
    """Those whose outputs it takes."""
    return ("gate", "up") if len(inspect.signature(activation).parameters) > 1 else ("up",)


def activate(activation: Activation, fused: Array, axis: int = -1) -> Array:
    return activation(*jnp.split(fused, len(projections(activation)), axis))


class ExpertWeights(NamedTuple):
    gate_up: Float[Array, "experts 2*width hidden"]  # gate rows first, if there is a gate
    down: Float[Array, "experts hidden width"]
    gate_up_bias: Float[Array, "experts 2*width"] | None = None
    down_bias: Float[Array, "experts hidden"] | None = None
