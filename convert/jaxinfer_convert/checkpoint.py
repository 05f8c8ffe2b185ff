"""All the tensors of a Hugging Face folder, under their PyTorch names."""

import logging
from collections.abc import Container, Mapping
from functools import cache
from pathlib import Path

from jaxinfer_convert.files import WEIGHT_FILES, CheckpointError, gguf_error, read_index
from jaxinfer_convert.safetensors_file import open_safetensors
from jaxinfer_convert.tensor import Source
from jaxinfer_convert.torch_file import open_torch_file

log = logging.getLogger(__name__)

Headers = Mapping[Path, Mapping[str, Source]]
"""The tensors of files that are read in place, by the path that each file would have if it were downloaded."""


def find_weights(folder: Path, in_place: Container[Path] = ()) -> Path | None:
    """The weight file to use, or the index of its shards."""
    paths = (folder / (name + suffix) for name in WEIGHT_FILES for suffix in ("", ".index.json"))
    return next((path for path in paths if path in in_place or path.exists()), None)


def open_checkpoint(folder: Path, in_place: Headers | None = None) -> dict[str, Source]:
    """Read the headers, and no data. Of a sharded checkpoint, only the files that the index lists are opened."""
    in_place = in_place or {}
    path = find_weights(folder, in_place)
    if path is None:
        raise _no_weights(folder)
    if path.suffix != ".json":
        return dict(_open(path, in_place))
    index = read_index(path)
    shards = {shard: _open(folder / shard, in_place) for shard in sorted(set(index.values()))}
    for name, shard in index.items():
        if name not in shards[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name}, which {path.name} places there; download both again")
    if unlisted := [name for tensors in shards.values() for name in tensors if name not in index]:
        _warn_once(f"{path} omits {len(unlisted)} of its shards' tensors, such as {unlisted[0]}; they are not read.")
    return {name: shards[shard][name] for name, shard in index.items()}


@cache
def _warn_once(warning: str) -> None:
    """A start opens a checkpoint several times."""
    log.warning(warning)


def _open(path: Path, in_place: Headers) -> Mapping[str, Source]:
    if path in in_place:
        return in_place[path]
    return open_safetensors(path) if path.suffix == ".safetensors" else open_torch_file(path)


def _no_weights(folder: Path) -> CheckpointError:
    if any(folder.glob("*.gguf")):
        return gguf_error(folder)
    for name in WEIGHT_FILES:
        if any(folder.glob(name.replace(".", "-*-of-*."))):
            return CheckpointError(f"{folder} has shards but {name}.index.json is missing; download the model again")
    return CheckpointError(f"{folder} has no weights: no {' or '.join(WEIGHT_FILES)}, and no index of shards")
