"""Lazy tensors. Rearranging one reads nothing, and reading a slice of the result reads only what that slice needs.

A tensor is a small expression tree. Its leaves, the `sources`, are tensors as a checkpoint names and stores them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""One slice an axis, each with a start and a stop and no step."""

Reads = Iterator[tuple["Source", Box]]

FLOATS = ("bfloat16", "float16", "float32", "float64")

PAD = -1
"""The index for which `Tensor.take` gives zeros."""


class Tensor(ABC):
    shape: Shape
    dtype: np.dtype

    @abstractmethod
    def fill(self, box: Box, out: np.ndarray) -> None:
        """Write `self[box]` into `out`, which is not empty and may be any view, of any type."""

    @abstractmethod
    def reads(self, box: Box) -> Reads:
        """Parts of stored tensors that together hold all that `fill` would read for `box`."""

    @property
    @abstractmethod
    def sources(self) -> tuple["Source", ...]: ...

    @property
    def paths(self) -> tuple[str, ...]:
        """The dotted PyTorch paths of the modules that this tensor is made from."""
        return tuple(dict.fromkeys(path for source in self.sources for path in source.paths))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, index: Sequence[slice] = (), dtype: DTypeLike | None = None) -> np.ndarray:
        """`self[index]` in a fresh array. Axes that `index` leaves out are read whole."""
        box = self.box(index)
        shape = tuple(max(part.stop - part.start, 0) for part in box)
        out = _aligned(shape, np.dtype(self.dtype if dtype is None else dtype))
        if out.size:
            self.fill(box, out)
        return out

    def box(self, index: Sequence[slice]) -> Box:
        padded = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        ranges = [range(size)[part] for size, part in zip(self.shape, padded, strict=True)]
        if any(part.step != 1 for part in ranges):
            raise IndexError(f"slices with a step cannot be read: {index}")
        return tuple(slice(part.start, part.stop) for part in ranges)

    def take(self, indices: np.ndarray, axis: int) -> "Tensor":
        """As `np.take`, with zeros wherever the index is `PAD`."""
        if np.array_equal(indices, np.arange(self.shape[axis])):
            return self
        return Taken(_with(self.shape, axis, len(indices)), self.dtype, self, indices, axis)

    def transpose(self) -> "Tensor":
        """Swap the last two axes."""
        return Transposed((*self.shape[:-2], self.shape[-1], self.shape[-2]), self.dtype, self)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Concatenated(shape, _common_dtype(parts), tuple(parts), axis)


def stack(parts: Sequence[Tensor]) -> Tensor:
    return Stacked((len(parts), *parts[0].shape), _common_dtype(parts), tuple(parts))


@dataclass(frozen=True, eq=False)
class Source(Tensor):
    """A tensor under its name in a checkpoint. Each file format subclasses this; by itself it has no contents."""

    shape: Shape
    dtype: np.dtype
    name: str

    def fill(self, box: Box, out: np.ndarray) -> None:
        raise RuntimeError(f"{self.name} has a shape but no file to read")

    def reads(self, box: Box) -> Reads:
        yield self, box

    @property
    def sources(self) -> tuple["Source", ...]:
        return (self,)

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.name.removesuffix(".weight"),)


@dataclass(frozen=True, eq=False)
class Taken(Tensor):
    shape: Shape
    dtype: np.dtype
    whole: Tensor
    indices: np.ndarray
    axis: int

    def fill(self, box: Box, out: np.ndarray) -> None:
        wanted = self.indices[box[self.axis]]
        live = np.flatnonzero(wanted != PAD)
        rows = np.moveaxis(out, self.axis, 0)
        rows[wanted == PAD] = 0
        if not live.size:
            return
        low, high = int(wanted[live].min()), int(wanted[live].max()) + 1
        span = _with(box, self.axis, slice(low, high))
        if np.array_equal(wanted[: live.size], np.arange(low, high)):  # one run, then padding: no copy is needed
            self.whole.fill(span, np.moveaxis(rows[: live.size], 0, self.axis))
        else:
            rows[live] = np.moveaxis(self.whole.read(span, out.dtype), self.axis, 0)[wanted[live] - low]

    def reads(self, box: Box) -> Reads:
        wanted = self.indices[box[self.axis]]
        if (live := wanted[wanted != PAD]).size:
            yield from self.whole.reads(_with(box, self.axis, slice(int(live.min()), int(live.max()) + 1)))

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.whole.sources


@dataclass(frozen=True, eq=False)
class Transposed(Tensor):
    shape: Shape
    dtype: np.dtype
    whole: Tensor

    def fill(self, box: Box, out: np.ndarray) -> None:
        self.whole.fill((*box[:-2], box[-1], box[-2]), out.swapaxes(-1, -2))

    def reads(self, box: Box) -> Reads:
        return self.whole.reads((*box[:-2], box[-1], box[-2]))

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.whole.sources


@dataclass(frozen=True, eq=False)
class Concatenated(Tensor):
    shape: Shape
    dtype: np.dtype
    parts: tuple[Tensor, ...]
    axis: int

    def fill(self, box: Box, out: np.ndarray) -> None:
        for part, own, place in self._overlaps(box):
            part.fill(own, out[place])

    def reads(self, box: Box) -> Reads:
        for part, own, _ in self._overlaps(box):
            yield from part.reads(own)

    def _overlaps(self, box: Box) -> Iterator[tuple[Tensor, Box, Box]]:
        """Each part that `box` meets, with where they meet in the part and in `self[box]`."""
        wanted, offset = box[self.axis], 0
        for part in self.parts:
            low, high = max(wanted.start, offset), min(wanted.stop, offset + part.shape[self.axis])
            if low < high:
                place = (*[slice(None)] * self.axis, slice(low - wanted.start, high - wanted.start))
                yield part, _with(box, self.axis, slice(low - offset, high - offset)), place
            offset += part.shape[self.axis]

    @property
    def sources(self) -> tuple[Source, ...]:
        return _sources(self.parts)


@dataclass(frozen=True, eq=False)
class Stacked(Tensor):
    shape: Shape
    dtype: np.dtype
    parts: tuple[Tensor, ...]

    def fill(self, box: Box, out: np.ndarray) -> None:
        for part, place in zip(self.parts[box[0]], out, strict=True):
            part.fill(box[1:], place)

    def reads(self, box: Box) -> Reads:
        for part in self.parts[box[0]]:
            yield from part.reads(box[1:])

    @property
    def sources(self) -> tuple[Source, ...]:
        return _sources(self.parts)


def _with(values: tuple, axis: int, value: object) -> tuple:
    return (*values[:axis], value, *values[axis + 1 :])


def _sources(parts: Sequence[Tensor]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for part in parts for source in part.sources))


def _common_dtype(parts: Sequence[Tensor]) -> np.dtype:
    return parts[0].dtype if all(part.dtype == parts[0].dtype for part in parts) else np.dtype(np.float32)


def _aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX's CPU back end can adopt without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
