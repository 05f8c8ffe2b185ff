"""Sort a step's assignments by expert and cut them into tiles, in one launch where XLA takes nine.

A block serves one expert. It counts the assignments of lower experts to learn where its own go, then lists those. No
block needs another's count of tiles: each expert is allotted as many as it could need, and leaves the rest idle.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import Hardware


class Blocking(NamedTuple):
    chunk: int  # assignments read at a time
    warps: int


def sort_into_tiles(
    chosen: Int[Array, " assignments"], experts: int, height: int, hardware: Hardware
) -> tuple[Int[Array, " assignments"], triton.Tiles]:
    """The assignments in order of expert, and tiles of that order. Those of no local expert are left out."""
    assignments = len(chosen)
    chunks = [chunk for chunk in (128, 256, 512, 1024, 2048, 4096) if chunk < 2 * assignments] or [128]
    default = Blocking(min(chunks[-1], 1024), warps=4)
    shape = {"assignments": assignments, "experts": experts}
    blocking = hardware.tiling("sort_assignments", shape, default, chunk=chunks, warps=(1, 4, 8))

    tiles = jax.ShapeDtypeStruct((min(assignments, assignments // height + experts),), jnp.int32)
    out = jax.ShapeDtypeStruct(chosen.shape, jnp.int32), tiles, tiles, tiles
    body = partial(_kernel, height, blocking.chunk)
    order, *fields = triton.launch(body, "sort_assignments", out, (experts,), hardware, blocking.warps, stages=1)(
        chosen
    )
    return order, triton.Tiles(*fields)


def _kernel(height: int, chunk: int, chosen: Any, order: Any, groups: Any, firsts: Any, ends: Any) -> None:
    expert, [assignments], [tiles] = pl.program_id(0), chosen.shape, groups.shape
    chunks = pl.cdiv(assignments, chunk)

    def read(turn: Array) -> tuple[Array, Array]:
        assignment = turn * chunk + jnp.arange(chunk)
        inside = assignment < assignments
        return assignment, jnp.where(inside, triton.load(chosen, (assignment,), inside), -1)

    def count_earlier(turn: Array, counts: Array) -> Array:
        _, experts = read(turn)
        return counts + ((experts >= 0) & (experts < expert)).astype(jnp.int32)

    def list_own(turn: Array, end: Array) -> Array:
        assignment, experts = read(turn)
        own = experts == expert
        counts = own.astype(jnp.int32)
        # The others point past the end: the interpreter writes old values back through masked lanes.
        place = jnp.where(own, end + jnp.cumsum(counts) - 1, assignments)
        triton.store(order, (place,), assignment, own)
        return end + counts.sum()

    start = lax.fori_loop(0, chunks, count_earlier, jnp.zeros(chunk, jnp.int32)).sum()
    end = lax.fori_loop(0, chunks, list_own, start)

    def first_tile(expert: Array, start: Array) -> Array:
        """One is allotted to each assignment if those are few, and otherwise one more than full tiles would take."""
        return start if tiles == assignments else lax.div(start, height) + expert

    own_first = first_tile(expert, start)
    own_end = jnp.where(expert == pl.num_programs(0) - 1, tiles, first_tile(expert + 1, end))
    tile = own_first + jnp.arange(pl.next_power_of_2(tiles))
    for array, value in ((groups, expert), (firsts, start + (tile - own_first) * height), (ends, end)):
        triton.store(array, (tile,), jnp.broadcast_to(value, tile.shape), tile < own_end)
