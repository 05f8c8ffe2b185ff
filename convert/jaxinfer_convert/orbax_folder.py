"""A converted folder: the canonical tree as one Orbax checkpoint, beside a manifest, the config and the tokenizer.

Orbax keeps each tensor as a Zarr array cut into chunks. Reading goes straight to those through TensorStore, Orbax's
own storage layer, so that a device's slice costs only the chunks that it touches.

A quantised weight is a subtree of `codes`, `scales`, `groups` and perhaps `zeros`, which mean what they do in
`Quantized`. Codes of 4 bits are stored two a byte, the first in the low half, and integer ones with 8 added.
"""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from jaxinfer_convert.files import (
    FORMAT_VERSION,
    MANIFEST,
    ORBAX_FOLDER,
    CheckpointError,
    inner_path,
    read_json,
    read_manifest,
)
from jaxinfer_convert.quantized.bits import fields, nibbles
from jaxinfer_convert.quantized.computed import Constant
from jaxinfer_convert.quantized.lazy import BITS, FLOAT32, Kind, Quantized, QuantizedSource, as_quantized
from jaxinfer_convert.tensor import Box, Source, Tensor

_CHUNK_BYTES = 4 << 20
_CACHE_BYTES = 128 << 20  # packing and rounding read a few rows at a time, and must not fetch a chunk for each
_OFFSETS = {"int4": 8, "fp4": 0}


@dataclass(frozen=True, eq=False)
class _Chunked(Source):
    store: ts.TensorStore
    folder: Path
    origins: tuple[str, ...]

    @property
    def paths(self) -> tuple[str, ...]:
        return self.origins

    def fill(self, box: Box, out: np.ndarray) -> None:
        part = self.store[box]
        try:
            if out.dtype == self.dtype:
                ts.array(out, copy=False, write=True).write(part[ts.d[:].translate_to[0]]).result()
            else:
                out[...] = part.read().result()
        except ValueError:
            raise _damaged(self.folder, self.name) from None


def open_converted(folder: Path) -> dict[str, Source]:
    tensors = read_manifest(folder).get("tensors")
    if not isinstance(tensors, dict) or not all(map(_is_entry, tensors.values())):
        raise CheckpointError(f"{folder / MANIFEST} does not list the tensors; convert the model again")
    arrays = _Arrays(folder)
    sources: dict[str, Source] = {}
    for name, entry in tensors.items():
        paths = tuple(map(str, entry["paths"]))
        if "kind" in entry:
            parts = ("codes", "scales", "groups", *(["zeros"] if entry.get("zeros") else []))
            stored = [arrays.open(f"{name}.{part}", paths) for part in parts]
            sources[name] = _quantized(folder, name, entry["kind"], *stored)
        else:
            sources[name] = arrays.open(name, paths)
    return sources


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and type(entry.get("paths")) is list and entry.get("kind", "int8") in tuple(BITS)


def _quantized(
    folder: Path, name: str, kind: Kind, codes: Tensor, scales: Tensor, groups: Tensor, zeros: Tensor | None = None
) -> Source:
    shape, numbers = (*scales.shape[:-1], groups.shape[-1]), groups.read()
    if codes.shape != (*shape[:-1], -(-shape[-1] * BITS[kind] // 8)) or numbers.max() >= scales.shape[-1]:
        raise _damaged(folder, name)
    if kind in _OFFSETS:
        codes = fields(codes, 4, shape[-1], _OFFSETS[kind])
    weight = Quantized(shape, FLOAT32, codes, kind, codes, scales, zeros, numbers)
    return QuantizedSource(shape, FLOAT32, name, weight, modules=scales.paths)


class _Arrays:
    """Conversion writes a folder for each array. A tree that Orbax saved with its defaults is one OCDBT database."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._root = folder, folder.absolute() / ORBAX_FOLDER
        metadata = self._root / "_METADATA"
        self._layout = read_json(metadata) if metadata.exists() else {}
        self._context = ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

    def open(self, name: str, paths: tuple[str, ...]) -> Source:
        files = {"driver": "file", "path": f"{self._root}/"}
        spec = {
            "driver": "zarr3" if self._layout.get("use_zarr3") else "zarr",
            "kvstore": {"driver": "ocdbt", "base": files} if self._layout.get("use_ocdbt") else files,
            "path": inner_path(name, self._folder / MANIFEST),
            "fill_missing_data_reads": False,  # or a chunk that is missing would read as zeros
            "recheck_cached_data": False,
        }
        try:
            store = ts.open(spec, read=True, context=self._context).result()
        except ValueError:
            raise _damaged(self._folder, name) from None
        return _Chunked(store.shape, store.dtype.numpy_dtype, name, store, self._folder, paths)


def _damaged(folder: Path, name: str) -> CheckpointError:
    return CheckpointError(f"the tensor {name} in {folder} is missing or truncated; copy or convert the model again")


def stored_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What `write_converted` writes, by dotted name."""
    arrays: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if (weight := as_quantized(tensor)) is None:
            arrays[name] = tensor
            continue
        codes = nibbles(weight.codes, _OFFSETS[weight.kind]) if weight.kind in _OFFSETS else weight.codes
        parts = {"codes": codes, "scales": weight.scales, "groups": Constant(weight.groups), "zeros": weight.zeros}
        arrays |= {f"{name}.{key}": part for key, part in parts.items() if part}
    return arrays


def write_converted(
    folder: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, object], on_written: Callable[[], object]
) -> None:
    """Write the weights, holding one array in memory at a time, and the manifest, which `notes` join."""
    import orbax.checkpoint as ocp  # slow to import, and reading does not need it

    logging.getLogger("absl").addFilter(_is_news)

    class Streaming(ocp.type_handlers.NumpyHandler):
        """Orbax hands over all leaves at once. To whoever restores them, they are ordinary NumPy arrays."""

        async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
            for leaf, info in zip(values, infos, strict=True):
                shape = leaf.tensor.shape
                by_expert = len(shape) == 3 and math.prod(shape) * leaf.tensor.dtype.itemsize > _CHUNK_BYTES
                chunked = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) if by_expert else ())]
                for write in await super().serialize([leaf.tensor.read()], [info], chunked):
                    write.result()
                on_written()
            return []

        def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
            return [(0, 0)] * len(values)

    tree: dict[str, Any] = {}
    for name, tensor in stored_arrays(tensors).items():
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = _Leaf(tensor)
    registry = ocp.type_handlers.create_type_handler_registry((_Leaf, Streaming(deepcopy_host_arrays=False)))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False, type_handler_registry=registry)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder.absolute() / ORBAX_FOLDER, tree)
    except ValueError as error:  # as which TensorStore reports a full disk
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise
    entries = {name: _entry(tensor) for name, tensor in tensors.items()}
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **notes, "tensors": entries}) + "\n")


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns that the checkpoint has no JAX arrays and no OCDBT files, both of which are intended."""
    return not any(text in str(record.msg) for text in ("No jax.Array in", "Skipping merge of OCDBT"))


def _entry(tensor: Tensor) -> dict[str, object]:
    weight = as_quantized(tensor)
    return {"paths": tensor.paths, **({"kind": weight.kind, "zeros": weight.zeros is not None} if weight else {})}


@dataclass(frozen=True)
class _Leaf:
    tensor: Tensor
