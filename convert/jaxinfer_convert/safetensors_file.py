"""Safetensors files: reading a header, and writing a checkpoint.

The `safetensors` library keeps a whole file mapped, so every page that it has read counts as the process's memory,
and its NumPy reader lacks the 8-bit floats. The format is only a length, a JSON header and the data.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxinfer_convert.files import WEIGHT_FILES, CheckpointError, open_file
from jaxinfer_convert.ranged import Ranged, RemoteFile
from jaxinfer_convert.stored import Stored, row_major
from jaxinfer_convert.tensor import Shape, Tensor

SHARD_BYTES = 5 * 10**9  # only a single tensor that is larger makes a larger file
_WRITE_BYTES = 64 << 20  # held in memory at a time, unless one row or expert is more
_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U32": np.uint32,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


class _Entry(NamedTuple):
    shape: Shape
    dtype: np.dtype
    offset: int  # bytes, from the start of the file


def open_safetensors(path: Path) -> dict[str, Stored]:
    with open_file(path) as file:

        def read(start: int, stop: int) -> bytes:
            file.seek(start)
            return file.read(stop - start)

        entries = _read_header(str(path), os.fstat(file.fileno()).st_size, read)
    return {
        name: Stored(shape, dtype, name, path, at, row_major(shape)) for name, (shape, dtype, at) in entries.items()
    }


def open_remote_safetensors(file: RemoteFile) -> dict[str, Ranged]:
    entries = _read_header(str(file), file.size, lambda start, stop: bytes(file.read(start, stop)))
    return {name: Ranged(shape, dtype, name, file, at) for name, (shape, dtype, at) in entries.items()}


def write_safetensors(folder: Path, tensors: Mapping[str, Tensor], on_written: Callable[[], object]) -> None:
    """As one file, or as shards with an index."""
    shards: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return _write_file(folder / WEIGHT_FILES[0], tensors, on_written)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / file, shard, on_written)
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": weight_map}
    (folder / f"{WEIGHT_FILES[0]}.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_file(path: Path, tensors: Mapping[str, Tensor], on_written: Callable[[], object]) -> None:
    codes = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
    in_order = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in in_order:
        span = [start, start + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        start += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in in_order:
            for rows in _runs_of_rows(tensor):
                file.write(tensor.read(rows).reshape(-1).view(np.uint8).data)
            on_written()


def _runs_of_rows(tensor: Tensor) -> list[tuple[slice, ...]]:
    if tensor.nbytes <= _WRITE_BYTES:
        return [()]
    rows = max(1, _WRITE_BYTES * tensor.shape[0] // tensor.nbytes)
    return [(slice(first, first + rows),) for first in range(0, tensor.shape[0], rows)]


def _read_header(path: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, _Entry]:
    length = int.from_bytes(read(0, min(8, size)), "little")
    if length > _MAX_HEADER:
        raise CheckpointError(f"{path} is not a safetensors file; download it again")
    if size < 8 + length:
        raise CheckpointError(f"{path} is truncated: its {size} bytes end inside the header; download it again")
    text = read(8, 8 + length)
    try:
        entries = json.loads(text).items()
        tensors = {name: _entry(path, name, entry, 8 + length) for name, entry in entries if name != "__metadata__"}
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} has a damaged safetensors header; download it again") from None
    end = max((each.offset + math.prod(each.shape) * each.dtype.itemsize for each in tensors.values()), default=0)
    if size < end:
        raise CheckpointError(f"{path} is truncated: it has {size} of {end} bytes; download it again")
    return tensors


def _entry(path: str, name: str, entry: dict[str, Any], data_start: int) -> _Entry:
    if entry["dtype"] not in _DTYPES:
        raise CheckpointError(f"{name} in {path} has the type {entry['dtype']!r}, which is not supported")
    dtype, shape, (start, stop) = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"]), entry["data_offsets"]
    if any(type(n) is not int or n < 0 for n in (*shape, start)) or stop - start != math.prod(shape) * dtype.itemsize:
        raise CheckpointError(f"{path} has a damaged safetensors header at {name}; download it again")
    return _Entry(shape, dtype, data_start + start)
