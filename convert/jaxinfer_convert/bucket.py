"""A model's folder in an object store, copied to the local cache and kept in step with it, or read in place."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import fsspec
from rich.console import Console
from rich.progress import track

from jaxinfer_convert.files import ADAPTER_CONFIG, SMALL_FILES, CheckpointError, gguf_error, matching, read_json

TRANSFERS = 8  # objects copied at once
_VERSIONS, _LOCK, _PARTIAL = ".versions.json", ".lock", ".partial-"
# What changes when an object is replaced, as the drivers for Google's, Amazon's and Microsoft's stores name it.
_VERSION_FIELDS = ("size", "generation", "ETag", "etag", "mtime")


@dataclass(frozen=True)
class Bucket:
    url: str
    folder: Path
    store: fsspec.AbstractFileSystem
    root: str  # the URL as the store spells it
    objects: dict[str, dict[str, Any]]  # what the store says of each, by its path in the model
    commit = None
    cache_variable = "XDG_CACHE_HOME"

    @classmethod
    def open(cls, url: str) -> Self:
        """List the objects, drop the copies of those that have changed, and fetch the small files."""
        url = url.rstrip("/")
        with _explained(url, "cannot be read", "check its name and this machine's credentials"):
            store, root = fsspec.url_to_fs(url)
            objects = _list_model(store, root, url)
        bucket = cls(url, _cache_folder(url), store, root, objects)
        with _explained(url, f"cannot be copied to {bucket.folder}", f"set {cls.cache_variable} to another folder"):
            bucket._drop_stale_copies()
        bucket.fetch(SMALL_FILES, progress=False)
        return bucket

    def sizes(self) -> dict[str, int]:
        return {name: 0 if (self.folder / name).exists() else info["size"] for name, info in self.objects.items()}

    def fetch(self, patterns: Sequence[str], progress: bool) -> None:
        with (
            _explained(self.url, "could not be downloaded", "run the command again to fetch the rest"),
            _locked(self.folder),
            tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=self.folder) as drafts,
        ):
            names = [name for name in matching(self.objects, patterns) if not (self.folder / name).exists()]
            transfers = ThreadPoolExecutor(TRANSFERS)
            try:
                copies = transfers.map(partial(self._copy, Path(drafts)), names)
                console = Console(stderr=True, force_jupyter=False)
                list(track(copies, "Downloading", total=len(names), console=console) if progress else copies)
            finally:
                transfers.shutdown(cancel_futures=True)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self.store.cat_file(self.objects[name]["name"], start=start, end=stop)

    def check_unchanged(self, names: Sequence[str]) -> None:
        with _explained(self.url, "cannot be read", "run the command again"):
            objects = _list_model(self.store, self.root, self.url)
        for name in names:
            if _version(objects.get(name, {})) != _version(self.objects[name]):
                raise CheckpointError(f"{self.url}/{name} was replaced while it was being read; run the command again")

    def _copy(self, drafts: Path, name: str) -> None:
        """The file takes its name only once it is whole."""
        draft, target = drafts / name, self.folder / name
        for path in (draft, target):
            path.parent.mkdir(parents=True, exist_ok=True)
        self.store.get_file(self.objects[name]["name"], str(draft))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if (size := draft.stat().st_size) != (listed := self.objects[name]["size"]):
            raise OSError(f"{name} arrived with {size} bytes, but was listed with {listed}")
        draft.replace(target)

    def _drop_stale_copies(self) -> None:
        versions = {name: _version(info) for name, info in self.objects.items()}
        record = self.folder / _VERSIONS
        self.folder.mkdir(parents=True, exist_ok=True)
        with _locked(self.folder):
            for name, version in (read_json(record) if record.exists() else {}).items():
                if versions.get(name) != version:
                    (self.folder / name).unlink(missing_ok=True)
            with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=self.folder) as drafts:
                draft = Path(drafts) / _VERSIONS
                draft.write_text(json.dumps(versions))
                draft.replace(record)


def _list_model(store: fsspec.AbstractFileSystem, root: str, url: str) -> dict[str, dict[str, Any]]:
    store.invalidate_cache()
    # `exists` would hide a refusal, and listing first could walk the whole of a large bucket.
    try:
        try:
            store.info(f"{root}/config.json")
        except FileNotFoundError:
            store.info(f"{root}/{ADAPTER_CONFIG}")
    except FileNotFoundError:
        if url.lower().endswith("gguf"):
            raise gguf_error(url) from None
        raise CheckpointError(f"{url} has no config.json; give the folder that holds it and the weights") from None
    found = {path.removeprefix(f"{root}/"): info for path, info in store.find(root, detail=True).items()}
    return {name: info for name, info in found.items() if info["type"] == "file" and _is_plain_path(name)}


def _version(info: dict[str, Any]) -> list[str]:
    return [str(info.get(key)) for key in _VERSION_FIELDS]


def _is_plain_path(name: str) -> bool:
    """An object may have any name: one that stands for a folder, or one that would lead out of the cache."""
    return not {"", ".", ".."} & set(name.split("/"))


def _cache_folder(url: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    return home / "jaxinfer-models" / f"{url.rpartition('/')[2]}-{digest}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Processes that share the cache take turns, so that each file is fetched once."""
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # some network file systems have no locks
        else:
            for left_by_a_kill in folder.glob(f"{_PARTIAL}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
        yield


@contextmanager
def _explained(url: str, problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except ImportError as error:  # its message names the driver to install
        raise CheckpointError(f"{url} {problem}: {error}") from None
    except Exception as error:  # each store's driver has errors of its own
        raise CheckpointError(f"{url} {problem}: {' '.join(str(error).split())}; {remedy}") from None
