"""A CLIP vision tower and a LLaVA projector. Both are small beside the decoder, so every device has a whole copy."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.config import VisionConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import LayerNorm
from jaxinfer.layers.scope import Scope

_PROJECTOR_EPS = 1e-5


class Vision(nnx.Module):
    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int) -> None:
        width, patch = config.width, config.patch_size
        self.patches = scope.float32(scope.take("patches.weight", width, 3, patch, patch))
        self.class_token = scope.float32(scope.take("class_token", width))
        self.positions = scope.float32(scope.take("positions.weight", 1 + config.patches, width))
        self.norm = LayerNorm(scope / "norm", width, config.norm_eps)
        self.layers = nnx.List([VisionLayer(scope / "layers" / index, config) for index in range(config.layers)])
        self.projector = Projector(scope / "projector", config, hidden_size)
        self.config = config
        self.kernels = scope.kernels

    def __call__(self, pixels: Float[Array, "height width 3"]) -> Float[Array, "tokens hidden"]:
        """The embeddings of one preprocessed image."""
        config = self.config
        patch, side = config.patch_size, config.image_size // config.patch_size
        grid = pixels[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)
        x = jnp.einsum("yixjc,wcij->yxw", grid, self.patches[...], precision="highest").reshape(-1, config.width)
        x = jnp.concatenate([self.class_token[...][None], x]) + self.positions[...]
        x = self.norm(x).astype(self.kernels.activation_dtype)
        for layer in self.layers:
            x = layer(x)
        return self.projector(x if config.keep_class else x[1:])


class VisionLayer(nnx.Module):
    def __init__(self, scope: Scope, config: VisionConfig) -> None:
        width = config.width
        self.attention_norm = LayerNorm(scope / "attention_norm", width, config.norm_eps)
        self.q, self.k, self.v, self.out = (
            Linear.replicated(scope / "attention" / name, width, width, bias=True) for name in ("q", "k", "v", "out")
        )
        self.mlp_norm = LayerNorm(scope / "mlp_norm", width, config.norm_eps)
        self.up = Linear.replicated(scope / "mlp" / "up", width, config.mlp_width, bias=True)
        self.down = Linear.replicated(scope / "mlp" / "down", config.mlp_width, width, bias=True)
        self.config = config

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        y = self.attention_norm(x)
        q, k, v = (linear(y).reshape(len(x), self.config.heads, -1) for linear in (self.q, self.k, self.v))
        scores = jnp.einsum("qhd,khd->hqk", q, k, precision="highest", preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype)
        x += self.out(jnp.einsum("hqk,khd->qhd", weights, v, precision="highest").reshape(x.shape))
        return x + self.down(ACTIVATIONS[self.config.activation](self.up(self.mlp_norm(x))))


class Projector(nnx.Module):
    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int) -> None:
        self.first = Linear.replicated(scope / "first", config.width, hidden_size, bias=True)
        self.second = Linear.replicated(scope / "second", hidden_size, hidden_size, bias=True)
        self.first_norm, self.second_norm = (
            LayerNorm(scope / name, hidden_size, _PROJECTOR_EPS) if config.projector_norms else None
            for name in ("first_norm", "second_norm")
        )

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens hidden"]:
        x = self.first(x)
        x = self.second(ACTIVATIONS["gelu"](x if self.first_norm is None else self.first_norm(x)))
        return x if self.second_norm is None else self.second_norm(x)
