"""The expert MLP for NVIDIA GPUs from Ampere on: two launches of the grouped matmul in `matmul/gpu.py`.

One launch before them sorts the assignments. Inputs are gathered and outputs scattered inside the matmul, and the
first applies the activation.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.assignments import combine
from jaxinfer.kernels.experts.gpu_sort import sort_into_tiles
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights, projections
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul.gpu import Groups, grouped
from jaxinfer.kernels.matmul.gpu_blocking import tile_height
from jaxinfer.kernels.unpacking import line_up


def experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: ExpertWeights,
    activation: Activation,
    hardware: Hardware,
    spread: int = 1,
) -> Float[Array, "tokens hidden"]:
    count = weights.down.shape[0]
    groups = _group_by_expert(chosen, weights.gate_up, spread, x.dtype, hardware)

    def matmul(x: Array, weight: Array | Packed, bias: Array | None, activation: Activation | None) -> Array:
        if isinstance(weight, Packed) and weight.order is not None:  # each expert wants its inputs in its own order
            orders = weight.order.at[chosen.reshape(-1)].get(mode="clip")
            x = line_up(jnp.repeat(x, chosen.size // len(x), axis=0), orders, weight.shape[2])
            weight = replace(weight, order=None)
        return grouped(x, weight, bias, activation, groups, x.dtype, hardware)

    if "gate" in projections(activation):
        hidden = matmul(x, weights.gate_up, weights.gate_up_bias, activation)
    else:
        hidden = activation(matmul(x, weights.gate_up, weights.gate_up_bias, None))
    outputs = matmul(hidden, weights.down, weights.down_bias, None).reshape(*chosen.shape, -1)
    return combine(outputs.swapaxes(0, 1), chosen, gates, count).astype(x.dtype)


def _group_by_expert(
    chosen: Int[Array, "tokens k"], weight: Array | Packed, spread: int, dtype: DTypeLike, hardware: Hardware
) -> Groups:
    tokens, assignments, count = len(chosen), chosen.size, weight.shape[0]
    expected = pl.cdiv(3 * assignments, 2 * count * spread)  # with room for an uneven load
    height = tile_height(weight, tokens, expected, dtype, hardware)
    if tokens == 1:  # one token's experts all differ, so each is a tile, and sorting would only add launches
        return Groups(assignments, height, group=chosen[0])
    order, tiles = sort_into_tiles(chosen.reshape(-1), count, height, hardware)
    return Groups(assignments, height, tiles.group, tiles.first, tiles.end, order)
