"""The expert matmul in plain XLA: a loop over the experts in use, and over row tiles of each one's tokens."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.assignments import sort_by_expert
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights, activate
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.linear import (
    describe,
    in_one_pass,
    rounds_inputs,
    times_columns,
    times_in_bfloat16,
    widen,
    widens_quickly,
)
from jaxinfer.kernels.loops import for_each

TILES = (128, 64, 32, 16)  # for a widened expert; each size takes what the one before leaves


class Form(NamedTuple):
    most_in_passes: int  # rows. An expert with more is widened in memory, for the library's matmul
    largest_tile: int


def experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: ExpertWeights,
    activation: Activation,
    hardware: Hardware,
    spread: int = 1,
) -> Float[Array, "tokens hidden"]:
    tokens, k = chosen.shape
    count = jax.tree.leaves(weights)[0].shape[0]
    order, starts = sort_by_expert(chosen, count)
    sizes = jnp.diff(starts)
    form = _form(tokens, weights, hardware)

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

    def in_passes(size: int, firsts: Array, counts: Array, expert: Array, out: Array) -> Array:
        def one_pass(number: Array, out: Array) -> Array:
            # A weight is sliced where it is read. From outside this loop, it would be copied.
            own, _ = lax.optimization_barrier((expert, number))
            mlp = partial(_mlp, partial(in_one_pass, hardware=hardware), weights_of(own), activation)
            return tile(mlp, size, starts[expert + 1], (firsts[expert] + number * size, out))[1]

        return lax.fori_loop(0, counts[expert], one_pass, out) if size < tokens else one_pass(jnp.int32(0), out)

    def many_rows(expert: Array, out: Array) -> Array:
        own = weights_of(expert)
        if rounds_inputs(tokens, own.gate_up, hardware) and rounds_inputs(tokens, own.down, hardware):
            mlp = partial(_mlp, times_in_bfloat16, own, activation)
        else:
            widened = jax.tree.map(widen, own, is_leaf=lambda part: isinstance(part, Packed))
            mlp = partial(_mlp_by_columns, widened, activation)
        tiles = [size for size in TILES if size <= max(min(tokens, form.largest_tile), TILES[-1])]
        end, carry = starts[expert + 1], (starts[expert], out)
        for size in tiles:
            spare = size if size == tiles[-1] else TILES[-1]  # no tile computes a smallest tile's rows for nothing
            more = partial(lambda least, carry: end - carry[0] > least, size - spare)
            carry = lax.while_loop(more, partial(tile, mlp, size, end), carry)
        return carry[1]

    out = jnp.zeros((tokens + 1, x.shape[1]), jnp.float32)
    passes = _pass_sizes(tokens, tokens * k / (count * spread), form)
    widened = sizes > (form.most_in_passes if passes else 0)
    if tokens > form.most_in_passes:
        out = for_each(widened, many_rows, out)
    firsts, left = starts[:-1], jnp.where(widened, 0, sizes)
    for size, next_size in pairwise([*passes, 0]):
        counts = (left + size - next_size - 1) // size  # until the next size can take what is left
        out = for_each(counts > 0, partial(in_passes, size, firsts, counts), out)
        firsts, left = firsts + counts * size, jnp.maximum(left - counts * size, 0)
    return out[:-1].astype(x.dtype)


def _form(tokens: int, weights: ExpertWeights, hardware: Hardware) -> Form:
    """With 16 registers, passes are as quick as the library, unless their codes take long to unpack."""
    most_in_passes = 512 if hardware.vector_registers == 16 else 32
    default = Form(most_in_passes, 128) if widens_quickly(weights.gate_up) else Form(8, 64)
    if tokens <= 8:
        return default
    shape = {"tokens": tokens, **describe(weights.gate_up)}
    return hardware.tiling("experts", shape, default, most_in_passes=(8, 32, 96, 512), largest_tile=(64, 128))


def _pass_sizes(tokens: int, mean_rows: float, form: Form) -> list[int]:
    """Falling. Each size is a loop to compile, so those that few experts would use are left out."""
    if tokens == 1:
        return [1]
    if mean_rows > 2 * form.most_in_passes and tokens > form.most_in_passes:
        return []
    sizes = (16, 8) if mean_rows >= 16 and form.most_in_passes > 8 else (8, 4, 2)
    return [size for size in sizes if size < 2 * tokens]


def _mlp(
    times: Callable[..., Array], w: ExpertWeights, activation: Activation, x: Float[Array, "rows hidden"]
) -> Array:
    h = times(x, w.gate_up)
    if w.gate_up_bias is not None:
        h += w.gate_up_bias
    y = times(activate(activation, h), w.down)
    return y if w.down_bias is None else y + w.down_bias


def _mlp_by_columns(w: ExpertWeights, activation: Activation, x: Float[Array, "rows hidden"]) -> Array:
    """With widened weights. The rows are columns from the first product to the last."""
    h = times_columns(w.gate_up, x.T)
    if w.gate_up_bias is not None:
        h += w.gate_up_bias[:, None]
    y = times_columns(w.down, lax.optimization_barrier(activate(activation, h, axis=0))).T
    return y if w.down_bias is None else y + w.down_bias
