"""From what the user typed to a folder on this machine."""

import glob
import logging
import os
import warnings
from contextlib import nullcontext
from pathlib import Path

from jaxinfer_convert.files import (
    MANIFEST,
    ORBAX_FOLDER,
    SIDE_FILES,
    WEIGHT_FILES,
    CheckpointError,
    gguf_error,
    open_file,
    read_index,
    tower_folder,
)

_SMALL_FILES = (*SIDE_FILES, MANIFEST, *(f"{name}.index.json" for name in WEIGHT_FILES))


def resolve(model: str | os.PathLike[str], progress: bool = False, weights: bool = True) -> Path:
    """The folder of a model, given as a folder or as a hub id. With `weights=False` none are downloaded."""
    name = os.fspath(model)
    if not name:
        raise CheckpointError("the model's name is empty; give a folder or a hub id such as owner/name")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        _require_config(path, name)
        return path
    if name.lower().endswith(".gguf"):
        raise gguf_error(name)
    if os.path.exists(path):
        open_file(path).close()
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the weights")
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")
    return _download_model(name, progress, weights)


def _require_config(folder: Path, model: str) -> None:
    if (folder / "config.json").exists():
        return
    if any(folder.glob("*.gguf")) or model.lower().endswith("gguf"):
        raise gguf_error(model)
    raise CheckpointError(f"{model} has no config.json, so it is not a Hugging Face or a converted model")


def _download_model(repo: str, progress: bool, weights: bool) -> Path:
    """Repositories often hold the same weights in several formats, so the small files decide what else to fetch."""
    folder = _download(repo, None, list(_SMALL_FILES), progress=False)
    _require_config(folder, repo)
    commit = folder.name  # every later request sees the same revision
    prefixes = [""]
    if tower := tower_folder(folder):
        prefixes.append(f"{tower}/")
        _download(repo, commit, [f"{glob.escape(tower)}/{name}" for name in _SMALL_FILES], progress=False)
    if not weights:
        return folder
    if (folder / MANIFEST).exists():
        return _download(repo, commit, [f"{ORBAX_FOLDER}/*"], progress)
    for prefix in prefixes:
        for name in WEIGHT_FILES:
            index = folder / f"{prefix}{name}.index.json"
            files = [prefix + shard for shard in (set(read_index(index).values()) if index.exists() else [name])]
            if not all((folder / file).exists() for file in files):
                _download(repo, commit, [glob.escape(file) for file in files], progress)
            if any((folder / file).exists() for file in files):
                break
    return folder


def _download(repo: str, revision: str | None, patterns: list[str], progress: bool) -> Path:
    """Fetch the matching files. When the hub cannot be reached, this gives what the local cache has."""
    warnings.filterwarnings("ignore", "IProgress not found")  # in a notebook without widgets, the bars are text
    from huggingface_hub import errors, snapshot_download, utils  # slow to import, and a folder does not need it

    logging.getLogger(snapshot_download.__module__).addFilter(_is_news)
    try:
        with nullcontext() if progress else utils.disable_progress_bars():
            return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = "is gated; accept its licence on huggingface.co, then run `hf auth login` or set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is neither a folder nor a model on the hub; check the spelling, or set HF_TOKEN if it is private"
    except errors.LocalEntryNotFoundError:
        cause = "is not a folder, is not wholly in the local cache, and the hub cannot be reached; check the network"
    except Exception as error:  # a full disk, or whatever the hub's HTTP client of the day raises
        cause = f"could not be downloaded: {' '.join(str(error).split())}"
    raise CheckpointError(f"{repo} {cause}")


def _is_news(record: logging.LogRecord) -> bool:
    """Formats are asked for in turn, so a request that matches nothing is no cause for a warning."""
    return not record.getMessage().startswith("No files matched")
