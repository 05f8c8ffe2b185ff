"""The gated MLP."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split


class Mlp(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, width: int) -> None:
        split = Split.even(width, scope.shards.count)
        self.gate_up = Linear.split_outputs(scope, config.hidden_size, {"gate": split, "up": split}, config.mlp_bias)
        self.down = Linear.split_inputs(scope / "down", split, config.hidden_size, config.mlp_bias)
        self.gate = config.gate

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        """This device's term of the output."""
        return self.down(self.gate(*jnp.split(self.gate_up(x), 2, axis=-1)))
