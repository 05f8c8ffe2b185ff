"""The expert matmul in plain XLA: a loop over row tiles of the assignments, sorted by expert."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.weights import Activation, ExpertWeights


def unsupported(weights: ExpertWeights) -> str | None:
    return None


def experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: ExpertWeights,
    activation: Activation,
    device: jax.Device,
) -> Float[Array, "tokens hidden"]:
    tokens, k = chosen.shape
    count = weights.down.shape[0]
    tile = min(tokens, 16)
    keys = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    order = jnp.argsort(keys)
    starts = (keys < jnp.arange(count + 1)[:, None]).sum(axis=1)

    def more(carry: tuple[Array, Array]) -> Array:
        return carry[0] < starts[-1]

    def one_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, out = carry
        expert = keys[order[first]]
        end = jnp.minimum(first + tile, starts[expert + 1])
        places = first + jnp.arange(tile)
        picks = order.at[places].get(mode="clip")
        w = jax.tree.map(lambda stack: stack[expert].astype(jnp.float32), weights)
        h = jnp.dot(x[picks // k], w.gate_up.T, precision="highest")
        h = h if w.gate_up_bias is None else h + w.gate_up_bias
        y = jnp.dot(activation(*jnp.split(h, 2, axis=-1)), w.down.T, precision="highest")
        y = y if w.down_bias is None else y + w.down_bias
        rows = jnp.where(places < end, picks // k, tokens)
        return end, out.at[rows].add(y * gates.ravel()[picks, None], mode="drop")

    _, out = lax.while_loop(more, one_tile, (jnp.int32(0), jnp.zeros(x.shape, jnp.float32)))
    return out.astype(x.dtype)
