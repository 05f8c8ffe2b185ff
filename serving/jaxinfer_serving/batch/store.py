"""The server's files and batches on disk. Every write is atomic, and only ids made here become paths.

store.json           {"format": 1}
files/ID.json        a `File`, written once its bytes are safe
files/ID.data        its bytes
batches/ID.json      a `Batch`
batches/ID.jsonl     its results so far, until it ends
"""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from jaxinfer_serving.wire.errors import StatusError

FORMAT = 1

Status = Literal["validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"]


class File(BaseModel, frozen=True):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class Counts(BaseModel, frozen=True):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Problem(BaseModel, frozen=True):
    code: str | None
    message: str
    param: str | None = None
    line: int | None = None


class Problems(BaseModel, frozen=True):
    object: Literal["list"] = "list"
    data: list[Problem]


class Batch(BaseModel, frozen=True):
    id: str
    object: Literal["batch"] = "batch"
    model: str
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None
    status: Status = "validating"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: Problems | None = None
    request_counts: Counts = Counts()
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")


Record = TypeVar("Record", File, Batch)


def new_id(prefix: str) -> str:
    """Ids sort in the order of their making, so one can mark a place in a list even after it is deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        for folder in (root, root / "files", root / "batches"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = (root / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another server keeps its files in {root}; choose another --file-storage-path") from None
        self._check_format()
        self.files = _read_all(File, root.glob("files/file-*.json"))
        self.batches = _read_all(Batch, root.glob("batches/batch_*.json"))
        self._sweep()

    def close(self) -> None:
        self._lock.close()

    def file(self, file_id: str) -> File:
        if (file := self.files.get(file_id)) is None:
            raise StatusError(404, f"there is no file {file_id!r:.80}; GET /v1/files lists them")
        return file

    def batch(self, batch_id: str) -> Batch:
        if (batch := self.batches.get(batch_id)) is None:
            raise StatusError(404, f"there is no batch {batch_id!r:.80}; GET /v1/batches lists them")
        return batch

    def content(self, file: File) -> Path:
        return self.root / "files" / f"{file.id}.data"

    def progress(self, batch: Batch) -> Path:
        return self.root / "batches" / f"{batch.id}.jsonl"

    def add_file(self, chunks: Iterable[bytes], filename: str, purpose: Literal["batch", "batch_output"]) -> File:
        file_id = new_id("file-")
        size = _write(self.root / "files" / f"{file_id}.data", chunks)
        file = File(id=file_id, bytes=size, created_at=int(time.time()), filename=filename, purpose=purpose)
        _write(self.content(file).with_suffix(".json"), [file.model_dump_json().encode()])
        self.files[file.id] = file
        return file

    def delete_file(self, file: File) -> None:
        for batch in list(self.batches.values()):
            if batch.input_file_id == file.id and not batch.ended:
                raise StatusError(400, f"{batch.id} is still reading {file.id}; wait for it or cancel it")
        self.content(file).with_suffix(".json").unlink()
        self.content(file).unlink()
        del self.files[file.id]

    def save(self, batch: Batch) -> None:
        _write(self.progress(batch).with_suffix(".json"), [batch.model_dump_json().encode()])
        self.batches[batch.id] = batch
        if batch.ended:
            self.progress(batch).unlink(missing_ok=True)

    def _check_format(self) -> None:
        marker = self.root / "store.json"
        if not marker.exists():
            _write(marker, [json.dumps({"format": FORMAT}).encode()])
        try:
            found = json.loads(marker.read_bytes())["format"]
        except (ValueError, LookupError, TypeError):
            found = "unknown"
        if found != FORMAT:
            raise ValueError(
                f"the files in {self.root} have format {found}, and this version reads format {FORMAT}; "
                "upgrade jaxinfer or choose another --file-storage-path"
            )

    def _sweep(self) -> None:
        """Remove what a crash left half done."""
        unlisted = [path for path in self.root.glob("files/file-*.data") if path.stem not in self.files]
        for path in [*unlisted, *self.root.glob("files/file-*.partial"), *self.root.glob("batches/batch_*.partial")]:
            path.unlink()


def _read_all(model: type[Record], paths: Iterable[Path]) -> dict[str, Record]:
    records = {}
    for path in sorted(paths):
        try:
            records[path.stem] = model.model_validate_json(path.read_bytes())
        except ValidationError:
            raise ValueError(f"{path} is damaged; restore or remove it") from None
    return records


def _write(path: Path, chunks: Iterable[bytes]) -> int:
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            size = sum(map(file.write, chunks))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return size
