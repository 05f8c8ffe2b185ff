"""A quantised weight as a device holds it.

A kernel wants every run of neighbouring columns to share one scale. Groups need not lie so: a shard may begin inside
one, and GPTQ scatters them. So each shard's columns are sorted by group and padded to whole runs, and the matmul puts
its input in the same order.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxinfer_convert.quantized.computed import Constant, gathered, mapped, regrouped
from jaxinfer_convert.quantized.lazy import BFLOAT16, BITS, FLOAT32, Kind, Quantized
from jaxinfer_convert.tensor import PAD, Shape, Tensor

RUNS = (128, 64, 32, 16)  # a run of nibbles must fill a TPU's 8 sublanes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """`(code - zero) * scale`, of the shape [..., out, in]. The parts are arrays, or lazy tensors until loaded."""

    codes: Any  # int8 [..., out, in * bits / 8]; of 4-bit codes, a run's first half is in the low nibbles
    scales: Any  # [..., out, runs]
    zeros: Any  # as `scales`, or None
    order: Any  # int32 [..., in], the input that each column multiplies, or `PAD`; None if they are in order
    kind: Kind = field(metadata={"static": True})
    run: int | None = field(metadata={"static": True})  # columns that share a scale; None for a whole row
    turned_rows: int | None = field(default=None, metadata={"static": True})  # see `turn`

    @property
    def planes(self) -> int:
        """Codes in a byte."""
        return 8 // BITS[self.kind]

    @property
    def dtype(self) -> np.dtype:
        return self.codes.dtype

    @property
    def shape(self) -> Shape:
        """The inputs include the padding of runs."""
        *stacks, rows, columns = self.codes.shape
        if self.turned_rows:
            rows, columns = self.turned_rows, rows
        return (*stacks, rows, columns * self.planes)


def pack(weight: Quantized, shards: int) -> Packed:
    """Lay `weight` out so that cutting the last axis of every part into `shards` gives each shard a `Packed`."""
    bits, stacks = BITS[weight.kind], weight.groups.shape[:-1]
    local = weight.shape[-1] // shards
    groups = weight.groups.reshape(-1, local)  # a row for each shard, of each expert if they differ
    counts = [np.unique(row[row != PAD], return_counts=True) for row in groups]
    scale_dtype = BFLOAT16 if weight.scales.dtype == BFLOAT16 else FLOAT32  # a TPU cannot load float16
    run: int | None = None
    if bits == 8 and all(len(ids) <= 1 for ids, _ in counts):
        order, run_groups = np.where(groups == PAD, PAD, np.arange(local)), groups.max(axis=1)
    else:
        runs = {size: max(int((-(-sizes // size)).sum()) for _, sizes in counts) for size in RUNS}
        overhead = scale_dtype.itemsize + (0 if weight.zeros is None else BFLOAT16.itemsize)
        run = min(RUNS, key=lambda size: runs[size] * (size * bits // 8 + overhead))
        order = np.stack([_sort_into_runs(row, run, runs[run]) for row in groups])
        firsts = order[:, ::run]
        run_groups = np.where(firsts == PAD, PAD, np.take_along_axis(groups, firsts, axis=1))

    starts = np.arange(len(order))[:, None] % shards * local
    codes = gathered(weight.codes, np.where(order == PAD, PAD, order + starts).reshape(*stacks, -1))
    if bits == 4 and run:
        codes = regrouped(codes, run, run // 2, pair_nibbles, np.int8)

    def by_run(part: Tensor, dtype: np.dtype) -> Tensor:
        return gathered(
            part if part.dtype == dtype else mapped(part, np.asarray, dtype), run_groups.reshape(*stacks, -1)
        )

    # Padding has the code 0. Unless that means 0, only an order can keep it from meeting an input.
    harmless = (order == PAD) & ((weight.zeros is None) | (np.arange(order.shape[1]) >= local))
    in_order = order.shape[1] >= local and ((order == np.arange(order.shape[1])) | harmless).all()
    orders = np.broadcast_to(order.reshape(*stacks, -1).astype(np.int32), (*weight.shape[:-2], shards * order.shape[1]))
    zeros = weight.zeros and by_run(weight.zeros, BFLOAT16)  # exact for integers up to 256
    return Packed(
        codes, by_run(weight.scales, scale_dtype), zeros, None if in_order else Constant(orders), weight.kind, run
    )


def turn(packed: Packed, row_shards: int, column_shards: int) -> Packed:
    """Swap the last two axes, and pad each shard to whole tiles of a TPU, which would otherwise choose another layout.

    A scale then spreads down sublanes, which costs nothing, rather than along lanes.
    """

    def padded(part: Tensor, axis: int, shards: int, multiple: int) -> Tensor:
        indices = np.arange(part.shape[axis]).reshape(shards, -1)
        indices = np.pad(indices, [(0, 0), (0, -indices.shape[1] % multiple)], constant_values=PAD)
        return part.take(indices.reshape(-1), len(part.shape) + axis)

    def turned(part: Tensor, multiple: int) -> Tensor:
        return padded(padded(part, -2, row_shards, 128), -1, column_shards, multiple).transpose()

    return replace(
        packed,
        codes=turned(packed.codes, 1),
        scales=turned(packed.scales, 8),
        zeros=packed.zeros and turned(packed.zeros, 8),
        turned_rows=packed.shape[-2] // row_shards,
    )


def pair_nibbles(runs: np.ndarray) -> np.ndarray:
    low, high = np.split(runs, 2, axis=1)
    return low & 15 | high << 4


def _sort_into_runs(groups: np.ndarray, run: int, runs: int) -> np.ndarray:
    """The columns in order of their group, with each group padded to whole runs."""
    columns = np.argsort(groups, kind="stable")[(groups == PAD).sum() :]
    sizes = np.unique(groups[columns], return_counts=True)[1]
    gaps = -sizes % run
    order = np.full(runs * run, PAD)
    order[np.arange(len(columns)) + np.repeat(np.cumsum(gaps) - gaps, sizes)] = columns
    return order
