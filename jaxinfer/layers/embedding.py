"""The two ends of a decoder: token ids to vectors, and vectors to logits. Both split the vocabulary."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.rope import Rotation
from jaxinfer.layers.scope import Role, Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import MODEL


class Context(NamedTuple):
    """What all layers of a step share, so that it is computed once."""

    rotation: Rotation
    sliding_rotation: Rotation | None  # for the sliding layers, if their RoPE differs


class Embedding(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.table = _vocabulary_matrix(scope, config, "table")
        self.rows = Split.even(config.vocab_size, scope.shards.count).local
        self.config = config
        self.shards = scope.shards
        self.kernels = scope.kernels

    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        if self.shards.count == 1:
            x = self.kernels.embed(self.table.get_value(), tokens)
        else:
            shard, row = jnp.divmod(tokens, self.rows)
            x = self.kernels.embed(self.table.get_value(), row)
            x = self.shards.sum(jnp.where(shard[:, None] == lax.axis_index(MODEL), x, 0))
        return x * self.config.embedding_scale

    def context(self, positions: Int[Array, " tokens"]) -> Context:
        sliding = self.config.sliding_rope
        return Context(self.config.rope.rotation(positions), sliding.rotation(positions) if sliding else None)


class Head(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.norm = RmsNorm(scope / "norm", config.hidden_size, config.norm_eps, config.norm_offset)
        self.weight = None if config.tied else _vocabulary_matrix(scope, config, "matrix")
        self.config = config
        self.shards = scope.shards
        self.kernels = scope.kernels

    def __call__(self, x: Float[Array, "rows hidden"], table: nnx.Param | None) -> Float[Array, "rows vocab"]:
        """Float32 logits, whole on every device. A tied head has no weight of its own, and needs the `table`."""
        config = self.config
        weight = table if self.weight is None else self.weight
        assert weight is not None
        logits = self.kernels.linear(self.norm(x), weight.get_value(), jnp.float32)
        if self.shards.count > 1:
            logits = lax.all_gather(logits, MODEL, axis=1, tiled=True)[:, : config.vocab_size]
        logits *= config.logit_scale
        return config.logit_cap * jnp.tanh(logits / config.logit_cap) if config.logit_cap else logits


def _vocabulary_matrix(scope: Scope, config: ModelConfig, role: Role) -> nnx.Param:
    matrix = scope.take("weight", config.vocab_size, config.hidden_size)
    return scope.param(arrange([(matrix, Split.even(config.vocab_size, scope.shards.count))], 0), role, P(MODEL, None))
