"""How the GPU's grouped matmul is cut into blocks: a default from arithmetic, and what the tuner may try instead."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.tiles import Shape

HEIGHTS = (8, 16, 32, 64, 128)
SHORT = 32  # with tiles of up to this many rows, a matmul waits for memory and not for the tensor cores
WARPS_TO_FILL = 8  # of a multiprocessor, with short tiles: two for each of its schedulers
MOST_SPLITS = 16


class Blocking(NamedTuple):
    band: int  # rows of the weight in a block
    depth: int  # inputs read at a time
    splits: int  # blocks that share a band's inputs
    warps: int
    stages: int


class Rows(NamedTuple):
    height: int  # of a tile


def tile_height(weight: Array | Packed, tokens: int, expected: int, dtype: DTypeLike, hardware: Hardware) -> int:
    """For groups of about `expected` rows, and of `tokens` at most."""
    if tokens == 1:
        return 1
    tallest = SHORT if isinstance(weight, Packed) and dtype == jnp.float32 else HEIGHTS[-1]  # for shared memory's sake
    heights = [height for height in HEIGHTS if height < 2 * tokens and height <= tallest] or HEIGHTS[:1]
    default = next((height for height in heights if height >= expected), heights[-1])
    shape = {"tokens": tokens, "expected": expected, **_describe(weight, dtype)}
    return hardware.tiling("matmul_rows", shape, Rows(default), height=heights).height


def choose(
    kernel: str, weight: Array | Packed, gated: bool, tiles: int, height: int, dtype: DTypeLike, hardware: Hardware
) -> Blocking:
    """`weight` is `[groups, outputs, inputs]`, `gated` says that an activation follows, and `dtype` is the input's."""
    _, outputs, inputs = weight.shape
    default = _default(weight, gated, tiles, height, jnp.dtype(dtype).itemsize, hardware)
    blocking = hardware.tiling(
        kernel,
        {"tiles": tiles, "height": height, "gated": gated, **_describe(weight, dtype)},
        default,
        band=[band for band in (16, 32, 64, 128, 256) if band <= triton.side(outputs)],
        depth=[depth for depth in (32, 64, 128, 256, 512) if _least_depth(weight) <= depth < 2 * inputs],
        splits=sorted({1, 2, 4, 8, default.splits}) if height <= SHORT else sorted({1, default.splits}),
        warps=(1, 2, 4, 8),
        stages=(3, 4, 5),
    )
    steps = pl.cdiv(inputs, blocking.depth)
    return blocking._replace(splits=pl.cdiv(steps, pl.cdiv(steps, blocking.splits)))  # so that each has some inputs


def _describe(weight: Array | Packed, dtype: DTypeLike) -> Shape:
    form = {"codes": weight.kind, "run": weight.run} if isinstance(weight, Packed) else {}
    return {"outputs": weight.shape[-2], "inputs": weight.shape[-1], **form, "dtype": jnp.dtype(dtype).name}


def _least_depth(weight: Array | Packed) -> int:
    """4-bit codes come in whole runs, whose halves are each an operand."""
    if isinstance(weight, Packed) and weight.planes == 2:
        return max(weight.run or 0, 2 * triton.MIN_SIDE)
    return triton.MIN_SIDE


def _default(
    weight: Array | Packed, gated: bool, tiles: int, height: int, itemsize: int, hardware: Hardware
) -> Blocking:
    (_, outputs, inputs), packed, short = weight.shape, isinstance(weight, Packed), height <= SHORT

    def blocks(band: int) -> int:
        return tiles * pl.cdiv(outputs, band)

    if short and packed:
        band, depth = triton.side(outputs, most=64), (512 if height == 1 else 256) // itemsize
        # Hopper would make a warp group of four, which reads codes from shared memory two at a time. Products in
        # float32 need the registers of many.
        warps = 2 if itemsize == 2 else 8
    else:
        band = triton.side(outputs, most=min(max(8 * height, 32), 128))
        while band > (64 if packed else 32) and blocks(band) < triton.blocks_to_fill(hardware):
            band //= 2
        warps = min(band // triton.MIN_SIDE, 4) if short else 8 if band == height == 128 else 4
        tile_bytes = triton.TILE_BYTES // 2 if short and band <= 64 else triton.TILE_BYTES
        depth = tile_bytes // (max(height, band) * itemsize)
    depth = max(triton.side(inputs, most=depth), _least_depth(weight))

    wanted = WARPS_TO_FILL * hardware.cores // warps if short else triton.blocks_to_fill(hardware)
    fewest_turns = 2 if height == 1 else 4  # each split writes its sums, which cost more in a taller tile
    splits = min(wanted // blocks(band), pl.cdiv(inputs, depth) // fewest_turns, MOST_SPLITS)
    if gated and not packed and blocks(band) >= hardware.cores:  # splits would leave the activation to another launch
        splits = 1
    return Blocking(band, depth, max(1, splits), warps, stages=4 if short and band <= 64 and not packed else 3)
