"""What the two GPU kernels share: how ragged groups of rows become tiles, and the Pallas-Triton calls that they use.

Triton wants a static grid and blocks whose sides are powers of two, so a kernel is launched for the most tiles that
its shapes allow, and masks whatever overhangs. Given a CPU device, a kernel runs under Pallas's interpreter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int

MIN_SIDE = 16  # of a tensor-core operand
TILE_BYTES = 16 * 1024  # of one streamed operand; a few stages of two or three fit a workstation card's 99 KiB


class Tiles(NamedTuple):
    """Rows lie group after group, and a tile never spans two groups."""

    group: Int[Array, " tiles"]
    first: Int[Array, " tiles"]  # the tile's first row
    end: Int[Array, " tiles"]  # where its group ends; a tile with end <= first is idle


def cut_into_tiles(starts: Int[Array, " groups+1"], height: int, most: int) -> Tiles:
    """Cover rows `starts[g]` to `starts[g + 1]` of each group with tiles of `height` rows, then idle up to `most`."""
    counts = (starts[1:] - starts[:-1] + height - 1) // height
    tile = jnp.arange(most)
    passed = jnp.cumsum(counts)[:-1] <= tile[:, None]  # [tiles, groups - 1]
    group = passed.sum(axis=1, dtype=jnp.int32)
    place = tile - jnp.where(passed, counts[:-1], 0).sum(axis=1)
    return Tiles(group, starts[group] + place * height, starts[group + 1])


def blocks_to_fill(device: jax.Device) -> int:
    """Two blocks a multiprocessor, so that one computes while the other waits for memory."""
    return 2 * getattr(device, "core_count", 4)  # the interpreter's CPU reports no count


def side(size: int, most: int | None = None) -> int:
    """The side of a block that covers `size`, or as much of it as `most`, a power of two, allows."""
    covering = pl.next_power_of_2(size)
    return max(MIN_SIDE, covering if most is None else min(covering, most))


def load(ref: Any, index: tuple[Array | int, ...], mask: Array) -> Array:
    """`ref[index]`, the indices broadcast together. Where `mask` is false nothing is read, and the result is zero."""
    return triton.load(ref.at[index], mask=mask, other=jnp.zeros((), ref.dtype))


def store(ref: Any, index: tuple[Array | int, ...], value: Array, mask: Array) -> None:
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def dot(a: Array, b: Array, *, transpose: bool = False) -> Array:
    """`a @ b` or `a @ b.T`, summed in float32. Float32 operands keep every bit, which TF32, the default, would not."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (((1,), (int(transpose),)), ((), ())), precision, jnp.float32)


def launch(
    kernel: Callable[..., None], name: str, out: Any, grid: tuple[int, ...], warps: int, device: jax.Device
) -> Callable[..., Any]:
    """The kernel as a function of whole arrays. It indexes them by axis, so Pallas widens offsets past 4 GiB."""
    params = triton.CompilerParams(num_warps=warps, num_stages=3)
    return pl.pallas_call(kernel, out, grid=grid, compiler_params=params, interpret=device.platform == "cpu", name=name)
