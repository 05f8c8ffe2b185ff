"""The two ends of a decoder: token ids to vectors, and vectors to logits. Both split the vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxinfer.layers.batch import Batch, PageTable, Spans
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import Role, Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import MODEL


class Embedding(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.table = _vocabulary_matrix(scope, config, "table")
        self.per_layer = LayerEmbeddings(scope / "per_layer", config) if config.layer_input_size else None
        self.rows = Split.even(config.vocab_size, scope.shards.count).local
        self.config = config
        self.shards = scope.shards
        self.kernels = scope.kernels

    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        return self._look_up(self.table, tokens) * self.config.embedding_scale

    def layer_inputs(self, tokens: Int[Array, " tokens"], x: Float[Array, "tokens hidden"]) -> tuple[Array, ...]:
        """For `Batch.layer_inputs`, from the tokens and their embeddings."""
        return () if self.per_layer is None else self.per_layer(self._look_up(self.per_layer.table, tokens), x)

    def _look_up(self, table: nnx.Param, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens size"]:
        if self.shards.count == 1:
            return self.kernels.embed(table.get_value(), tokens)
        shard, row = jnp.divmod(tokens, self.rows)
        x = self.kernels.embed(table.get_value(), row)
        return self.shards.sum(jnp.where(shard[:, None] == lax.axis_index(MODEL), x, 0))

    def batch(self, spans: Spans, tables: tuple[PageTable, ...]) -> Batch:
        return make_batch(self.config, spans, tables)


class LayerEmbeddings(nnx.Module):
    """A small embedding for each layer: part comes from a second table, and part from the token's main embedding."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.size, width = config.layer_input_size, config.layers * config.layer_input_size
        self.table = _vocabulary_matrix(scope, config, "table", width)
        self.projection = Linear.replicated(scope / "projection", config.hidden_size, width, bias=False)
        self.norm = RmsNorm(scope / "norm", self.size, config.norm_eps)

    def __call__(self, rows: Float[Array, "tokens layers*size"], x: Float[Array, "tokens hidden"]) -> tuple[Array, ...]:
        """`rows` are the tokens' rows of the table."""
        by_layer = len(x), -1, self.size
        projected = self.norm(self.projection(x).reshape(by_layer) * x.shape[1] ** -0.5)
        return jnp.unstack((projected + rows.reshape(by_layer) * self.size**0.5) * 2**-0.5, axis=1)


def make_batch(config: ModelConfig, spans: Spans, tables: tuple[PageTable, ...]) -> Batch:
    rope, sliding = config.rope, config.sliding_rope
    return Batch(spans, tables, rope.rotation(spans.positions), sliding.rotation(spans.positions) if sliding else None)


class Head(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.norm = RmsNorm(scope / "norm", config.hidden_size, config.norm_eps, config.norm_offset)
        self.weight = None if config.tied else _vocabulary_matrix(scope, config, "matrix")
        self.score = scope.float32(scope.take("score", config.labels, config.hidden_size)) if config.labels else None
        self.config = config
        self.shards = scope.shards
        self.kernels = scope.kernels

    def __call__(self, x: Float[Array, "rows hidden"], table: nnx.Param | None) -> Float[Array, "rows vocab"]:
        """Float32 logits, whole on every device. A tied head has no weight of its own, and needs the `table`."""
        return self.project(self.norm(x), table)

    def pool(self, x: Float[Array, "tokens hidden"], segments: Int[Array, " tokens"], count: int) -> Array:
        """Float32 sums of the final states in each of `count` segments, or of a classifier's logits."""
        sums = jax.ops.segment_sum(self.norm(x.astype(jnp.float32)), segments, count)
        return sums if self.score is None else jnp.matmul(sums, self.score[...].T, precision="highest")

    def project(self, x: Float[Array, "rows hidden"], table: nnx.Param | None) -> Float[Array, "rows vocab"]:
        config = self.config
        weight = table if self.weight is None else self.weight
        assert weight is not None
        logits = self.kernels.linear(x, weight.get_value(), jnp.float32)
        if self.shards.count > 1:
            logits = lax.all_gather(logits, MODEL, axis=1, tiled=True)[:, : config.vocab_size]
        logits *= config.logit_scale
        return config.logit_cap * jnp.tanh(logits / config.logit_cap) if config.logit_cap else logits


def _vocabulary_matrix(scope: Scope, config: ModelConfig, role: Role, width: int | None = None) -> nnx.Param:
    matrix = scope.take("weight", config.vocab_size, width or config.hidden_size)
    return scope.param(arrange([(matrix, Split.even(config.vocab_size, scope.shards.count))], 0), role, P(MODEL, None))
