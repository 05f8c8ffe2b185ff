"""A converted folder: the canonical tree as one Orbax checkpoint, beside a manifest, the config and the tokenizer.

Orbax keeps each tensor as a Zarr array cut into chunks. Reading goes straight to those through TensorStore, Orbax's
own storage layer, so that a device's slice costs only the chunks that it touches.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from jaxinfer_convert.files import MANIFEST, ORBAX_FOLDER, CheckpointError, inner_path, read_json
from jaxinfer_convert.tensor import Box, Source, Tensor

FORMAT_VERSION = 1
_CHUNK_BYTES = 4 << 20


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
    manifest = read_json(folder / MANIFEST)
    version, tensors = manifest.get("format_version"), manifest.get("tensors")
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {version!r}, and this jaxinfer reads {FORMAT_VERSION}; "
            "upgrade jaxinfer, or convert the model again"
        )
    if not isinstance(tensors, dict) or any(type(paths) is not list for paths in tensors.values()):
        raise CheckpointError(f"{folder / MANIFEST} does not list the tensors; convert the model again")
    return {name: _open(folder, name, tuple(map(str, paths))) for name, paths in tensors.items()}


def _open(folder: Path, name: str, paths: tuple[str, ...]) -> Source:
    place = folder.absolute() / ORBAX_FOLDER / inner_path(name, folder / MANIFEST)
    # By default a chunk that is missing would read as zeros.
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(place)}, "fill_missing_data_reads": False}
    try:
        store = ts.open(spec, read=True).result()
    except ValueError:
        raise _damaged(folder, name) from None
    return _Chunked(store.shape, store.dtype.numpy_dtype, name, store, folder, paths)


def _damaged(folder: Path, name: str) -> CheckpointError:
    return CheckpointError(f"the tensor {name} in {folder} is missing or truncated; copy or convert the model again")


def write_converted(folder: Path, tensors: Mapping[str, Tensor], on_written: Callable[[], object]) -> None:
    """Write the weights and the manifest, holding one tensor in memory at a time."""
    import orbax.checkpoint as ocp  # slow to import, and reading does not need it

    class Streaming(ocp.type_handlers.NumpyHandler):
        """Orbax hands over all leaves at once. To whoever restores them, they are ordinary NumPy arrays."""

        async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
            for leaf, info in zip(values, infos, strict=True):
                chunked = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)]
                for write in await super().serialize([leaf.tensor.read()], [info], chunked):
                    write.result()
                on_written()
            return []

        def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
            return [(0, 0)] * len(values)

    tree: dict[str, Any] = {}
    for name, tensor in tensors.items():
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = _Leaf(tensor)
    registry = ocp.type_handlers.create_type_handler_registry((_Leaf, Streaming(deepcopy_host_arrays=False)))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False, type_handler_registry=registry)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder.absolute() / ORBAX_FOLDER, tree)
    paths = {name: tensor.paths for name, tensor in tensors.items()}
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "tensors": paths}) + "\n")


@dataclass(frozen=True)
class _Leaf:
    tensor: Tensor
