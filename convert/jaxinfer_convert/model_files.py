"""From what the user typed to a folder on this machine: the small files first, and the weights when asked for."""

import glob
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinfer_convert.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BUCKETS,
    MANIFEST,
    ORBAX_FOLDER,
    SMALL_FILES,
    WEIGHT_FILES,
    CheckpointError,
    adapter_weights,
    gguf_error,
    matching,
    open_file,
    read_index,
    read_json,
    read_manifest,
    tower_folder,
)
from jaxinfer_convert.hub import Snapshot
from jaxinfer_convert.remote import Remote

if TYPE_CHECKING:
    from jaxinfer_convert.checkpoint import Headers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    """A model whose `folder` has everything but, perhaps, the weights. As a path, it is that folder."""

    name: str
    folder: Path
    remote: Remote | None = None
    in_place: bool = False  # safetensors files that are not in `folder` are read where they lie, and not downloaded
    base: "ModelFiles | None" = None  # of an adapter, whose own files are all here

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def commit(self) -> str | None:
        return self.remote.commit if self.remote else None

    @property
    def needs_download(self) -> bool:
        return bool((self.base or self)._missing)

    def check_disk(self) -> None:
        if self.base:
            self.base.check_disk()
        if not self.remote or not self._missing:
            return
        needed, disk = sum(self._missing.values()), shutil.disk_usage(self.folder)
        if disk.total and disk.free < needed:  # some mounts report no size at all
            raise CheckpointError(
                f"{self.name} needs {needed / 1e9:.2f} GB more in {self.folder}, but that disk has "
                f"{disk.free / 1e9:.2f} GB free; make room, or set {self.remote.cache_variable} to a larger disk"
            )

    def download(self, progress: bool = False) -> None:
        if self.base:
            self.base.download(progress)
        if not self.remote or not self._missing:
            return
        log.info("Downloading %.2f GB of %s to %s", sum(self._missing.values()) / 1e9, self.name, self.folder)
        # A converted folder has thousands of chunks, which are too many to name one by one.
        patterns = [f"{ORBAX_FOLDER}/*"] if self._converted else [glob.escape(file) for file in self._missing]
        self.remote.fetch(patterns, progress)

    @cached_property
    def headers(self) -> "Headers":
        """Of the files that are read in place."""
        if not self.remote or not self._left_in_place:
            return {}
        from jaxinfer_convert.ranged import REQUESTS, RemoteFile  # these need NumPy, which `--help` does not
        from jaxinfer_convert.safetensors_file import open_remote_safetensors

        files = [RemoteFile(self.remote, file, size, self.name) for file, size in self._left_in_place.items()]
        with ThreadPoolExecutor(REQUESTS) as requests:
            headers = requests.map(open_remote_safetensors, files)
            return {self.folder / file: header for file, header in zip(self._left_in_place, headers, strict=True)}

    def check_unchanged(self) -> None:
        """After reading in place, since parts of two uploads would make a model that runs and is wrong."""
        if self.remote and self._left_in_place:
            self.remote.check_unchanged(list(self._left_in_place))

    @property
    def _converted(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @cached_property
    def _missing(self) -> dict[str, int]:
        """The weight files still to be fetched, with the disk that each needs."""
        return {file: size for file, size in self._absent.items() if file not in self._left_in_place}

    @cached_property
    def _left_in_place(self) -> dict[str, int]:
        """A file that needs no disk is in the cache already, under another commit."""
        absent = self._absent if self.in_place else {}
        return {file: size for file, size in absent.items() if size and file.endswith(".safetensors")}

    @cached_property
    def _absent(self) -> dict[str, int]:
        if not self.remote or self.base:
            return {}
        tower = tower_folder(self.folder)
        prefixes = ["", f"{tower}/"] if tower else [""]
        if self._converted:
            read_manifest(self.folder)
        elif all(map(self._has_weights, prefixes)):
            return {}
        try:
            sizes = self.remote.sizes()
        except CheckpointError:
            if (self.folder / ORBAX_FOLDER).exists() if self._converted else self._has_weights(""):
                return {}  # offline, and opening the weights will tell whether the cache has enough
            raise
        if self._converted:
            files = matching(sizes, [f"{ORBAX_FOLDER}/*"])
        else:
            files = [file for prefix in prefixes for file in self._preferred_weights(prefix, set(sizes))]
        if absent := [file for file in files if file not in sizes]:
            raise CheckpointError(f"{self.name} lacks {absent[0]}, which its index lists; its upload is incomplete")
        return {file: sizes[file] for file in files if not (self.folder / file).exists()}

    def _has_weights(self, prefix: str) -> bool:
        local = {prefix + name for name in WEIGHT_FILES if (self.folder / prefix / name).exists()}
        files = self._preferred_weights(prefix, local)
        return bool(files) and all((self.folder / file).exists() for file in files)

    def _preferred_weights(self, prefix: str, offered: set[str]) -> list[str]:
        """Repositories often hold the same weights in several formats. These are the files of the best."""
        for name in WEIGHT_FILES:
            if (index := self.folder / f"{prefix}{name}.index.json").exists():
                return [prefix + shard for shard in sorted(set(read_index(index).values()))]
            if prefix + name in offered:
                return [prefix + name]
        return []


def resolve(
    model: str | os.PathLike[str],
    progress: bool = False,
    weights: bool = True,
    revision: str | None = None,
    base_model: str | None = None,
) -> Path:
    """The folder of a model given as a folder, a hub id or a bucket's URL. With `weights=False` none are fetched."""
    files = locate(model, revision, base_model)
    if weights:
        files.check_disk()
        files.download(progress)
    return files.folder


def locate(model: str | os.PathLike[str], revision: str | None = None, base_model: str | None = None) -> ModelFiles:
    """Find a model, and fetch its config, tokenizer and other small files.

    If it is an adapter, `base_model` takes the place of the base that it names.
    """
    files = _find(model, revision)
    if _fetch_adapter(files):
        return _with_base(files, base_model)
    if base_model is not None:
        raise CheckpointError(f"base_model={base_model} is for an adapter, but {files.name} is none; leave it out")
    return _checked(files)


def locate_adapter(adapter: str | os.PathLike[str]) -> Path:
    """The folder of a PEFT adapter, with its weights. Its base is not looked for."""
    files = _find(adapter, None)
    if not _fetch_adapter(files):
        raise CheckpointError(f"{files.name} is no PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}")
    return files.folder


def _find(model: str | os.PathLike[str], revision: str | None) -> ModelFiles:
    name = os.fspath(model)
    if is_hub_id(model):
        remote = Snapshot.open(name, revision)
        return ModelFiles(name, remote.folder, remote)
    files = None if name.startswith(BUCKETS) else ModelFiles(name, _local_folder(name))
    if revision is not None:
        kind = "a folder" if files else "in a bucket"
        raise CheckpointError(f"revision={revision} is for a model on the hub, but {name} is {kind}; leave it out")
    if files:
        return files
    from jaxinfer_convert.bucket import Bucket  # only a bucket needs fsspec

    bucket = Bucket.open(name)
    return ModelFiles(name, bucket.folder, bucket)


def _fetch_adapter(files: ModelFiles) -> bool:
    """Whether it is one. A merged model may keep its adapter's config, which changes nothing without the weights."""
    if not (files.folder / ADAPTER_CONFIG).exists():
        return False
    if files.remote and not adapter_weights(files.folder):
        offered = files.remote.sizes()
        if names := [name for name in ADAPTER_WEIGHTS if name in offered]:
            files.remote.fetch(names[:1], progress=False)
    return adapter_weights(files.folder) is not None


def _with_base(adapter: ModelFiles, base_model: str | None) -> ModelFiles:
    from jaxinfer_convert.overlay import overlay  # it needs NumPy, which `--help` does not

    config = read_json(adapter.folder / ADAPTER_CONFIG)
    name = base_model or config.get("base_model_name_or_path")
    try:
        if base_model is None and _holds_a_model(adapter):
            base = _checked(adapter)
        elif isinstance(name, str):
            base = _checked(_find(name, None if base_model or not is_hub_id(name) else config.get("revision")))
            if _fetch_adapter(base):
                raise CheckpointError(f"{name} is an adapter too")
        else:
            raise CheckpointError(f"{ADAPTER_CONFIG} names none")
    except CheckpointError as error:
        remedy = "--base-model (base_model= in Python) names another"
        raise CheckpointError(f"the base of the adapter {adapter.name} is unusable: {error}. {remedy}") from None
    log.info("%s is an adapter, and is merged into %s", adapter.name, base.name)
    return ModelFiles(adapter.name, overlay(adapter.folder, base.folder, adapter.name), adapter.remote, base=base)


def _holds_a_model(files: ModelFiles) -> bool:
    if not (files.folder / "config.json").exists():
        return False
    names = os.listdir(files.folder)
    with suppress(CheckpointError):  # offline, the cache is all that there is
        names += files.remote.sizes() if files.remote else ()
    return bool(matching(names, [f"{name}*" for name in WEIGHT_FILES]))


def is_hub_id(model: str | os.PathLike[str]) -> bool:
    """Whether `model` could be `owner/name`, and is nothing on this machine."""
    if not isinstance(model, str) or not model or os.path.exists(model):
        return False
    return not (model.startswith((".", "/", "~")) or model.count("/") > 1 or model.lower().endswith(".gguf"))


def _local_folder(name: str) -> Path:
    if not name:
        raise CheckpointError("the model's name is empty; give a folder or a hub id such as owner/name")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if name.lower().endswith(".gguf"):
        raise gguf_error(name)
    if os.path.exists(path):
        open_file(path).close()
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the weights")
    if "://" in name:
        raise CheckpointError(f"{name} must be a folder, a hub id, or a URL that starts with {', '.join(BUCKETS)}")
    raise CheckpointError(f"there is no folder {name}")


def _checked(files: ModelFiles) -> ModelFiles:
    _require_config(files.folder, files.name)
    if files.commit:
        log.info("%s is at commit %s", files.name, files.commit)
    if files.remote and (tower := tower_folder(files.folder)):
        files.remote.fetch([f"{glob.escape(tower)}/{file}" for file in SMALL_FILES], progress=False)
    return files


def _require_config(folder: Path, model: str) -> None:
    if (folder / "config.json").exists():
        return
    if any(folder.glob("*.gguf")) or model.lower().endswith("gguf"):
        raise gguf_error(model)
    raise CheckpointError(f"{model} has no config.json, so it is not a Hugging Face or a converted model")
