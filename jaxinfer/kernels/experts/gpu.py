"""The expert MLP for NVIDIA GPUs from Ampere on: two launches of one grouped matmul in Pallas-Triton.

A block multiplies a tile of one expert's assignments by a band of that expert's rows, so an expert that nobody chose
is never read. Inputs are gathered and outputs scattered inside the kernel, and the first launch applies the activation.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.experts.assignments import combine, is_local, sort_by_expert
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights


class Blocking(NamedTuple):
    rows: int  # assignments in a tile
    outputs: int  # in a band
    inputs: int  # read at a time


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
    rows = triton.side(min(x.shape[0], pl.cdiv(3 * assignments, 2 * count)), most=128)  # room for an uneven load
    if x.shape[0] == 1:  # one token's experts all differ, so each is a tile, and sorting would only add launches
        order = jnp.arange(assignments)
        tiles = triton.Tiles(chosen[0], order, order + is_local(chosen[0], count))
    else:
        order, starts = sort_by_expert(chosen, count)
        tiles = triton.cut_into_tiles(starts, rows, most=min(assignments, assignments // rows + count))
    matmul = partial(_grouped_matmul, order=order, tiles=tiles, rows=rows, device=device)
    if "erf" in str(jax.make_jaxpr(activation)(gates, gates)):  # the exact GELU, which Pallas-Triton cannot lower
        hidden = activation(*jnp.split(matmul(x, weights.gate_up, weights.gate_up_bias, None), 2, axis=1))
    else:
        hidden = matmul(x, weights.gate_up, weights.gate_up_bias, activation)
    return combine(matmul(hidden, weights.down, weights.down_bias, None), chosen, gates, count).astype(x.dtype)


def _grouped_matmul(
    x: Float[Array, "tokens_or_assignments inputs"],
    weight: Float[Array, "experts outputs inputs"],
    bias: Float[Array, "experts outputs"] | None,
    activation: Activation | None,
    *,
    order: Int[Array, " assignments"],
    tiles: triton.Tiles,
    rows: int,
    device: jax.Device,
) -> Float[Array, "assignments width"]:
    """Each assignment's row of `x` times its expert. An activation joins the two halves of the outputs into one."""
    halves = 2 if activation else 1
    width, inputs = weight.shape[1] // halves, weight.shape[2]
    band = triton.side(width, most=128 // halves)
    while band > triton.MIN_SIDE and len(tiles.group) * pl.cdiv(width, band) < triton.blocks_to_fill(device):
        band //= 2
    depth = triton.side(inputs, most=min(256, triton.TILE_BYTES // (max(rows, halves * band) * x.dtype.itemsize)))
    kernel = partial(_kernel, Blocking(rows, band, depth), activation)
    out = jax.ShapeDtypeStruct((len(order), width), x.dtype)
    grid = (pl.cdiv(width, band), len(tiles.group))  # bands first: blocks that run together share their inputs
    warps = 8 if rows == 128 else 4
    return triton.launch(kernel, "grouped_matmul", out, grid, warps, device)(tiles, order, x, weight, bias)


def _weight_tile(weight: Any, expert: Array, output: Array, column: Array, mask: Array, dtype: Any) -> Array:
    """`weight[expert, output, column]` as a `[band, depth]` operand. This is the only place that reads a weight."""
    return triton.load(weight, (expert, output, column), mask).astype(dtype)


def _kernel(
    blocking: Blocking,
    activation: Activation | None,
    tiles: triton.Tiles,
    order: Any,
    x: Any,
    weight: Any,
    bias: Any,
    out: Any,
) -> None:
    band, tile = pl.program_id(0), pl.program_id(1)
    expert, first, end = (field[tile] for field in tiles)
    (assignments, width), (sources, inputs) = out.shape, x.shape
    offsets = (0, width) if activation else (0,)  # of the gate's rows and the up projection's

    @pl.when(first < end)
    def _() -> None:
        row = first + jnp.arange(blocking.rows)
        assignment = triton.load(order, (row,), row < end)[:, None]
        live, source = row[:, None] < end, lax.div(assignment, assignments // sources)
        output = band * blocking.outputs + jnp.arange(blocking.outputs)

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            column = step * blocking.inputs + jnp.arange(blocking.inputs)[None, :]
            operand = triton.load(x, (source, column), live & (column < inputs))
            inside = (output[:, None] < width) & (column < inputs)
            bands = [_weight_tile(weight, expert, output[:, None] + at, column, inside, x.dtype) for at in offsets]
            return [total + triton.dot(operand, part, transpose=True) for total, part in zip(sums, bands, strict=True)]

        zeros = [jnp.zeros((blocking.rows, blocking.outputs), jnp.float32) for _ in offsets]
        sums = lax.fori_loop(0, pl.cdiv(inputs, blocking.inputs), accumulate, zeros)
        if bias is not None:
            biases = [triton.load(bias, (expert, output + at), output < width).astype(jnp.float32) for at in offsets]
            sums = [total + part[None, :] for total, part in zip(sums, biases, strict=True)]
        result = activation(*sums) if activation else sums[0]
        # Idle rows point past the end: the interpreter writes old values back through masked lanes.
        target = jnp.where(live, assignment, assignments)
        triton.store(out, (target, output[None, :]), result, live & (output[None, :] < width))
