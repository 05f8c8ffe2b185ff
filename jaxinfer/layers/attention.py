"""Grouped-query attention over the paged cache."""

import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import HeadNorms, ProjectionNorms
from jaxinfer.layers.rope import Rotation
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import arrange, split_heads
from jaxinfer.parallel.mesh import MODEL


class Attention(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, window: int | None) -> None:
        heads, kv_heads = split_heads(config.heads, config.kv_heads, scope.shards.count)
        queries, keys = heads.times(config.head_dim), kv_heads.times(config.head_dim)
        self.qkv = Linear.split_outputs(
            scope, config.hidden_size, {"q": queries, "k": keys, "v": keys}, config.qkv_bias
        )
        self.out = Linear.split_inputs(scope / "out", queries, config.hidden_size, config.out_bias)
        norms: HeadNorms | ProjectionNorms | None = None
        if config.qk_norm == "head":
            norms = HeadNorms(scope, config)
        elif config.qk_norm == "projection":
            norms = ProjectionNorms(scope, config, queries, keys)
        self.norms = norms
        sinks = arrange([(scope.take("sinks", config.heads), heads)], axis=0) if config.sinks else None
        self.sinks = None if sinks is None else scope.float32(sinks, P(MODEL))
        self.limit = config.qkv_limit
        self.spec = AttentionSpec(
            heads.local, kv_heads.local, config.head_dim, config.attention_scale, window, config.sinks
        )
        self.kernels = scope.kernels

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Array, layout: Layout, rotation: Rotation
    ) -> tuple[Float[Array, "tokens hidden"], Array]:
        """This device's term of the output, and the pool with these tokens written to it."""
        spec = self.spec
        qkv = self.qkv(x).reshape(len(x), -1, spec.head_dim)
        q, k, v = jnp.split(qkv, [spec.heads, spec.heads + spec.kv_heads], axis=1)
        if self.norms is not None:
            q, k = self.norms(q, k)
        if self.limit is not None:
            q, k, v = (jnp.clip(part, -self.limit, self.limit) for part in (q, k, v))
        sinks = None if self.sinks is None else self.sinks[...]
        out, pool = self.kernels.attention(rotation.apply(q), rotation.apply(k), v, pool, layout, spec, sinks)
        return self.out(out.reshape(len(x), -1)), pool
