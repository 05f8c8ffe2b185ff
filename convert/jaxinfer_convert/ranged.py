"""Tensors that are read where they lie, in a bucket or on the hub, by ranges of bytes.

A request takes long to start, and a weight is built from many small reads. So a `Prefetch` works out beforehand which
bytes those reads will touch, and fetches them in a few large requests at once. It only saves time: a read of bytes that
are not held makes a request of its own.
"""

import logging
import mmap
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinfer_convert.files import CheckpointError
from jaxinfer_convert.remote import Remote
from jaxinfer_convert.stored import extent, row_major
from jaxinfer_convert.tensor import Box, Source, Tensor

log = logging.getLogger(__name__)

REQUESTS = 8  # at once
REQUEST_BYTES = 4 << 20  # an HTTP client holds two copies of a reply, and malloc keeps that room for each thread
GAP_BYTES = 64 << 10  # ranges that lie closer are fetched as one, with what is between them
RETRY_SECONDS = (1, 2, 4, 8)  # the pause after each failure but the last


class Range(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class RemoteFile:
    def __init__(self, remote: Remote, name: str, size: int, model: str) -> None:
        self._remote, self._name, self.size, self._model = remote, name, size, model
        self.held: dict[Prefetch, list[tuple[Range, memoryview]]] = {}

    def __str__(self) -> str:
        return f"{self._model.rstrip('/')}/{self._name}"

    def read(self, start: int, stop: int) -> bytes | memoryview:
        for ranges in list(self.held.values()):  # a copy, since other threads add and remove theirs
            for held, data in ranges:
                if held.start <= start and stop <= held.stop:
                    return data[start - held.start : stop - held.start]
        return self.request(start, stop) if start < stop else b""

    def request(self, start: int, stop: int) -> bytes:
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                data = self._remote.read(self._name, start, stop)
                if len(data) == stop - start:
                    return data
                cause = f"{len(data)} bytes arrived of the {stop - start} asked for"
            except Exception as error:  # each store's driver has errors of its own
                cause = " ".join(str(error).split()) or type(error).__name__
            if (pause := next(pauses, None)) is None:
                tries = len(RETRY_SECONDS) + 1
                raise CheckpointError(f"{self} could not be read in {tries} tries: {cause}; run the command again")
            log.warning("A read of %s failed, and is tried again in %g s: %s", self, pause, cause)
            time.sleep(pause)


@dataclass(frozen=True, eq=False)
class Ranged(Source):
    """A tensor that lies row by row in a remote file."""

    file: RemoteFile
    offset: int  # bytes

    def fill(self, box: Box, out: np.ndarray) -> None:
        strides = [stride * self.dtype.itemsize for stride in row_major(self.shape)]
        for place, run in self.runs(box):
            block = out[place] if place else out  # a scalar's `out[()]` would be a copy
            block[...] = np.ndarray(block.shape, self.dtype, self.file.read(*run), 0, strides[len(place) :])

    def runs(self, box: Box) -> Iterator[tuple[tuple[int, ...], Range]]:
        """The ranges that hold `self[box]`, each with the index of its part along the first axes of the result."""
        strides, lengths = row_major(self.shape), tuple(part.stop - part.start for part in box)
        size = self.dtype.itemsize

        def gap_after(axis: int) -> int:
            return size * (strides[axis] - extent(lengths[axis + 1 :], strides[axis + 1 :]))

        cut = max((axis + 1 for axis in range(len(box)) if gap_after(axis) > GAP_BYTES), default=0)
        first = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
        run_bytes = size * extent(lengths[cut:], strides[cut:])
        for place in np.ndindex(lengths[:cut]):
            start = self.offset + size * (first + sum(at * stride for at, stride in zip(place, strides, strict=False)))
            yield place, Range(start, start + run_bytes)


class Prefetch:
    """The remote bytes behind some slices of some tensors, each byte once. Tensors on this machine have none."""

    def __init__(self, slices: Iterable[tuple[Tensor, Box]]) -> None:
        wanted: dict[RemoteFile, list[Range]] = defaultdict(list)
        for tensor, box in slices:
            for source, part in tensor.reads(box):
                if isinstance(source, Ranged):
                    wanted[source.file] += [run for _, run in source.runs(part) if run.size]
        self._ranges = {file: _merged(ranges) for file, ranges in wanted.items()}
        self.size = sum(each.size for ranges in self._ranges.values() for each in ranges)

    @contextmanager
    def held(self, requests: Executor) -> Iterator[None]:
        try:
            self._download(requests)
            yield
        finally:
            for file in self._ranges:
                file.held.pop(self, None)

    def _download(self, requests: Executor) -> None:
        def download(file: RemoteFile, start: int, room: memoryview) -> None:
            room[:] = file.request(start, start + len(room))

        # Unlike memory from malloc, a mapping goes back to the system as soon as it is dropped.
        free = memoryview(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE) if self.size else b"")
        rooms: dict[RemoteFile, list[tuple[Range, memoryview]]] = defaultdict(list)
        downloads = []
        for file, ranges in self._ranges.items():
            for each in ranges:
                room, free = free[: each.size], free[each.size :]
                rooms[file].append((each, room))
                for at in range(0, each.size, REQUEST_BYTES):
                    downloads.append(requests.submit(download, file, each.start + at, room[at : at + REQUEST_BYTES]))
        for pending in downloads:
            pending.result()
        for file, filled in rooms.items():
            file.held[self] = filled


def _merged(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for each in sorted(ranges):
        if merged and each.start <= merged[-1].stop + GAP_BYTES:
            merged[-1] = Range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged
