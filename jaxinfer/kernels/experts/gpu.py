"""The expert MLP for NVIDIA GPUs from Ampere on: two launches of the grouped matmul in `matmul/gpu.py`.

Inputs are gathered and outputs scattered inside the kernel, and the first launch applies the activation.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.experts.assignments import combine, is_local, sort_by_expert
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights
from jaxinfer.kernels.matmul.gpu import MOST_ROWS, Groups, grouped
from jaxinfer.kernels.unpacking import line_up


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
    count = weights.down.shape[0]
    groups = _group_by_expert(chosen, count)

    def matmul(x: Array, weight: Array | Packed, bias: Array | None, activation: Activation | None) -> Array:
        if isinstance(weight, Packed) and weight.order is not None:  # each expert wants its inputs in its own order
            orders = weight.order.at[chosen.reshape(-1)].get(mode="clip")
            x = line_up(jnp.repeat(x, chosen.size // len(x), axis=0), orders, weight.shape[2])
            weight = replace(weight, order=None)
        return grouped(x, weight, bias, activation, groups, device)

    hidden = matmul(x, weights.gate_up, weights.gate_up_bias, activation)
    outputs = matmul(hidden, weights.down, weights.down_bias, None).reshape(*chosen.shape, -1)
    return combine(outputs.swapaxes(0, 1), chosen, gates, count).astype(x.dtype)


def _group_by_expert(chosen: Int[Array, "tokens k"], count: int) -> Groups:
    tokens, assignments = len(chosen), chosen.size
    height = triton.side(min(tokens, pl.cdiv(3 * assignments, 2 * count)), most=MOST_ROWS)  # room for an uneven load
    if tokens == 1:  # one token's experts all differ, so each is a tile, and sorting would only add launches
        first = jnp.arange(assignments)
        return Groups(None, triton.Tiles(chosen[0], first, first + is_local(chosen[0], count)), height, assignments)
    order, starts = sort_by_expert(chosen, count)
    tiles = triton.cut_into_tiles(starts, height, most=min(assignments, assignments // height + count))
    return Groups(order, tiles, height, assignments)
