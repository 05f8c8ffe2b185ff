"""What the GPU kernels share: how ragged groups of rows become tiles, and the Pallas-Triton calls that they use.

Triton wants a static grid and blocks whose sides are powers of two, so a kernel is launched for the most tiles that
its shapes allow, and masks whatever overhangs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxinfer.kernels.hardware import Hardware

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


def blocks_to_fill(hardware: Hardware) -> int:
    """Two blocks a multiprocessor, so that one computes while the other waits for memory."""
    return 2 * hardware.cores


def has_warp_groups(hardware: Hardware) -> bool:
    """On Hopper, four warps multiply together and read operands straight from shared memory, which saves registers."""
    return hardware.compute_capability[0] == 9


def side(size: int, most: int | None = None) -> int:
    """The side of a block that covers `size`, or as much of it as `most`, a power of two, allows."""
    covering = pl.next_power_of_2(size)
    return max(MIN_SIDE, covering if most is None else min(covering, most))


def below(index: Array, size: int, reach: int) -> Array:
    """`index < size`, for an index that is below `reach`. Where that settles it, the compiler drops the mask."""
    return index < size if reach > size else jnp.full(index.shape, True)


def load(ref: Any, index: tuple[Array | int, ...], mask: Array) -> Array:
    """`ref[index]`, the indices broadcast together. Where `mask` is false nothing is read, and the result is zero."""
    value = triton.load(ref.at[index], mask=mask, other=jnp.zeros((), ref.dtype))
    return lax.bitcast_convert_type(value, jnp.bfloat16) if ref.dtype == jnp.uint16 else value


def dtype_of(ref: Any) -> DTypeLike:
    """Of what `load` gives."""
    return jnp.bfloat16 if ref.dtype == jnp.uint16 else ref.dtype


def store(ref: Any, index: tuple[Array | int, ...], value: Array, mask: Array) -> None:
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def dot(a: Array, b: Array, *, transpose: bool = False) -> Array:
    """`a @ b` or `a @ b.T`, summed in float32. Float32 operands keep every bit, which TF32, the default, would not."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (((1,), (int(transpose),)), ((), ())), precision, jnp.float32)


def multiply_add(a: Array, b: Array, c: Array, hardware: Hardware) -> Array:
    """`a * b + c` in float32, as one instruction. The compiler would round the product, and take two."""
    if hardware.interpret:
        return a * b + c
    return inline_ptx("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", list(jnp.broadcast_arrays(a, b, c)), jnp.float32)


def inline_ptx(code: str, constraints: str, inputs: list[Array], dtype: DTypeLike, pack: int = 1) -> Array:
    """Run `code` on each `pack` elements of arrays of one shape. The interpreter cannot do this."""
    shapes = [jax.ShapeDtypeStruct(inputs[0].shape, dtype)]
    [out] = triton.elementwise_inline_asm(
        code, args=inputs, constraints=constraints, pack=pack, result_shape_dtypes=shapes
    )
    return out


def can_index(array: jax.ShapeDtypeStruct) -> bool:
    """Offsets count elements and are signed, but Pallas widens them to 64 bits only for arrays past 2³² bytes."""
    return array.size <= 2**31 or array.size * array.dtype.itemsize > 2**32


def launch(
    kernel: Callable[..., None],
    name: str,
    out: Any,
    grid: tuple[int, ...],
    hardware: Hardware,
    warps: int,
    stages: int = 3,
    in_place: bool = False,
) -> Callable[..., Any]:
    """The kernel as a function of whole arrays. It indexes them by axis, so Pallas widens offsets past 4 GiB.

    `stages` is the depth of the pipeline that Triton makes of a loop: loads run that many turns ahead, less one.
    With `in_place`, the first output is the first input.
    """
    params = triton.CompilerParams(num_warps=warps, num_stages=stages)
    aliases = {0: 0} if in_place else {}
    call = pl.pallas_call(
        kernel,
        out,
        grid=grid,
        input_output_aliases=aliases,
        compiler_params=params,
        interpret=hardware.interpret,
        name=name,
    )
    return (lambda *inputs: call(*jax.tree.map(_as_bits, inputs))) if hardware.interpret else call


def _as_bits(array: Array) -> Array:
    """A CPU would widen all of a bfloat16 array for each load from it. `load` undoes this."""
    return lax.bitcast_convert_type(array, jnp.uint16) if array.dtype == jnp.bfloat16 else array
