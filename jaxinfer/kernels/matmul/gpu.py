"""A grouped matmul for NVIDIA GPUs from Ampere on, in Pallas-Triton, for float and packed weights.

A block multiplies a band of one group's weight by a tile of that group's rows, so a group without rows is never read.
The weight is the left operand, the only one that Hopper takes from registers, which is where codes are unpacked.
"""

from dataclasses import replace
from functools import partial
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
from jaxinfer.kernels.unpacking import decode, line_up

MOST_ROWS = 128
PACKED_BAND = 64  # 16 outputs a warp; in a narrower band, warps would unpack the same codes


class Groups(NamedTuple):
    """Which rows meet which weight."""

    order: Int[Array, " rows"] | None  # the rows, group after group; None if they lie so already
    tiles: triton.Tiles  # of places in `order`
    height: int
    rows: int  # of the result; each row of the input serves an equal run of them


class Blocking(NamedTuple):
    height: int  # rows in a tile
    band: int  # outputs of a block
    depth: int  # inputs read at a time
    splits: int  # blocks that share a band's inputs


def dense(x: Float[Array, "tokens in"], weight: Packed, dtype: DTypeLike, device: jax.Device) -> Array:
    tokens, height = len(x), triton.side(len(x), most=MOST_ROWS)
    first = np.arange(0, tokens, height, dtype=np.int32)
    tiles = triton.Tiles(*map(jnp.asarray, (0 * first, first, 0 * first + tokens)))
    if weight.order is not None:
        x = line_up(x, weight.order, weight.shape[1])
    stack = jax.tree.map(lambda part: part[None], replace(weight, order=None))
    return _product(x, stack, None, None, Groups(None, tiles, height, tokens), dtype, device).astype(dtype)


def grouped(
    x: Float[Array, "sources in"],
    weight: Float[Array, "groups out in"] | Packed,
    bias: Float[Array, "groups out"] | None,
    activation: Activation | None,
    groups: Groups,
    device: jax.Device,
) -> Float[Array, "rows width"]:
    """An activation joins the two halves of the outputs into one. Rows of no group may hold anything."""
    product = partial(_product, x, weight, bias, groups=groups, dtype=x.dtype, device=device)
    if activation is None:
        return product(None)
    blocks = len(groups.tiles.group) * pl.cdiv(weight.shape[1] // 2, PACKED_BAND)
    must_split = isinstance(weight, Packed) and blocks < _blocks_wanted(weight, device)
    has_erf = "erf" in str(jax.make_jaxpr(activation)(x, x))  # the exact GELU, which Pallas-Triton cannot lower
    if must_split or has_erf:
        return activation(*jnp.split(product(None), 2, axis=1)).astype(x.dtype)
    return product(activation)


def _product(
    x: Array,
    weight: Array | Packed,
    bias: Array | None,
    activation: Activation | None,
    groups: Groups,
    dtype: DTypeLike,
    device: jax.Device,
) -> Array:
    """In `dtype`, or in float32 if it was summed from splits. XLA fuses that sum into whatever reads it."""
    halves = 2 if activation else 1
    width, tiles = weight.shape[1] // halves, len(groups.tiles.group)
    blocking = _blocking(weight, halves, tiles, groups.height, x.dtype.itemsize, device)
    out = jax.ShapeDtypeStruct((blocking.splits, groups.rows, width), dtype if blocking.splits == 1 else jnp.float32)
    grid = (tiles, pl.cdiv(width, blocking.band), blocking.splits)  # neighbouring tiles find their band in the cache
    warps = 8 if blocking.height == blocking.band == MOST_ROWS else 4
    name = "packed_matmul" if isinstance(weight, Packed) else "grouped_matmul"
    kernel = triton.launch(partial(_kernel, blocking, activation), name, out, grid, warps, device)
    parts = kernel(groups.tiles, groups.order, x, weight, bias)
    return parts[0] if blocking.splits == 1 else parts.sum(axis=0)


def _blocks_wanted(weight: Array | Packed, device: jax.Device) -> int:
    """Codes are smaller than floats, so it takes more blocks to keep as many bytes on their way from memory."""
    return triton.blocks_to_fill(device) * (2 if isinstance(weight, Packed) else 1)


def _blocking(
    weight: Array | Packed, halves: int, tiles: int, height: int, itemsize: int, device: jax.Device
) -> Blocking:
    width, inputs, wanted = weight.shape[1] // halves, weight.shape[2], _blocks_wanted(weight, device)
    packed = isinstance(weight, Packed)
    band = triton.side(width, most=MOST_ROWS // halves)
    while band > (PACKED_BAND if packed else triton.MIN_SIDE) and tiles * pl.cdiv(width, band) < wanted:
        band //= 2
    depth = triton.side(inputs, most=min(256, triton.TILE_BYTES // (max(height, halves * band) * itemsize)))
    if isinstance(weight, Packed) and weight.planes == 2:  # whole runs, whose halves are each an operand
        depth = max(depth, weight.run or 0, 2 * triton.MIN_SIDE)
    steps = pl.cdiv(inputs, depth)
    splits = 1 if halves == 2 else max(1, min(wanted // (tiles * pl.cdiv(width, band)), steps // 2))
    return Blocking(height, band, depth, pl.cdiv(steps, pl.cdiv(steps, splits)))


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
    tile, band, split = (pl.program_id(axis) for axis in range(3))
    group, first, end = (field[tile] for field in tiles)
    (rows, width), (sources, inputs) = out.shape[1:], x.shape
    packed = isinstance(weight, Packed)
    share = pl.cdiv(inputs, blocking.depth * blocking.splits)

    @pl.when(first < end)
    def _() -> None:
        place = first + jnp.arange(blocking.height)
        live = place < end
        row = place if order is None else triton.load(order, (place,), live)
        source = lax.div(row, rows // sources)[:, None]
        output = band * blocking.band + jnp.arange(blocking.band)[:, None]
        inside = output < width
        halves = [(group, output + offset) for offset in ((0, width) if activation else (0,))]  # the gate's, the up's

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            start = (split * share + step) * blocking.depth
            columns = _columns_by_plane(weight, start, blocking.depth)
            operands = [triton.load(x, (source, column), live[:, None] & (column < inputs)) for column in columns]

            def add(total: Array, half: tuple[Array, Array]) -> Array:
                if packed:
                    planes = _unpack(weight, half, inside, start, blocking.depth)
                else:
                    planes = [triton.load(weight, (*half, columns[0]), inside & (columns[0] < inputs))]
                for plane, operand in zip(planes, operands, strict=True):
                    total += triton.dot(plane.astype(x.dtype), operand, transpose=True)
                return total

            return list(map(add, sums, halves))

        def finish(total: Array, half: tuple[Array, Array]) -> Array:
            if packed and weight.run is None:
                total *= triton.load(weight.scales, (*half, 0), inside).astype(jnp.float32)
            if bias is not None:
                total += triton.load(bias, half, inside & (split == 0)).astype(jnp.float32)
            return total

        zeros = [jnp.zeros((blocking.band, blocking.height), jnp.float32) for _ in halves]
        sums = list(map(finish, lax.fori_loop(0, share, accumulate, zeros), halves))
        # Idle rows point past the end: the interpreter writes old values back through masked lanes.
        target = jnp.where(live, row, rows)[None, :]
        triton.store(out, (split, target, output), activation(*sums) if activation else sums[0], inside & live[None, :])


def _columns_by_plane(weight: Any, start: Array, depth: int) -> list[Int[Array, "1 bytes"]]:
    if not isinstance(weight, Packed) or weight.planes == 1 or weight.run is None:
        return [start + jnp.arange(depth)[None, :]]
    byte, half = jnp.arange(depth // 2)[None, :], weight.run // 2
    low = start + lax.div(byte, half) * weight.run + lax.rem(byte, half)
    return [low, low + half]


def _unpack(weight: Packed, rows: tuple[Array, Array], inside: Array, start: Array, depth: int) -> list[Array]:
    """Each plane of `depth` columns from `start`. A scale for a whole row is left to be applied to the sum."""

    def load(part: Any, per_entry: int) -> Array:
        at = lax.div(start, per_entry) + jnp.arange(max(1, depth // per_entry))[None, :]
        return triton.load(part, (*rows, at), inside & (at < part.shape[2]))

    def spread(part: Any) -> Array:
        values = load(part, weight.run or 2**30).astype(jnp.float32)
        band, runs = values.shape
        if runs == 1:
            return values
        return jnp.broadcast_to(values[:, :, None], (band, runs, depth // weight.planes // runs)).reshape(band, -1)

    planes = decode(load(weight.codes, weight.planes), weight.kind)
    if weight.zeros is not None:
        zeros = spread(weight.zeros)
        planes = [plane - zeros for plane in planes]
    if weight.run is None:
        return planes
    scales = spread(weight.scales)
    return [plane * scales for plane in planes]
