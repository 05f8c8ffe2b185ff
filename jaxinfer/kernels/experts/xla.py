"""The expert matmul in plain XLA: a loop over the experts in use, and over row tiles of each one's tokens."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.assignments import sort_by_expert
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights
from jaxinfer.kernels.linear import in_one_pass, times_columns, widen
from jaxinfer.kernels.loops import for_each

PASSES = [2, 4, 8]  # an expert with so few rows is read once, and never widened in memory
TILES = (64, 32, 16)  # for more rows; each size takes what the one before leaves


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
    order, starts = sort_by_expert(chosen, count)
    sizes = jnp.diff(starts)

    def weights_of(expert: Array) -> ExpertWeights:
        return jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, expert, keepdims=False), weights)

    def tile(mlp: Callable[[Array], Array], size: int, end: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Run the sorted assignments from `first` on. Those past `end` land in a spare row of `out`."""
        first, out = carry
        places = first + jnp.arange(size)
        picks = order.at[places].get(mode="clip")
        y = mlp(x.at[picks // k].get(mode="promise_in_bounds").astype(jnp.float32))
        y *= gates.ravel().at[picks].get(mode="promise_in_bounds")[:, None]
        return first + size, out.at[jnp.where(places < end, picks // k, tokens)].add(y, mode="promise_in_bounds")

    def few_rows(size: int, expert: Array, out: Array) -> Array:
        mlp = partial(_mlp_in_one_pass, weights_of(expert), activation)
        return tile(mlp, size, starts[expert + 1], (starts[expert], out))[1]

    def many_rows(expert: Array, out: Array) -> Array:
        widened = jax.tree.map(widen, weights_of(expert), is_leaf=lambda part: isinstance(part, Packed))
        tiles = [size for size in TILES if size <= max(tokens, TILES[-1])]
        mlp, end, carry = partial(_mlp, widened, activation), starts[expert + 1], (starts[expert], out)
        for size in tiles:
            spare = size if size == tiles[-1] else TILES[-1]  # no tile computes a smallest tile's rows for nothing
            more = partial(lambda least, carry: end - carry[0] > least, size - spare)
            carry = lax.while_loop(more, partial(tile, mlp, size, end), carry)
        return carry[1]

    passes = [1] if tokens == 1 else PASSES if tokens * k <= 2 * PASSES[-1] * count else []
    loops = [(size, partial(few_rows, size)) for size in passes] + [(tokens, many_rows)]
    out, done = jnp.zeros((tokens + 1, x.shape[1]), jnp.float32), 0
    for most, body in loops:
        if done < tokens:
            out, done = for_each((sizes > done) & (sizes <= most), body, out), most
    return out[:-1].astype(x.dtype)


def _mlp_in_one_pass(w: ExpertWeights, activation: Activation, x: Float[Array, "rows hidden"]) -> Array:
    h = in_one_pass(x, w.gate_up)
    if w.gate_up_bias is not None:
        h += w.gate_up_bias
    y = in_one_pass(activation(*jnp.split(h, 2, axis=1)), w.down)
    return y if w.down_bias is None else y + w.down_bias


def _mlp(w: ExpertWeights, activation: Activation, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
    """With widened weights. The rows are columns from the first product to the last."""
    h = times_columns(w.gate_up, x.T)
    if w.gate_up_bias is not None:
        h += w.gate_up_bias[:, None]
    y = times_columns(w.down, lax.optimization_barrier(activation(*jnp.split(h, 2)))).T
    return y if w.down_bias is None else y + w.down_bias
