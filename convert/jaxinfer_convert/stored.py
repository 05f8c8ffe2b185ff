"""A tensor whose elements lie uncompressed in a file, as in both safetensors and PyTorch archives."""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxinfer_convert.files import CheckpointError, open_file
from jaxinfer_convert.tensor import Box, Shape, Source

_WINDOW = 32 << 20  # bytes mapped at once; mapped pages count as the process's memory until they are unmapped


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from an array's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True, eq=False)
class Stored(Source):
    path: Path
    offset: int  # bytes
    strides: Shape  # elements

    def fill(self, box: Box, out: np.ndarray) -> None:
        first = sum(part.start * stride for part, stride in zip(box, self.strides, strict=True))
        with open_file(self.path) as file:
            if os.fstat(file.fileno()).st_size < self.offset + extent(self.shape, self.strides) * self.dtype.itemsize:
                raise CheckpointError(f"{self.path} is truncated: it ends inside {self.name}; download it again")
            self._copy(file, first, out)

    def _copy(self, file: BinaryIO, first: int, out: np.ndarray) -> None:
        """Copy the block of `out`'s shape that starts at element `first`."""
        start = self.offset + first * self.dtype.itemsize
        size = extent(out.shape, self.strides) * self.dtype.itemsize
        axes = [axis for axis, length in enumerate(out.shape) if length > 1]
        unbroken = all(self.strides[axis] == row_major(out.shape)[axis] for axis in axes)
        if unbroken and out.flags.c_contiguous and out.dtype == self.dtype:
            file.seek(start)
            file.readinto(out.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        elif size > _WINDOW:
            axis = max(axes, key=lambda axis: self.strides[axis])
            head, tail = np.array_split(out, 2, axis)
            self._copy(file, first, head)
            self._copy(file, first + head.shape[axis] * self.strides[axis], tail)
        else:
            skip = start % mmap.ALLOCATIONGRANULARITY
            strides = [stride * self.dtype.itemsize for stride in self.strides]
            with mmap.mmap(file.fileno(), skip + size, offset=start - skip, access=mmap.ACCESS_READ) as window:
                out[...] = np.ndarray(out.shape, self.dtype, window, skip, strides)
