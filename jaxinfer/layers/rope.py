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
        """Element i pairs with i + pairs, or with its neighbour if `interleaved`. The result is half-split.

        Whatever a head has beyond the pairs is left as it is.
        """
        turning, rest = jnp.split(x, [2 * self.cos.shape[-1]], axis=-1)
        a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate([*turned, rest] if rest.size else turned, axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    dim: int  # how many of a head's entries turn, from the first
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    magnitude: float = 1.0  # of cos and sin
    divisors: tuple[float, ...] = ()  # one for each pair's frequency, if any. Infinity keeps a pair still

    def frequencies(self) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        if self.scaling:
            slowed = self.scaling.slowed(frequencies, self.theta)
            frequencies *= 1 - slowed + slowed / self.scaling.factor
        if self.divisors:
            frequencies /= self.divisors
        return frequencies.astype(np.float32)

    def rotation(self, positions: Int[Array, "tokens *pairs"]) -> Rotation:
        """A token has one position, or one for each pair."""
        angles = positions.astype(jnp.float32).reshape(len(positions), 1, -1) * self.frequencies()
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)


@dataclass(frozen=True)
class LongRope:
    """One RoPE for texts of up to `context` tokens, and another for longer ones.

    Switching as a text grows would outdate all of its cached keys, so an engine keeps to one of them.
    """

    context: int
    short: Rope
    long: Rope

    def for_length(self, length: int) -> Rope:
        return self.short if length <= self.context else self.long
