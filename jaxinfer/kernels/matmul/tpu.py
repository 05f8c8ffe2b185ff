"""Grouped matmuls for TPUs: JAX's `megablox.gmm`, and a kernel of the same plan for what that cannot do well.

The grid has one step for each tile of rows that a group touches, so a group without rows is never read. Ours takes
packed weights, which megablox rejects, and short steps, where the twenty operations that plan its grid would show.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul import xla
from jaxinfer.kernels.mosaic import LANES, Visits, dot, in_hbm, plan_visits, precision
from jaxinfer.kernels.tiles import Shape
from jaxinfer.kernels.unpacking import decode, line_up

TILE_BYTES = 2 * 2**20  # of one operand: long transfers, yet well inside the 16 MiB that a kernel gets by default
CHUNK = 512  # inputs unpacked at a time
SIDES = (128, 256, 512, 1024, 2048, 4096)  # that the tuner tries
SHORT = 512  # rows, up to which floats take our kernel too


class Band(NamedTuple):
    most_outputs: int  # of a step of our kernel


class Tile(NamedTuple):
    """The most that a step of megablox takes."""

    most_inputs: int
    most_outputs: int


def tile_height(rows: int, most: int = 128) -> int:
    return min(most, max(16, pl.next_power_of_2(rows)))


def dense(x: Float[Array, "tokens in"], weight: Array | Packed, dtype: DTypeLike, hardware: Hardware) -> Array:
    if not isinstance(weight, Packed):
        return xla.dense(x, weight, dtype, hardware)
    x = line_up(x, weight.order, weight.shape[1])
    if weight.turned_rows is None:  # one scale a row; XLA unpacks inside its own matmul
        [codes] = decode(weight.codes, weight.kind)
        codes = codes if weight.zeros is None else codes - weight.zeros
        return (dot(x, codes, turned=False) * weight.scales[:, 0]).astype(dtype)
    # Every tile of rows unpacks the weight anew, so tiles are as tall as memory allows.
    tokens, room = len(x), 2 * TILE_BYTES // (weight.shape[1] * x.dtype.itemsize)
    height = tile_height(tokens, most=max(LANES, min(512, pl.next_power_of_2(room + 1) // 2)))
    stack = jax.tree.map(lambda part: part[None], replace(weight, order=None))
    tile = jnp.arange(pl.cdiv(tokens, height))
    visits = Visits(jnp.zeros_like(tile), tile, jnp.array([0, tokens]))
    x = jnp.pad(x, [(0, -tokens % height), (0, 0)])
    return _product(x, stack, True, visits, len(tile), height, dtype, hardware)[:tokens]


def grouped(
    x: Float[Array, "rows in"],
    weight: Float[Array, "groups out in"] | Packed,
    starts: Int[Array, " groups+1"],
    height: int,
    dtype: DTypeLike,
    hardware: Hardware,
) -> Float[Array, "rows out"]:
    """Rows `starts[g]` to `starts[g + 1]` times weight g. Later rows may hold anything. `height` divides the rows.

    A packed weight is turned, and if it has an order, that is one for each row.
    """
    visits, count = plan_visits(starts, height, len(x) // height)
    _, outputs, inputs = weight.shape
    if isinstance(weight, Packed):
        stack = jax.tree.map(partial(in_hbm, hardware=hardware), replace(weight, order=None))
        return _product(line_up(x, weight.order, inputs), stack, True, visits, count, height, dtype, hardware)
    # To save padding, a TPU stores an array with its last two axes swapped if only that fills the lanes.
    # Following suit is free, and anything else would copy every expert at every step.
    turned = inputs % LANES != 0 and outputs % LANES == 0
    stored, itemsize = weight.swapaxes(1, 2) if turned else weight, weight.dtype.itemsize
    if len(x) <= SHORT and LANES * inputs * itemsize <= TILE_BYTES:
        return _product(x, in_hbm(stored, hardware), turned, visits, count, height, dtype, hardware)
    default = Tile(2048, min(2048, TILE_BYTES // (_tile_side(inputs, most=2048) * itemsize)))
    tile = hardware.tiling("gmm", _shape(x, weight, outputs), default, most_inputs=SIDES, most_outputs=SIDES)
    tiling = height, _tile_side(inputs, tile.most_inputs), _tile_side(outputs, tile.most_outputs)
    with jax.default_matmul_precision(precision(x)):
        return gmm(x, stored, jnp.diff(starts), dtype, tiling, transpose_rhs=not turned, interpret=hardware.interpret)


def _shape(x: Array, weight: Array | Packed, outputs: int) -> Shape:
    form = f"{weight.kind}/{weight.run}" if isinstance(weight, Packed) else weight.dtype.name
    sizes = {"rows": len(x), "groups": weight.shape[0], "inputs": x.shape[1], "outputs": outputs}
    return {**sizes, "weight": form, "dtype": x.dtype.name}


def _tile_side(size: int, most: int) -> int:
    """All of `size`, or else the multiple of the lane count that cuts it most evenly into parts of at most `most`."""
    if size <= most:
        return size
    parts = pl.cdiv(size, max(1, most // LANES) * LANES)
    return pl.cdiv(size, parts * LANES) * LANES


def _product(
    x: Float[Array, "rows in"],
    weight: Array | Packed,
    turned: bool,
    visits: Visits,
    count: Array | int,
    height: int,
    dtype: DTypeLike,
    hardware: Hardware,
) -> Float[Array, "rows out"]:
    """A `turned` weight is `[groups, in, out]`. A step holds all inputs, so a group's tiles fetch its band once."""
    packed, parts = isinstance(weight, Packed), jax.tree.leaves(weight)
    outputs = parts[0].shape[2 if turned else 1]
    output_bytes = sum(part.shape[1 if turned else 2] * part.dtype.itemsize for part in parts)
    tall = height > LANES  # then the rows, which each band fetches anew, cost more than the wait for the first band
    name = "packed_matmul" if packed else "grouped_matmul"
    default = Band(min(1024, (2 if tall else 1) * TILE_BYTES // output_bytes))
    tuned = hardware.tiling(name, _shape(x, weight, outputs), default, most_outputs=SIDES)
    band = _tile_side(outputs, tuned.most_outputs)
    rows = pl.BlockSpec((height, x.shape[1]), lambda band, visit, visits: (visits.tile[visit], 0))

    def band_of(part: Array) -> pl.BlockSpec:
        if turned:
            return pl.BlockSpec((None, part.shape[1], band), lambda band, visit, visits: (visits.group[visit], 0, band))
        return pl.BlockSpec((None, band, part.shape[2]), lambda band, visit, visits: (visits.group[visit], band, 0))

    if hardware.interpret:  # or JAX 0.10 folds a gather's transpose into a bfloat16 dot, which a CPU then cannot run
        x = lax.optimization_barrier(x)
    held = band * output_bytes + height * x.shape[1] * x.dtype.itemsize
    room = 8 * height * band * 4 + 6 * 2**20  # to sum, and to unpack
    kernel = pl.pallas_call(
        partial(_kernel, turned),
        jax.ShapeDtypeStruct((len(x), outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(outputs, band), count),
            in_specs=[rows, jax.tree.map(band_of, weight)],
            out_specs=pl.BlockSpec((height, band), lambda band, visit, visits: (visits.tile[visit], band)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=max(16 * 2**20, 2 * held + room)
        ),
        interpret=hardware.interpret,
        name=name,
    )
    return kernel(visits, x, weight)[:, : weight.shape[1] if packed else outputs]


def _kernel(turned: bool, visits: Visits, x: Any, weight: Any, out: Any) -> None:
    group, tile = visits.group[pl.program_id(1)], visits.tile[pl.program_id(1)]
    result = _times_packed(x, weight) if isinstance(weight, Packed) else dot(x[...], weight[...], turned)
    row = tile * len(result) + lax.broadcasted_iota(jnp.int32, result.shape, 0)
    ours = (row >= visits.starts[group]) & (row < visits.starts[group + 1])
    out[...] = jnp.where(ours, result, out[...].astype(jnp.float32)).astype(out.dtype)


def _times_packed(x: Any, weight: Packed) -> Float[Array, "height band"]:
    (height, inputs), band, run = x.shape, weight.codes.shape[1], weight.run
    chunk = max(CHUNK, 16 * (run or 0))  # 16 runs fill a register with bfloat16 scales

    def add(size: int, index: Array | int, total: Array) -> Array:
        def span(per_entry: int) -> pl.Slice | slice:
            step = chunk // per_entry
            start = index * step if isinstance(index, int) else pl.multiple_of(index * step, step)
            return pl.ds(start, size // per_entry)

        def by_run(ref: Any) -> Array:
            return (ref[span(run), :] if run else ref[...]).astype(jnp.float32)[: size // (run or size), None, :]

        # Half a run is a whole number of registers, so putting the planes back in order moves no data.
        planes = decode(weight.codes[span(weight.planes), :], weight.kind)
        values = jnp.concatenate([plane.reshape(size // (run or size), -1, band) for plane in planes], axis=1)
        if weight.zeros is not None:
            values -= by_run(weight.zeros)
        if run:
            values *= by_run(weight.scales)
        return total + dot(x[:, span(1)], values.reshape(size, band), turned=True)

    total = jnp.zeros((height, band), jnp.float32)
    if inputs >= chunk:
        total = lax.fori_loop(0, inputs // chunk, partial(add, chunk), total)
    if inputs % chunk:
        total = add(inputs % chunk, inputs // chunk, total)
    return total if run else total * weight.scales[...].astype(jnp.float32)[:1]
