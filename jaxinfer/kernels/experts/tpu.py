"""The expert MLP for TPUs: the grouped matmul in `matmul/tpu.py`, twice, over the assignments sorted by expert."""

from dataclasses import replace

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.assignments import argsort, combine, sort_by_expert
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights, activate
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul.tpu import grouped, tile_height


def experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: ExpertWeights,
    activation: Activation,
    hardware: Hardware,
    spread: int = 1,
) -> Float[Array, "tokens hidden"]:
    count, height = weights.down.shape[0], tile_height(chosen.size)
    order, starts = sort_by_expert(chosen, count)
    padded = jnp.pad(order, (0, -chosen.size % height))

    def by_row(stack: Array) -> Array:
        return stack.at[chosen.reshape(-1)[padded]].get(mode="clip")

    def matmul(x: Array, weight: Array | Packed, bias: Array | None, dtype: DTypeLike) -> Array:
        if isinstance(weight, Packed) and weight.order is not None:
            weight = replace(weight, order=by_row(weight.order))
        y = grouped(x, weight, starts, height, dtype, hardware)
        return y if bias is None else y + by_row(bias)

    gate_up = matmul(x[padded // chosen.shape[1]], weights.gate_up, weights.gate_up_bias, jnp.float32)
    hidden = activate(activation, gate_up).astype(x.dtype)
    outputs = matmul(hidden, weights.down, weights.down_bias, x.dtype)
    places = argsort(order, chosen.size).reshape(chosen.shape)
    return combine(outputs[places.T], chosen, gates, count).astype(x.dtype)
