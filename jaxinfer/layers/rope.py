"""Rotary position embeddings. A scaling stretches the context by slowing some frequencies `factor`-fold."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def slowed(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency moves to its slowed value, from 0 to 1."""
        return np.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows pairs that turn under `slow_turns` times in the original context, and spares those over `fast_turns`."""

    factor: float
    context: int
    slow_turns: float
    fast_turns: float

    def slowed(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.context * frequencies / (2 * math.pi)
        return np.interp(turns, [self.slow_turns, self.fast_turns], [1, 0])


@dataclass(frozen=True)
class YarnScaling:
    """As `Llama3Scaling`, but the ramp between the two is linear in the pair's number, not in its turns."""

    factor: float
    context: int
    slow_turns: float
    fast_turns: float
    truncate: bool  # the ramp starts and ends at whole pairs

    def slowed(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        start, end = (
            pairs * math.log(self.context / (2 * math.pi * turns), theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - start) / (end - start or 1e-3), 0, 1)


class Rotation(NamedTuple):
    cos: Float[Array, "tokens 1 pairs"]
    sin: Float[Array, "tokens 1 pairs"]

    def apply(self, x: Float[Array, "tokens heads dim"], interleaved: bool = False) -> Float[Array, "tokens heads dim"]:
        """Element i pairs with i + dim/2, or with its neighbour if `interleaved`. The result is half-split."""
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    dim: int
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    magnitude: float = 1.0  # of cos and sin

    def frequencies(self) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        if self.scaling:
            slowed = self.scaling.slowed(frequencies, self.theta)
            frequencies *= 1 - slowed + slowed / self.scaling.factor
        return frequencies.astype(np.float32)

    def rotation(self, positions: Int[Array, " tokens"]) -> Rotation:
        angles = positions.astype(jnp.float32)[:, None, None] * self.frequencies()
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)
