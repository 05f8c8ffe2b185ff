"""The tensors of a `torch.save` file, without torch.

The file is an uncompressed zip archive. `data.pkl` describes each tensor as a view of a storage, and `data/{key}`
holds that storage's bytes.
"""

import os
import struct
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from jaxinfer_convert.files import CheckpointError, open_file
from jaxinfer_convert.stored import Stored, extent
from jaxinfer_convert.tensor import Shape
from jaxinfer_convert.unpickle import UnsupportedFile, unpickle

_TYPES = {
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
    "torch.storage.UntypedStorage": np.uint8,
    "torch.float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "torch.float8_e5m2": ml_dtypes.float8_e5m2,
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a signature, then the lengths of the name and of the extra field
_DAMAGE = (ValueError, LookupError, TypeError, OverflowError, OSError, RuntimeError, struct.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class _Storage:
    dtype: np.dtype
    start: int  # bytes, in the file
    size: int


@dataclass(frozen=True)
class _View:
    dtype: np.dtype
    start: int
    shape: Shape
    strides: Shape


def open_torch_file(path: Path) -> dict[str, Stored]:
    with open_file(path) as file:
        if file.read(1) == b"\x80":
            raise CheckpointError(f"{path} is a bare pickle, as PyTorch wrote before 1.6; save it again as safetensors")
        try:
            state = _read_archive(file)
        except UnsupportedFile as error:
            raise CheckpointError(f"{path} is not plain tensors, so it is not loaded: {error}") from None
        except _DAMAGE:
            raise CheckpointError(f"{path} is truncated, or is not a PyTorch file; download it again") from None
    if type(state) is not dict or any(type(view) is not _View for view in state.values()):
        raise CheckpointError(f"{path} is not a dictionary of tensors; save the model's state_dict() alone")
    return {name: Stored(view.shape, view.dtype, name, path, view.start, view.strides) for name, view in state.items()}


def _read_archive(file: BinaryIO) -> Any:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate(name: str) -> tuple[int, int]:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedFile("it has been compressed")
        file.seek(entry.header_offset)
        signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start = file.tell() + sum(lengths)
        if signature != b"PK\3\4" or start + entry.file_size > os.fstat(file.fileno()).st_size:
            raise ValueError(name)
        return start, entry.file_size

    def read(name: str) -> bytes:
        start, size = locate(name)
        file.seek(start)
        return file.read(size)

    def storage(reference: Any) -> _Storage:
        _, dtype, key, _, _ = reference
        return _Storage(dtype, *locate("data/" + key))

    if "byteorder" in entries and read("byteorder") != b"little":
        raise UnsupportedFile("it is big-endian")
    allowed = {
        **{name: np.dtype(dtype) for name, dtype in _TYPES.items()},
        "collections.OrderedDict": lambda: {},  # noqa: PIE807  (`dict` would take arguments, and hash them)
        "torch._utils._rebuild_tensor_v2": partial(_view, typed=True),
        "torch._utils._rebuild_tensor_v3": partial(_view, typed=False),
        "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
    }
    return unpickle(read("data.pkl"), allowed, storage)


def _view(storage: Any, first: Any, shape: Any, strides: Any, *rest: Any, typed: bool) -> _View:
    """After `strides` come `requires_grad`, the hooks, and then the type if the storage has none."""
    if type(storage) is not _Storage or type(shape) is not tuple or type(strides) is not tuple or len(shape) > 8:
        raise TypeError("not a tensor")
    dtype = storage.dtype if typed else rest[2]
    if not isinstance(dtype, np.dtype) or any(type(n) is not int or n < 0 for n in (first, *shape, *strides)):
        raise TypeError("not a tensor")
    if len(shape) != len(strides) or (first + extent(shape, strides)) * dtype.itemsize > storage.size:
        raise ValueError("a tensor reaches outside its storage")
    return _View(dtype, storage.start + first * dtype.itemsize, shape, strides)
