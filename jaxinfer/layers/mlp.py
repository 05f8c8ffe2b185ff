"""The gated MLP, and a relative that is gated by a layer's own embedding."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.kernels.experts.weights import activate, projections
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split


class Mlp(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, width: int) -> None:
        split = Split.even(width, scope.shards.count)
        outputs = dict.fromkeys(projections(config.gate), split)
        self.gate_up = Linear.split_outputs(scope, config.hidden_size, outputs, config.mlp_bias)
        self.down = Linear.split_inputs(scope / "down", split, config.hidden_size, config.mlp_bias)
        self.gate = config.gate

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        """This device's term of the output."""
        return self.down(activate(self.gate, self.gate_up(x)))


class LayerInputMlp(nnx.Module):
    """A layer's embedding of the token takes the place of the up projection. It is narrow, so it is not split."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        hidden, size = config.hidden_size, config.layer_input_size
        self.gate = Linear.replicated(scope / "gate", hidden, size, bias=False)
        self.down = Linear.replicated(scope / "down", size, hidden, bias=False)
        self.norm = RmsNorm(scope / "norm", hidden, config.norm_eps)
        self.glu = config.gate

    def __call__(self, x: Float[Array, "tokens hidden"], own: Float[Array, "tokens size"]) -> Array:
        return self.norm(self.down(activate(self.glu, jnp.concatenate([self.gate(x), own], axis=1))))
