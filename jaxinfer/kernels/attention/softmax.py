"""The running state of an online softmax, to which the XLA back end adds keys in any order."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.kernels.attention.layout import AttentionSpec

MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN

Queries = Float[Array, "tokens kv_heads group dim"]


class Softmax(NamedTuple):
    top: Float[Array, "tokens kv_heads group 1"]  # the largest score so far
    total: Float[Array, "tokens kv_heads group 1"]  # of the weights, each of which is exp(score - top)
    weighted: Float[Array, "tokens kv_heads group value_dim"]  # the values, summed with those weights

    @classmethod
    def start(cls, tokens: int, spec: AttentionSpec, sinks: Float[Array, " heads"] | None) -> Self:
        """A sink counts as a key whose value is zero."""
        shape = (tokens, spec.kv_heads, spec.heads // spec.kv_heads, 1)
        weighted = jnp.zeros((*shape[:-1], spec.value_dim), jnp.float32)
        if sinks is None:
            return cls(jnp.full(shape, MASKED, jnp.float32), jnp.zeros(shape, jnp.float32), weighted)
        top = jnp.broadcast_to(sinks.astype(jnp.float32).reshape(shape[1:]), shape)
        return cls(top, jnp.ones(shape, jnp.float32), weighted)

    def result(self) -> Float[Array, "tokens kv_heads group value_dim"]:
        """Zeros for a token that has seen no key."""
        return self.weighted / jnp.where(self.total == 0, 1, self.total)
