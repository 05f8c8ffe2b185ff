"""A grouped matmul for NVIDIA GPUs from Ampere on, in Pallas-Triton, for float and packed weights.

A block multiplies a band of one group's weight by a tile of that group's rows, so a group without rows is never read.
The weight is the left operand, the only one that Hopper takes from registers, which is where codes are unpacked.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.experts.weights import Activation
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul import gpu_blocking, xla
from jaxinfer.kernels.matmul.gpu_blocking import Blocking
from jaxinfer.kernels.matmul.gpu_steps import FEWEST_LANES, Block, step_for
from jaxinfer.kernels.unpacking import line_up

MOST_RACED_TOKENS = 64  # longer steps of float weights always go to XLA, which tunes its own matmuls
STRIPE = 8  # a thread holds sums of rows this far apart, so a gate meets its up projection without leaving it


class Groups(NamedTuple):
    """Which rows meet which weight. Any array may be left out, which spares a load, and a launch to make it."""

    rows: int  # of the result; each row of the input serves an equal run of them
    height: int  # of a tile
    group: Int[Array, " tiles"] | None = None  # by default 0; a tile whose group has no weight here is idle
    first: Int[Array, " tiles"] | None = None  # and `end`, as in `triton.Tiles`; by default, tiles lie back to back
    end: Int[Array, " tiles"] | None = None
    order: Int[Array, " rows"] | None = None  # the row at each of the tiles' places; by default, its own


class Method(NamedTuple):
    by: str  # "pallas" or "xla"


def dense(x: Float[Array, "tokens in"], weight: Array | Packed, dtype: DTypeLike, hardware: Hardware) -> Array:
    tokens, (outputs, inputs) = len(x), weight.shape
    if isinstance(weight, Packed):
        if weight.order is not None:
            x, weight = line_up(x, weight.order, inputs), replace(weight, order=None)
    elif tokens > MOST_RACED_TOKENS or not x.dtype == weight.dtype == jnp.bfloat16:
        return xla.dense(x, weight, dtype, hardware)
    else:
        default = Method("pallas" if tokens < FEWEST_LANES else "xla")
        shape = {"tokens": tokens, "outputs": outputs, "inputs": inputs}
        method = hardware.tiling("dense_method", shape, default, by=("pallas", "xla"))
        if method.by == "xla":
            return _padded_for_xla(x, weight, dtype, hardware)

    height = gpu_blocking.tile_height(weight, tokens, tokens, x.dtype, hardware)
    stack = jax.tree.map(lambda part: part[None], weight)
    return grouped(x, stack, None, None, Groups(tokens, height), dtype, hardware)


def _padded_for_xla(x: Float[Array, "tokens in"], weight: Array, dtype: DTypeLike, hardware: Hardware) -> Array:
    """XLA turns a product by one row into a sum in float32, off the tensor cores. The barriers keep the padding."""
    if len(x) >= FEWEST_LANES:
        return xla.dense(x, weight, dtype, hardware)
    padded = lax.optimization_barrier(jnp.pad(x, [(0, FEWEST_LANES - len(x)), (0, 0)]))
    return lax.optimization_barrier(xla.dense(padded, weight, dtype, hardware))[: len(x)]


def grouped(
    x: Float[Array, "sources in"],
    weight: Float[Array, "groups out in"] | Packed,
    bias: Float[Array, "groups out"] | None,
    activation: Activation | None,
    groups: Groups,
    dtype: DTypeLike,
    hardware: Hardware,
) -> Float[Array, "rows width"]:
    """An activation joins the two halves of the outputs into one. Rows of no group may hold anything."""
    outputs = weight.shape[1]
    tiles = pl.cdiv(groups.rows, groups.height) if groups.first is None else len(groups.first)
    name = (
        "packed_matmul" if isinstance(weight, Packed) else "dense_matmul" if groups.group is None else "grouped_matmul"
    )
    blocking = gpu_blocking.choose(name, weight, activation is not None, tiles, groups.height, x.dtype, hardware)
    whole = blocking.splits == 1
    fused = activation if activation and whole and not _has_erf(activation) else None

    shape = blocking.splits, groups.rows, outputs // 2 if fused else outputs
    out = jax.ShapeDtypeStruct(shape, dtype if whole else jnp.float32)
    body = partial(_kernel, blocking, groups.height, fused, hardware)
    grid = (tiles, pl.cdiv(outputs, blocking.band), blocking.splits)  # neighbouring tiles find their band in the cache
    kernel = triton.launch(body, name, out, grid, hardware, blocking.warps, blocking.stages)

    # XLA fuses additions into whatever reads them, where it would launch a `sum` by itself.
    product = reduce(jnp.add, kernel(groups.group, groups.first, groups.end, groups.order, x, weight, bias))
    if activation and not fused:
        product = activation(*jnp.split(product, 2, axis=1))
    return product.astype(dtype)


def _has_erf(activation: Activation) -> bool:
    """The exact GELU does, and Pallas-Triton cannot lower it."""
    return "erf" in str(jax.make_jaxpr(activation)(np.float32(0), np.float32(0)))


def _kernel(
    blocking: Blocking,
    height: int,
    activation: Activation | None,
    hardware: Hardware,
    groups: Any,
    firsts: Any,
    ends: Any,
    order: Any,
    x: Any,
    weight: Any,
    bias: Any,
    out: Any,
) -> None:
    index, band, split = (pl.program_id(axis) for axis in range(3))
    (rows, width), (sources, inputs) = out.shape[1:], x.shape
    share = pl.cdiv(inputs, blocking.depth * blocking.splits)
    group = jnp.int32(0) if groups is None else groups[index]
    first = index * height if firsts is None else firsts[index]
    end = jnp.minimum(first + height, rows) if ends is None else ends[index]

    def find_rows(in_tile: Array) -> tuple[Array, Array]:
        place = first + in_tile
        live = place < end
        return place if order is None else triton.load(order, (place,), live), live

    @pl.when((first < end) & (group >= 0) & (group < weight.shape[0]))
    def _() -> None:
        columns = blocking.band // 2 if activation else blocking.band  # of the result
        in_band = jnp.arange(blocking.band)[:, None]
        half, column = _interleaved(in_band) if activation else (0, in_band)
        column += band * columns
        inside = triton.below(column, width, reach=pl.cdiv(width, columns) * columns)

        step = step_for(weight, triton.dtype_of(x), height, blocking.depth, hardware)
        row, live = find_rows(lax.div(jnp.arange(step.lanes)[:, None], step.lanes_a_row))
        reach = blocking.splits * share * blocking.depth
        block = Block(x, lax.div(row, rows // sources), live, group, half * width + column, inside, reach)

        def accumulate(turn: Array, sums: Array) -> Array:
            return step.add(sums, block, (split * share + turn) * blocking.depth)

        sums = lax.fori_loop(0, share, accumulate, jnp.zeros((blocking.band, step.lanes), jnp.float32))
        result = step.finish(sums, block)
        if bias is not None:
            result += triton.load(bias, (group, block.output), inside & (split == 0)).astype(jnp.float32)
        if activation:
            result = activation(*_parted(result))

        row, live = find_rows(jnp.arange(result.shape[1])[None, :])
        column = band * columns + jnp.arange(columns)[:, None]
        target = jnp.where(live, row, rows)  # past the end: the interpreter writes old values back through masked lanes
        triton.store(out, (split, target, column), result, live & (column < width))


def _interleaved(in_band: Array) -> tuple[Array, Array]:
    """For each row of a band, its half of the weight (the gate or the up projection) and its place in that half."""
    stripe = lax.div(in_band, STRIPE)
    return lax.rem(stripe, 2), lax.div(stripe, 2) * STRIPE + lax.rem(in_band, STRIPE)


def _parted(sums: Float[Array, "band rows"]) -> list[Float[Array, "band/2 rows"]]:
    """The gate's and the up projection's, of an interleaved band."""
    rows = sums.shape[1]
    return [half.reshape(-1, rows) for half in jnp.split(sums.reshape(-1, 2 * STRIPE, rows), 2, axis=1)]
