"""The weights of the experts that one device holds."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float

Activation = Callable[[Array, Array], Array]
"""Combines the gate's and the up projection's outputs, as in `silu(gate) * up`."""


class ExpertWeights(NamedTuple):
    gate_up: Float[Array, "experts 2*width hidden"]  # gate rows first
    down: Float[Array, "experts hidden width"]
    gate_up_bias: Float[Array, "experts 2*width"] | None = None
    down_bias: Float[Array, "experts hidden"] | None = None
