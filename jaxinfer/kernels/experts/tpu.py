"""The expert MLP for TPUs: JAX's grouped matmul, `megablox.gmm`, over the assignments sorted by expert.

Its grid has one step for each tile of rows that an expert touches, so an expert that nobody chose is never read.
Given a CPU device, it runs under Pallas's interpreter.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.experts.assignments import combine, sort_by_expert
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights

LANES = 128
TILE_BYTES = 2 * 1024 * 1024  # of weights: long transfers, yet well inside the 16 MiB that a kernel gets by default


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
    count, assignments = weights.down.shape[0], chosen.size
    rows = min(128, max(16, pl.next_power_of_2(assignments)))
    order, starts = sort_by_expert(chosen, count)
    padded = jnp.pad(order, (0, -assignments % rows))
    matmul = partial(_grouped_matmul, sizes=jnp.diff(starts), rows=rows, device=device)

    def biased(y: Array, bias: Array | None) -> Array:
        return y if bias is None else y + bias.at[chosen.reshape(-1)[padded]].get(mode="clip")

    gate_up = biased(matmul(x[padded // chosen.shape[1]], weights.gate_up, jnp.float32), weights.gate_up_bias)
    hidden = activation(*jnp.split(gate_up, 2, axis=1)).astype(x.dtype)
    outputs = biased(matmul(hidden, weights.down, x.dtype), weights.down_bias)
    return combine(outputs[jnp.argsort(order)], chosen, gates, count).astype(x.dtype)


def _grouped_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "experts outputs inputs"],
    dtype: DTypeLike,
    *,
    sizes: Int[Array, " experts"],
    rows: int,
    device: jax.Device,
) -> Float[Array, "rows outputs"]:
    """Runs of `sizes` rows, each times its expert. Later rows are left unwritten. Only this reads a weight."""
    _, outputs, inputs = weight.shape
    depth = _tile_side(inputs, most=2048)
    band = _tile_side(outputs, most=min(2048, TILE_BYTES // (depth * weight.dtype.itemsize)))
    # To save padding, a TPU stores an array with its last two axes swapped if only that fills the lanes.
    # Following suit is free, and anything else would copy every expert at every step.
    swapped = inputs % LANES != 0 and outputs % LANES == 0
    stored, tiling = weight.swapaxes(1, 2) if swapped else weight, (rows, depth, band)
    with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
        return gmm(x, stored, sizes, dtype, tiling, transpose_rhs=not swapped, interpret=device.platform == "cpu")


def _tile_side(size: int, most: int) -> int:
    """All of `size`, or else the multiple of the lane count that cuts it most evenly into parts of at most `most`."""
    if size <= most:
        return size
    parts = pl.cdiv(size, most // LANES * LANES)
    return pl.cdiv(size, parts * LANES) * LANES
