"""A head for multi-token prediction: one more layer of the target's own kind, stored in its checkpoint."""

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert.rules import Weights
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import Kernels
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import Scope
from jaxinfer.models.decoder import Hidden, Layer, root_scope
from jaxinfer.models.drafters.base import DraftModel, Ends, Target


def build(
    config: ModelConfig, weights: Weights, mesh: Mesh | AbstractMesh, kernels: Kernels, dp_attention: bool
) -> DraftModel:
    scope = root_scope(config, weights, mesh, kernels, dp_attention)
    ends, layer = MtpEnds(scope / "mtp", config), Layer(scope / "layers" / config.layers, config, config.layers)
    return DraftModel(config, ends, [layer], taps=(config.layers,))


class MtpEnds(Ends):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(scope / name, config.hidden_size, config.norm_eps, config.norm_offset)

        self.embed_norm = norm("embed_norm")
        self.state_norm = norm("state_norm")
        self.merge = Linear.replicated(scope / "merge", 2 * config.hidden_size, config.hidden_size, bias=False)
        self.out_norm = norm("out_norm")

    def enter(self, tokens: Int[Array, " tokens"], state: Hidden, target: Target) -> Hidden:
        return self.merge(jnp.concatenate([self.embed_norm(target.embed(tokens)), self.state_norm(state)], axis=1))

    def logits(self, x: Hidden, target: Target) -> Float[Array, "rows vocab"]:
        return target.head.project(self.out_norm(x), target.embed.table)

    def state(self, tapped: Hidden, target: Target) -> Hidden:
        return target.head.norm(tapped)

    def next_state(self, x: Hidden) -> Hidden:
        return self.out_norm(x)
