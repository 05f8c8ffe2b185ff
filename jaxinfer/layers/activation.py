"""Activation functions, under their names in config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


@dataclass(frozen=True)
class Glu:
    """`activation(gate) * up`. A value rather than a closure, so that layers which are alike compare equal."""

    activation: str

    def __call__(self, gate: Array, up: Array) -> Array:
        return (ACTIVATIONS[self.activation](gate.astype(jnp.float32)) * up).astype(up.dtype)


@dataclass(frozen=True)
class ClampedGlu:
    """The gate of gpt-oss."""

    limit: float
    alpha: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate.astype(jnp.float32), self.limit)
        linear = jnp.clip(up.astype(jnp.float32), -self.limit, self.limit) + 1
        return (gate * jax.nn.sigmoid(self.alpha * gate) * linear).astype(up.dtype)


@dataclass(frozen=True)
class Ungated:
    """For an MLP that has only an up projection."""

    activation: str

    def __call__(self, up: Array) -> Array:
        return ACTIVATIONS[self.activation](up.astype(jnp.float32)).astype(up.dtype)


Gate = Glu | ClampedGlu | Ungated
