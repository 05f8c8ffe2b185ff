"""The one decoder. It runs inside `shard_map`:

x, pools = model(model.embed(tokens), pools, model.embed.batch(spans, tables))
logits = model.head(x[rows], model.embed.table)
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert.rules import Weights
from jaxtyping import Array, Float

from jaxinfer.cache.groups import CacheGroups
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.kernels.routing.spec import Routing
from jaxinfer.layers.attention import Attention, SharedCacheAttention
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.dispatch import has_ragged_all_to_all
from jaxinfer.layers.embedding import Embedding, Head
from jaxinfer.layers.latent_attention import LatentAttention
from jaxinfer.layers.mlp import LayerInputMlp, Mlp
from jaxinfer.layers.moe import Moe, SideBySideMoe
from jaxinfer.layers.norm import NoNorm, RmsNorm
from jaxinfer.layers.recurrence import RECURRENCES
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Shards
from jaxinfer.layers.vision.tower import Vision
from jaxinfer.parallel.mesh import DATA, EXPERT, TENSOR

Hidden = Float[Array, "tokens hidden"]
Memory = Any
"""What a layer remembers: attention's pool, a recurrence's `State`, or None."""
LayerFunction = Callable[[Hidden, Memory, Batch], tuple[Hidden, Memory]]


def root_scope(
    config: ModelConfig, weights: Weights, mesh: Mesh | AbstractMesh, kernels: Kernels, dp_attention: bool = False
) -> Scope:
    shards = Shards(mesh.shape[EXPERT], mesh.shape[TENSOR])
    if dp_attention:
        shards = replace(shards, ranks=mesh.shape[DATA], ragged=has_ragged_all_to_all(mesh, kernels.hardware))
    return Scope(weights, shards, kernels, quantizer=config.quantizer)


class Decoder(nnx.Module):
    """Building one checks every tensor's name and shape, and reads none: each parameter's value is a `Lazy`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        mesh: Mesh | AbstractMesh,
        kernels: Kernels,
        dp_attention: bool = False,
    ) -> None:
        scope = root_scope(config, weights, mesh, kernels, dp_attention)
        self.config, self.shards = config, scope.shards
        self.embed = Embedding(scope / "embed", config)
        self.layers = nnx.List([Layer(scope / "layers" / index, config, index) for index in range(config.layers)])
        self.head = Head(scope / "head", config)
        self.vision = Vision(scope / "vision", config.vision, config.hidden_size) if config.vision else None
        paged = CacheGroups.of(
            [layer.attention_spec.window for layer in self.attention_layers[: config.first_sharing_layer]]
        )
        self.cache_groups = paged.with_states(config.layers_without_attention)
        weights.check_all_used()
        if config.quantizer:
            config.quantizer.check_patterns(weights.taken.items())

    @property
    def pools(self) -> int:
        return self.cache_groups.pools

    @property
    def attention_layers(self) -> list["Layer"]:
        return [layer for layer in self.layers if layer.attention is not None]

    @property
    def expert_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.mlp, Moe)]

    def state_shapes(self, rows: int, drafts: int) -> tuple[Memory, ...]:
        """Of the other layers, on one device."""
        recurrences = [layer.recurrence for layer in self.layers if layer.attention is None]
        return tuple(None if each is None else each.spec.state_shape(rows, drafts) for each in recurrences)

    def __call__(
        self, x: Hidden, pools: Sequence[Array], batch: Batch, layers: Sequence[LayerFunction] | None = None
    ) -> tuple[Hidden, tuple[Array, ...]]:
        """Take embeddings through every layer. `layers` stand in for the model's own, as compiled ones do."""
        pools = list(pools)
        for index, layer in enumerate(layers or self.layers):
            place = self.cache_groups.placements[self.config.cache_owner(index)]
            x, pools[place.pool] = layer(x, pools[place.pool], batch.through(place.table, index))
        return x, tuple(pools)


class Layer(nnx.Module):
    """It does not keep its number, so layers that are alike have equal graphs and can share an executable."""

    def __init__(self, scope: Scope, config: ModelConfig, index: int) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(scope / name, config.hidden_size, config.norm_eps, config.norm_offset)

        def input_norm(name: str) -> RmsNorm | NoNorm:
            mlp_has_its_own = name == "mlp_norm" and config.experts and config.experts.side_by_side
            return norm(name) if config.input_norms and not mlp_has_its_own else NoNorm()

        recurrent = config.recurrent if config.recurrent and index in config.recurrent.layers else None
        self.attention_norm = None if index in config.layers_without_mixer else input_norm("attention_norm")
        self.attention = None if index in config.layers_without_attention else _attention(scope, config, index)
        self.recurrence = RECURRENCES[recurrent.kind](scope / "recurrence", config, recurrent) if recurrent else None
        self.attention_output_norm = norm("attention_output_norm") if config.output_norms else None
        self.mlp_norm = None if index in config.layers_without_mlp else input_norm("mlp_norm")
        self.mlp = None if index in config.layers_without_mlp else _mlp(scope / "mlp", config, index)
        self.mlp_output_norm = norm("mlp_output_norm") if config.output_norms else None
        self.input_mlp = LayerInputMlp(scope / "input_mlp", config) if config.layer_input_size else None
        self.scale = scope.float32(scope.take("scale", 1)) if config.layer_scales else None
        self.residual_scale = config.residual_scale
        self.shards = scope.shards

    @property
    def attention_spec(self) -> AttentionSpec:
        assert self.attention is not None
        return self.attention.spec

    def __call__(self, x: Hidden, memory: Memory, batch: Batch) -> tuple[Hidden, Memory]:
        """The `memory` comes back with these tokens in it."""
        return self.with_routing(x, memory, batch)[:2]

    def with_routing(self, x: Hidden, memory: Memory, batch: Batch) -> tuple[Hidden, Memory, Routing | None]:
        with jax.named_scope("recurrence" if self.attention is None else "attention"):
            x, memory = self.attend(x, memory, batch)
        with jax.named_scope("moe" if isinstance(self.mlp, Moe) else "mlp"):
            x, routing = self.feed_forward(x, batch)
        return x, memory, routing

    def attend(self, x: Hidden, memory: Memory, batch: Batch) -> tuple[Hidden, Memory]:
        mixer = self.recurrence if self.attention is None else self.attention
        if mixer is None or self.attention_norm is None:
            return x, memory
        term, memory = mixer(self.attention_norm(x), memory, batch)
        return self._add(x, self.shards.sum(term), self.attention_output_norm), memory

    def feed_forward(self, x: Hidden, batch: Batch) -> tuple[Hidden, Routing | None]:
        if self.mlp is None or self.mlp_norm is None:
            return x, None
        y, routing = self.mlp_norm(x), None
        if isinstance(self.mlp, Moe):
            routing = self.mlp.router(y, batch.live)
            term = self.mlp(y, routing)
        else:
            term = self.mlp(y)
        x = self._add(x, term if isinstance(self.mlp, SideBySideMoe) else self.shards.sum(term), self.mlp_output_norm)
        if self.input_mlp is not None:
            x += self.input_mlp(x, *batch.layer_inputs)
        if self.scale is not None:
            x = (x * jax.lax.stop_gradient(self.scale[...])).astype(x.dtype)  # PyTorch does not train it either
        return x, routing

    def _add(self, x: Hidden, y: Hidden, norm: RmsNorm | None) -> Hidden:
        """`y` is a branch's output. Summing each device's term of it is one of the layer's two all-reduces."""
        return x + self.residual_scale * (y if norm is None else norm(y))


def _attention(layer: Scope, config: ModelConfig, index: int) -> Attention | SharedCacheAttention | LatentAttention:
    scope, window = layer / "attention", config.window if index in config.sliding_layers else None
    if config.latent:
        return LatentAttention(scope, config, config.latent)
    if (owner := config.cache_owner(index)) != index:
        return SharedCacheAttention(scope, config, window, replace(scope, prefix=f"layers.{owner}.attention."))
    return Attention(scope, config, window, rotary=index not in config.layers_without_rope)


def _mlp(scope: Scope, config: ModelConfig, index: int) -> Mlp | Moe:
    shares_cache = config.cache_owner(index) != index
    width = config.sharing_mlp_width if shares_cache else None
    if not config.experts or index in config.experts.dense_layers:
        return Mlp(scope, config, width or config.mlp_width)
    if config.experts.side_by_side:
        return SideBySideMoe(scope, config, replace(config.experts, shared_width=width or config.mlp_width))
    return Moe(scope, config, config.experts)
