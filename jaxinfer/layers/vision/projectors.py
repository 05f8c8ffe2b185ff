"""The ways from a tower's last states to the decoder's embeddings. Each block of patches becomes one token."""

from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import LayerNorm, RmsNorm
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.vision.config import VisionConfig

States = Float[Array, "patches width"]
Embeddings = Float[Array, "tokens hidden"]

_MLP_EPS = 1e-5


def tower_norm(scope: Scope, config: VisionConfig, size: int) -> LayerNorm | RmsNorm:
    return (RmsNorm if config.rms_norm else LayerNorm)(scope, size, config.norm_eps)


class MlpProjector(nnx.Module):
    """LLaVA's, to which Yi-VL adds two norms."""

    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int) -> None:
        self.first = Linear.replicated(scope / "first", config.width, hidden_size, bias=True)
        self.second = Linear.replicated(scope / "second", hidden_size, hidden_size, bias=True)
        self.first_norm, self.second_norm = (
            LayerNorm(scope / name, hidden_size, _MLP_EPS) if config.projector == "normed_mlp" else None
            for name in ("first_norm", "second_norm")
        )

    def __call__(self, x: States) -> Embeddings:
        x = self.first(x)
        x = self.second(ACTIVATIONS["gelu"](x if self.first_norm is None else self.first_norm(x)))
        return x if self.second_norm is None else self.second_norm(x)


class LinearProjector(nnx.Module):
    """SmolVLM's: a block's patches, side by side."""

    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int) -> None:
        self.block_width = config.merge**2 * config.width
        self.norm = tower_norm(scope / "norm", config, config.width)
        self.out = Linear.replicated(scope / "out", self.block_width, hidden_size, bias=False)

    def __call__(self, x: States) -> Embeddings:
        return self.out(self.norm(x).reshape(-1, self.block_width))


class PoolingProjector(nnx.Module):
    """Gemma 3's: the mean of a block's patches."""

    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int) -> None:
        self.block_shape = config.merge**2, config.width
        self.norm = tower_norm(scope / "norm", config, config.width)
        self.pooled_norm = RmsNorm(scope / "pooled_norm", config.width, config.norm_eps, offset=1.0)
        self.out = Linear.replicated(scope / "out", config.width, hidden_size, bias=False)

    def __call__(self, x: States) -> Embeddings:
        return self.out(self.pooled_norm(self.norm(x).reshape(-1, *self.block_shape).mean(axis=1)))


class Merger(nnx.Module):
    """Qwen's: an MLP over a block's patches, side by side. The norm spans each patch, or else the whole block."""

    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int, norm_block: bool = False) -> None:
        self.block_width = config.merge**2 * config.width
        self.norm_width = self.block_width if norm_block else config.width
        self.norm = tower_norm(scope / "norm", config, self.norm_width)
        self.first = Linear.replicated(scope / "first", self.block_width, self.block_width, bias=True)
        self.second = Linear.replicated(scope / "second", self.block_width, hidden_size, bias=True)

    def __call__(self, x: States) -> Embeddings:
        blocks = self.norm(x.reshape(-1, self.norm_width)).reshape(-1, self.block_width)
        return self.second(ACTIVATIONS["gelu"](self.first(blocks)))


PROJECTORS = {
    "mlp": MlpProjector,
    "normed_mlp": MlpProjector,
    "linear": LinearProjector,
    "pooling": PoolingProjector,
    "merger": Merger,
}
