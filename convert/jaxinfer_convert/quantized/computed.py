"""Lazy tensors that are computed from others, a block of rows at a time, so that temporaries stay in the cache."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from jaxinfer_convert.tensor import PAD, Box, Reads, Shape, Source, Tensor

_BLOCK = 1 << 18  # elements


@dataclass(frozen=True, eq=False)
class Computed(Tensor):
    shape: Shape
    dtype: np.dtype
    origin: Tensor

    @abstractmethod
    def compute(self, box: Box) -> np.ndarray:
        """`self[box]`, for a box that lies within one matrix."""

    def fill(self, box: Box, out: np.ndarray) -> None:
        *stacks, rows, columns = box
        height = max(16, _BLOCK // max(self.shape[-1], self.origin.shape[-1]))
        for place in np.ndindex(out.shape[:-2]):
            matrix = [slice(part.start + at, part.start + at + 1) for part, at in zip(stacks, place, strict=True)]
            for first in range(rows.start, rows.stop, height):
                block = self.compute((*matrix, slice(first, min(first + height, rows.stop)), columns))
                out[place][first - rows.start :][:height] = block.reshape(block.shape[-2:])

    def reads(self, box: Box) -> Reads:
        """The same rows of `origin`, whole."""
        return self.origin.reads(self.origin.box(box[:-1]))

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.origin.sources


@dataclass(frozen=True, eq=False)
class Constant(Tensor):
    values: np.ndarray

    def __post_init__(self) -> None:
        vars(self).update(shape=self.values.shape, dtype=self.values.dtype)

    def fill(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.values[box]

    def reads(self, box: Box) -> Reads:
        return iter(())

    @property
    def sources(self) -> tuple[Source, ...]:
        return ()


def mapped(origin: Tensor, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike) -> Tensor:
    """`function`, which works element by element, of `origin`."""
    return _Mapped(origin.shape, np.dtype(dtype), origin, function)


def gathered(origin: Tensor, columns: np.ndarray) -> Tensor:
    """These columns, or zeros for `PAD`. With two axes, `columns` has a row for each matrix of a stack."""
    if columns.shape[-1] == origin.shape[-1] and (columns == np.arange(origin.shape[-1])).all():
        return origin
    return _Gathered((*origin.shape[:-1], columns.shape[-1]), origin.dtype, origin, columns)


def regrouped(
    origin: Tensor, before: int, after: int, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike
) -> Tensor:
    """Each run of `before` columns becomes `after`. `function` maps [runs, before] to [runs, after]."""
    shape = (*origin.shape[:-1], -(-origin.shape[-1] // before) * after)
    return _Regrouped(shape, np.dtype(dtype), origin, before, after, function)


def trimmed(origin: Tensor, columns: int) -> Tensor:
    return origin.take(np.arange(columns), len(origin.shape) - 1)


@dataclass(frozen=True, eq=False)
class _Mapped(Computed):
    function: Callable[[np.ndarray], np.ndarray]

    def compute(self, box: Box) -> np.ndarray:
        return self.function(self.origin.read(box))


@dataclass(frozen=True, eq=False)
class _Gathered(Computed):
    columns: np.ndarray

    def compute(self, box: Box) -> np.ndarray:
        wanted = (self.columns if self.columns.ndim == 1 else self.columns[box[0].start])[box[-1]]
        live = wanted[wanted != PAD]
        low, high = (int(live.min()), int(live.max()) + 1) if live.size else (0, 1)
        block = self.origin.read((*box[:-1], slice(low, high)))
        if not np.array_equal(wanted, np.arange(low, high)):
            block = block.take(wanted - low, axis=-1, mode="clip")
            block[..., wanted == PAD] = 0
        return block


@dataclass(frozen=True, eq=False)
class _Regrouped(Computed):
    before: int
    after: int
    function: Callable[[np.ndarray], np.ndarray]

    def compute(self, box: Box) -> np.ndarray:
        first, end = box[-1].start // self.after, -(-box[-1].stop // self.after)
        block = self.origin.read((*box[:-1], slice(first * self.before, end * self.before)))
        if short := -block.shape[-1] % self.before:
            block = np.concatenate([block, np.zeros((*block.shape[:-1], short), block.dtype)], axis=-1)
        result = self.function(block.reshape(-1, self.before)).reshape(*block.shape[:-1], -1)
        return result[..., box[-1].start - first * self.after : box[-1].stop - first * self.after]
