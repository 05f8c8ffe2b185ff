"""What the TPU kernels share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels.hardware import Hardware

LANES = 128
TABLE_ENTRIES = 192 * 1024  # the page table lives in 1 MiB of scalar memory, beside the kernel's other scalars


class Visits(NamedTuple):
    """The steps of a grid. Each takes one tile of rows for one group, an expert or a sequence, and keeps its rows."""

    group: Int[Array, " visits"]
    tile: Int[Array, " visits"]
    starts: Int[Array, " groups+1"]


def plan_visits(starts: Int[Array, " groups+1"], height: int, tiles: int) -> tuple[Visits, Array]:
    """Also how many are needed. That is at least one, which keeps no row if no group has any."""
    first = starts[:-1] // height
    counts = jnp.where(starts[1:] > starts[:-1], pl.cdiv(starts[1:], height) - first, 0)
    # Masked sums fuse into few operations, which a cumulative sum and gathers would not.
    index, visit = jnp.arange(len(counts)), jnp.arange(tiles + len(counts) - 1)[:, None]
    before = jnp.where(index < index[:, None], counts, 0).sum(axis=1)
    within = (before <= visit) & (visit < before + counts)
    group, tile = (jnp.where(within, value, 0).sum(axis=1) for value in (index, first + visit - before))
    return Visits(group, tile, starts), jnp.maximum(counts.sum(), 1)


def in_hbm(array: Array, hardware: Hardware) -> Array:
    """For an operand of which a kernel reads only a part. If it fits on the chip, XLA would first copy it all there."""
    return array if hardware.interpret else pltpu.with_memory_space_constraint(array, pltpu.HBM)


def precision(x: Array) -> str:
    return "highest" if x.dtype == jnp.float32 else "default"


def dot(x: Array, weight: Array, turned: bool) -> Array:
    """Summed in float32. A `turned` weight is `[in, out]`."""
    contraction = ((1,), (0 if turned else 1,)), ((), ())
    return lax.dot_general(x, weight.astype(x.dtype), contraction, precision(x), jnp.float32)


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def pad_to(x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def heads_abreast(kv_heads: int, head_dim: int) -> int:
    """How many narrow heads share a register's lanes."""
    return max(n for n in range(1, max(1, LANES // head_dim) + 1) if kv_heads % n == 0)


def table_fits(seqs: int, pages: int) -> bool:
    return round_up(seqs, 8) * round_up(pages, LANES) <= TABLE_ENTRIES


def check_table(shape: tuple[int, ...], page_size: int) -> None:
    seqs, pages = shape
    if not table_fits(seqs, pages):
        raise InvalidOption(
            f"page_size={page_size} needs a table of {seqs} x {pages} pages, more than a TPU's scalar memory holds; "
            "leave page_size unset, or lower max_num_seqs or max_model_len"
        )
