"""What a model folder holds, and how to open its files so that a bad one gets a clear error."""

import json
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Each may instead be cut into shards, which `{name}.index.json` lists."""

SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "*Pooling/config.json",
    "config_sentence_transformers.json",
)
"""Everything but the weights that running a model may need."""

MANIFEST, ORBAX_FOLDER = "jaxinfer.json", "weights"
"""A converted folder has these two in place of weight files."""

FORMAT_VERSION = 1
"""Of a converted folder."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
BASE_LINK = ".base"
"""Only in the folder that `overlay.py` makes for an adapter."""

SMALL_FILES = (*SIDE_FILES, MANIFEST, ADAPTER_CONFIG, *(f"{name}.index.json" for name in WEIGHT_FILES))
"""What is fetched first: enough to check the model, and to know which files hold its weights."""

BUCKETS = ("gs://", "s3://", "az://")


class CheckpointError(ValueError):
    """A model that cannot be found, read or understood."""


def open_file(path: Path) -> BinaryIO:
    """Open for reading, unless the file is absent or is one of the things that people mistake for it."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing; download the model again") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    start = file.read(32)
    file.seek(0)
    if start.startswith(b"version https://git-lfs"):
        file.close()
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    if start.startswith(b"GGUF"):
        file.close()
        raise gguf_error(path)
    return file


def gguf_error(model: str | Path) -> CheckpointError:
    return CheckpointError(f"{model} is in GGUF format, which is not supported; use the model's safetensors release")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    with open_file(Path(path)) as file:
        try:
            value = json.load(file)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {version!r}, and this jaxinfer reads {FORMAT_VERSION}; "
            "upgrade jaxinfer, or convert the model again"
        )
    return manifest


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def inner_path(name: object, source: Path) -> str:
    """Normalise a path that the file `source` gives, which must stay inside the model's folder."""
    if isinstance(name, str) and "\0" not in name:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.parts and not path.is_absolute() and ".." not in path.parts:
            return str(path)
    raise CheckpointError(f"{source} names {name!r}, which is not a path inside the model's folder")


def read_index(path: Path) -> dict[str, str]:
    """Map each tensor's name to the shard that holds it."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{path} has no weight_map; download the model again")
    return {name: inner_path(shard, path) for name, shard in shards.items()}


def adapter_weights(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)


def tower_folder(folder: Path) -> str | None:
    """The subfolder in which a LLaVA-style checkpoint keeps its vision tower, itself laid out as a model."""
    config = folder / "config.json"
    name = read_json(config).get("mm_vision_tower")
    return None if name is None else inner_path(name, config)
