"""All the tensors of a Hugging Face folder, under their PyTorch names."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from jaxinfer_convert.files import WEIGHT_FILES, CheckpointError, gguf_error, read_index
from jaxinfer_convert.safetensors_file import open_safetensors
from jaxinfer_convert.tensor import Source
from jaxinfer_convert.torch_file import open_torch_file

log = logging.getLogger(__name__)


def find_weights(folder: Path) -> Path | None:
    """The weight file to use, or the index of its shards."""
    names = (name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json"))
    return next((folder / name for name in names if (folder / name).exists()), None)


def open_checkpoint(folder: Path) -> dict[str, Source]:
    """Read the headers, and no data. Of a sharded checkpoint, only the files that the index lists are opened."""
    path = find_weights(folder)
    if path is None:
        raise _no_weights(folder)
    if path.suffix != ".json":
        return dict(_open(path))
    index = read_index(path)
    shards = {shard: _open(folder / shard) for shard in sorted(set(index.values()))}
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


def _open(path: Path) -> Mapping[str, Source]:
    return open_safetensors(path) if path.suffix == ".safetensors" else open_torch_file(path)


def _no_weights(folder: Path) -> CheckpointError:
    if any(folder.glob("*.gguf")):
        return gguf_error(folder)
    for name in WEIGHT_FILES:
        if any(folder.glob(name.replace(".", "-*-of-*."))):
            return CheckpointError(f"{folder} has shards but {name}.index.json is missing; download the model again")
    return CheckpointError(f"{folder} has no weights: no {' or '.join(WEIGHT_FILES)}, and no index of shards")
