"""Normalisation, always computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import MODEL

Heads = Float[Array, "tokens heads dim"]


def unit_rms(x: Float[Array, "... size"], eps: float) -> Float[Array, "... size"]:
    """RMSNorm without a weight. The result is float32."""
    y = x.astype(jnp.float32)
    return y * lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + eps)


class NoNorm(nnx.Module):
    """Where most families have a norm."""

    def __call__(self, x: Array) -> Array:
        return x


class RmsNorm(nnx.Module):
    def __init__(self, scope: Scope, size: int, eps: float, offset: float = 0.0) -> None:
        self.weight = scope.float32(scope.take("weight", size))
        self.eps = eps
        self.offset = offset

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        y = unit_rms(x, self.eps)
        return (y * (self.weight[...] + self.offset if self.offset else self.weight[...])).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.weight = scope.float32(scope.take("weight", size))
        self.bias = scope.float32(scope.take("bias", size))
        self.eps = eps

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        y = x.astype(jnp.float32)
        y -= y.mean(axis=-1, keepdims=True)
        y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.eps)
        return (y * self.weight[...] + self.bias[...]).astype(x.dtype)


class HeadNorms(nnx.Module):
    """An RMSNorm over each query head, and another over each key head."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self.q = RmsNorm(scope / "q_norm", config.head_dim, config.norm_eps, config.norm_offset)
        self.k = RmsNorm(scope / "k_norm", config.head_dim, config.norm_eps, config.norm_offset)

    def __call__(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        return self.q(q), self.k(k)


class ProjectionNorms(nnx.Module):
    """An RMSNorm over all query heads together, and another over all key heads.

    The heads are on different devices, so this costs the layer a third all-reduce, of two numbers a token.
    """

    def __init__(self, scope: Scope, config: ModelConfig, queries: Split, keys: Split) -> None:
        self.q = scope.float32(arrange([(scope.take("q_norm.weight", queries.size), queries)], axis=0), P(MODEL))
        self.k = scope.float32(arrange([(scope.take("k_norm.weight", keys.size), keys)], axis=0), P(MODEL))
        self.counts = (queries.held, keys.held)  # every key is repeated equally often, so their mean is unchanged
        self.eps = config.norm_eps
        self.shards = scope.shards

    def __call__(self, q: Heads, k: Heads) -> tuple[Heads, Heads]:
        squares = jnp.stack([jnp.square(x.astype(jnp.float32)).sum(axis=(1, 2), keepdims=True) for x in (q, k)])
        q_squares, k_squares = self.shards.sum(squares)

        def normalise(x: Heads, mean: Array, weight: nnx.Param) -> Heads:
            return (x * lax.rsqrt(mean + self.eps) * weight[...].reshape(x.shape[1:])).astype(x.dtype)

        return normalise(q, q_squares / self.counts[0], self.q), normalise(k, k_squares / self.counts[1], self.k)
