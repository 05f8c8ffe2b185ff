"""The expert matmul in plain XLA: a loop over the experts in use, and over row tiles of each one's tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.weights import Activation, ExpertWeights
from jaxinfer.kernels.linear import times_columns, widen

TILES = (64, 16, 8)  # each size takes what the one before leaves; below 8 rows a matmul is no faster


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
    count = jax.tree.leaves(weights)[0].shape[0]
    local = (chosen >= 0) & (chosen < count)
    keys = jnp.where(local, chosen, count).ravel()
    order = jnp.argsort(keys)
    starts = (keys < jnp.arange(count + 1)[:, None]).sum(axis=1)
    sizes = jnp.diff(starts)
    tiles = [size for size in TILES if size <= max(tokens, TILES[-1])]

    def weights_of(expert: Array) -> ExpertWeights:
        one = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, expert, keepdims=False), weights)
        return jax.tree.map(widen, one, is_leaf=lambda part: isinstance(part, Packed))

    def tile(w: ExpertWeights, size: int, end: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Run the sorted assignments from `first` on. Those past `end` land in a spare row of `out`."""
        first, out = carry
        places = first + jnp.arange(size)
        picks = order.at[places].get(mode="clip")
        y = _mlp(x.at[picks // k].get(mode="promise_in_bounds").astype(jnp.float32), w, activation)
        return first + size, out.at[jnp.where(places < end, picks, tokens * k)].set(y, mode="promise_in_bounds")

    def lone_row(expert: Array, out: Array) -> Array:
        return tile(weights_of(expert), 1, starts[expert + 1], (starts[expert], out))[1]

    def many_rows(expert: Array, out: Array) -> Array:
        w, end = weights_of(expert), starts[expert + 1]
        carry = starts[expert], out
        for size in tiles:
            spare = size if size == tiles[-1] else TILES[-1]  # no tile computes 8 rows for nothing
            more = partial(lambda least, carry: end - carry[0] > least, size - spare)
            carry = lax.while_loop(more, partial(tile, w, size, end), carry)
        return carry[1]

    # Two loops rather than a branch in one: XLA's CPU compiler does not spread a branch's work over threads.
    out = jnp.zeros((tokens * k + 1, x.shape[1]), jnp.float32)
    for body, wanted in [(lone_row, sizes == 1), (many_rows, sizes > 1)][: 1 + (tokens > 1)]:
        first_to_last = jnp.argsort(~wanted)
        out = lax.fori_loop(0, wanted.sum(), partial(lambda f, ids, i, out: f(ids[i], out), body, first_to_last), out)
    return (out[:-1].reshape(tokens, k, -1) * jnp.where(local, gates, 0)[..., None]).sum(axis=1).astype(x.dtype)


def _mlp(x: Float[Array, "rows hidden"], w: ExpertWeights, activation: Activation) -> Float[Array, "rows hidden"]:
    h = times_columns(w.gate_up, x.T)
    if w.gate_up_bias is not None:
        h += w.gate_up_bias[:, None]
    y = times_columns(w.down, lax.optimization_barrier(activation(*jnp.split(h, 2)))).T
    return y if w.down_bias is None else y + w.down_bias
