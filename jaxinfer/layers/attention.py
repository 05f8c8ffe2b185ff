"""Grouped-query attention over the paged cache."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxinfer.kernels.attention.fp8 import CacheScales
from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.cache_scales import cache_scale
from jaxinfer.layers.config import HeadSizes, ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import HeadNorms, Heads, ProjectionNorms, RmsNorm, unit_rms
from jaxinfer.layers.rope import Rotation
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import arrange, split_heads
from jaxinfer.parallel.mesh import MODEL


class Attention(nnx.Module):
    def __init__(
        self, scope: Scope, config: ModelConfig, window: int | None, inputs: int | None = None, rotary: bool = True
    ) -> None:
        """`inputs` is the width of `x`, where that is not the hidden size. Without `rotary`, there is no RoPE."""
        self.spec = _spec(config, window, scope.shards.count)
        config = _with_own_heads(config, window)
        heads, kv_heads = split_heads(config.heads, config.kv_heads, scope.shards.count)
        queries, keys = heads.times(config.head_dim), kv_heads.times(config.head_dim)
        self.values_from_keys = config.values_from_keys and not window
        outputs = {"q": queries, "k": keys} | ({} if self.values_from_keys else {"v": keys})
        outputs |= {"gate": queries} if config.attention_gate else {}
        self.qkv = Linear.split_outputs(scope, inputs or config.hidden_size, outputs, config.qkv_bias)
        self.out = Linear.split_inputs(scope / "out", queries, config.hidden_size, config.out_bias)
        norms: HeadNorms | ProjectionNorms | None = None
        if config.qk_norm == "head":
            norms = HeadNorms(scope, config)
        elif config.qk_norm == "projection":
            norms = ProjectionNorms(scope, config, queries, keys)
        self.norms = norms
        sinks = arrange([(scope.take("sinks", config.heads), heads)], axis=0) if config.sinks else None
        self.sinks = None if sinks is None else scope.float32(sinks, P(MODEL))
        self.k_scale = cache_scale(scope, "k_scale", kv_heads)
        self.v_scale = cache_scale(scope, "v_scale", kv_heads)
        self.limit = config.qkv_limit
        self.rotary, self.interleaved, self.query_growth = rotary, config.rope_interleaved, config.query_growth
        self.unit_qk, self.unit_values, self.eps = config.unit_qk, config.unit_values, config.norm_eps
        self.kernels = scope.kernels

    @property
    def has_cache_scales(self) -> bool:
        return self.k_scale is not None and self.v_scale is not None

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Array, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], Array]:
        """This device's term of the output, and the pool with these tokens written to it."""
        spec = self.spec
        qkv = self.qkv(x).reshape(len(x), -1, spec.head_dim)
        q, k, rest = jnp.split(qkv, [spec.heads, spec.heads + spec.kv_heads], axis=1)
        v, gate = (k, rest) if self.values_from_keys else jnp.split(rest, [spec.kv_heads], axis=1)
        if self.unit_values:
            v = unit_rms(v, self.eps).astype(v.dtype)
        if self.norms is not None:
            q, k = self.norms(q, k)
        if self.limit is not None:
            q, k, v = (jnp.clip(part, -self.limit, self.limit) for part in (q, k, v))
        q, k = self._with_positions(q, k, batch)
        sinks, k_scale, v_scale = (None if p is None else p[...] for p in (self.sinks, self.k_scale, self.v_scale))
        out, pool = self.kernels.attention(q, k, v, pool, batch.layout, spec, sinks, CacheScales(k_scale, v_scale))
        if gate.size:
            out = (out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(out.dtype)
        return self.out(out.reshape(len(x), -1)), pool

    def _with_positions(self, q: Heads, k: Heads, batch: Batch) -> tuple[Heads, Heads]:
        if self.rotary:
            q, k = (_rotation(batch, self.spec).apply(part, self.interleaved) for part in (q, k))
            if self.unit_qk:
                q, k = (unit_rms(part, self.eps).astype(part.dtype) for part in (q, k))
        elif growth := self.query_growth:
            periods = (batch.spans.positions + 1) // growth.period
            q = (q * (1 + growth.rate * jnp.log1p(periods))[:, None, None]).astype(q.dtype)
        return q, k


class SharedCacheAttention(nnx.Module):
    """It has only queries, and attends to the keys and values that an earlier layer, the `owner`, has cached."""

    def __init__(self, scope: Scope, config: ModelConfig, window: int | None, owner: Scope) -> None:
        self.spec = _spec(config, window, scope.shards.count)
        config = _with_own_heads(config, window)
        heads, kv_heads = split_heads(config.heads, config.kv_heads, scope.shards.count)
        queries = heads.times(config.head_dim)
        self.q = Linear.split_outputs(scope, config.hidden_size, {"q": queries}, config.qkv_bias)
        self.q_norm = RmsNorm(scope / "q_norm", config.head_dim, config.norm_eps, config.norm_offset)
        self.out = Linear.split_inputs(scope / "out", queries, config.hidden_size, config.out_bias)
        self.k_scale = cache_scale(owner, "k_scale", kv_heads)
        self.v_scale = cache_scale(owner, "v_scale", kv_heads)
        self.kernels = scope.kernels

    @property
    def has_cache_scales(self) -> bool:
        return self.k_scale is not None and self.v_scale is not None

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Array, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], Array]:
        """This device's term of the output, and the owner's pool, unchanged."""
        q = _rotation(batch, self.spec).apply(self.q_norm(self.q(x).reshape(len(x), -1, self.spec.head_dim)))
        scales = CacheScales(*(None if scale is None else scale[...] for scale in (self.k_scale, self.v_scale)))
        out, pool = self.kernels.attention(q, None, None, pool, batch.layout, self.spec, scales=scales)
        return self.out(out.reshape(len(x), -1)), pool


def _rotation(batch: Batch, spec: AttentionSpec) -> Rotation:
    return batch.sliding_rotation if spec.window and batch.sliding_rotation else batch.rotation


def _with_own_heads(config: ModelConfig, window: int | None) -> ModelConfig:
    return replace(config, **config.sliding_heads._asdict()) if window and config.sliding_heads else config


def _spec(config: ModelConfig, window: int | None, shards: int) -> AttentionSpec:
    own = _with_own_heads(config, window)
    heads, kv_heads = split_heads(own.heads, own.kv_heads, shards)
    spec = AttentionSpec(heads.local, kv_heads.local, own.head_dim, own.attention_scale, window, own.sinks)
    return replace(spec, chunked=bool(window) and config.chunked, pool_heads=_pool_heads(config, shards))


def _pool_heads(config: ModelConfig, shards: int) -> HeadSizes | None:
    """Where the layers' heads differ: the fewest of the wider heads in which a device's heads of either kind fit."""
    if not (sliding := config.sliding_heads):
        return None
    wide, narrow = (split_heads(config.heads, count, shards)[1].local for count in (config.kv_heads, sliding.kv_heads))
    abreast = math.gcd(narrow, config.head_dim // sliding.head_dim)
    return HeadSizes(max(wide, narrow // abreast), config.head_dim)
