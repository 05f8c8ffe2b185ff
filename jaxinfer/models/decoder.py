"""The one decoder. Its stages run inside `shard_map`, and the engine strings them together:

x, context = model.embed(tokens), model.embed.context(layout.positions)
for i, layer in enumerate(model.layers):
    x, pools[i] = layer(x, pools[i], layout, context)
logits = model.head(x[rows], model.embed.table)
"""

from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert.rules import Weights
from jaxtyping import Array, Bool, Float

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.layers.attention import Attention
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.embedding import Context, Embedding, Head
from jaxinfer.layers.latent_attention import LatentAttention
from jaxinfer.layers.mlp import Mlp
from jaxinfer.layers.moe import Moe
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Shards
from jaxinfer.layers.vision import Vision
from jaxinfer.parallel.mesh import EXPERT, TENSOR

Hidden = Float[Array, "tokens hidden"]


class Decoder(nnx.Module):
    """Building one checks every tensor's name and shape, and reads none: each parameter's value is a `Lazy`."""

    def __init__(self, config: ModelConfig, weights: Weights, mesh: Mesh | AbstractMesh, kernels: Kernels) -> None:
        scope = Scope(weights, Shards(mesh.shape[EXPERT], mesh.shape[TENSOR]), kernels, quantizer=config.quantizer)
        self.embed = Embedding(scope / "embed", config)
        self.layers = nnx.List([Layer(scope / "layers" / index, config, index) for index in range(config.layers)])
        self.head = Head(scope / "head", config)
        self.vision = Vision(scope / "vision", config.vision, config.hidden_size) if config.vision else None
        weights.check_all_used()
        if config.quantizer:
            config.quantizer.check_patterns(weights.taken.items())


class Layer(nnx.Module):
    """It does not keep its number, so layers that are alike have equal graphs and can share an executable."""

    def __init__(self, scope: Scope, config: ModelConfig, index: int) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(scope / name, config.hidden_size, config.norm_eps, config.norm_offset)

        window = config.window if index in config.sliding_layers else None
        self.attention_norm = norm("attention_norm")
        self.attention = (
            LatentAttention(scope / "attention", config, config.latent)
            if config.latent
            else Attention(scope / "attention", config, window)
        )
        self.attention_output_norm = norm("attention_output_norm") if config.output_norms else None
        self.mlp_norm = norm("mlp_norm")
        self.mlp = (
            Moe(scope / "mlp", config, config.experts)
            if config.experts and index not in config.experts.dense_layers
            else Mlp(scope / "mlp", config, config.mlp_width)
        )
        self.mlp_output_norm = norm("mlp_output_norm") if config.output_norms else None
        self.residual_scale = config.residual_scale
        self.shards = scope.shards

    @property
    def attention_spec(self) -> AttentionSpec:
        return self.attention.spec

    def __call__(self, x: Hidden, pool: Array, layout: Layout, context: Context) -> tuple[Hidden, Array]:
        x, pool = self.attend(x, pool, layout, context)
        return self.feed_forward(x, layout.live), pool

    def attend(self, x: Hidden, pool: Array, layout: Layout, context: Context) -> tuple[Hidden, Array]:
        rotation = context.rotation
        if self.attention_spec.window and context.sliding_rotation:
            rotation = context.sliding_rotation
        term, pool = self.attention(self.attention_norm(x), pool, layout, rotation)
        return self._add(x, term, self.attention_output_norm), pool

    def feed_forward(self, x: Hidden, live: Bool[Array, " tokens"]) -> Hidden:
        y = self.mlp_norm(x)
        return self._add(x, self.mlp(y, live) if isinstance(self.mlp, Moe) else self.mlp(y), self.mlp_output_norm)

    def _add(self, x: Hidden, term: Hidden, norm: RmsNorm | None) -> Hidden:
        """Each device holds one term of a branch's output. Summing them is one of the layer's two all-reduces."""
        y = self.shards.sum(term)
        return x + self.residual_scale * (y if norm is None else norm(y))
