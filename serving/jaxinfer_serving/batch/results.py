"""Where results go. The results are also the only record of progress, so no crash can set the two at odds."""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import from_json

from jaxinfer_serving.batch.entries import Entry
from jaxinfer_serving.wire.codec import encode

if TYPE_CHECKING:
    from etils import epath

RESULT_START = b'{"id":"batch_req_'


class ResultLine(NamedTuple):
    id: str
    succeeded: bool
    data: bytes  # with its line break


def answered(entry: Entry, status: int, body: dict[str, Any], ignored: Sequence[str] = ()) -> ResultLine:
    if names := [*entry.ignored, *ignored]:
        entry = replace(entry, labels=entry.labels | {"ignored_fields": names})
    return _line(entry, {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}, None)


def never_run(entry: Entry, code: str | None, message: str) -> ResultLine:
    return _line(entry, None, {"code": code, "message": f"line {entry.line}: {message}"})


def _line(entry: Entry, response: dict[str, Any] | None, error: dict[str, Any] | None) -> ResultLine:
    result = {"id": entry.id, "custom_id": entry.custom_id, "line": entry.line, "response": response, "error": error}
    return ResultLine(entry.id, succeeded(result), encode(result | entry.labels).encode() + b"\n")


def succeeded(result: dict[str, Any]) -> bool:
    return result["response"] is not None and result["response"]["status_code"] == 200


@dataclass
class Results:
    """The results so far. A subclass says where they are kept."""

    ids: set[str] = field(default_factory=set)
    failed: int = 0
    settings: dict[str, Any] | None = None  # those of the last earlier result that records any

    def add(self, result: ResultLine) -> None:
        self._write(result.data)
        self._count(result)

    def finish(self) -> None:
        """Every line has its result."""

    def close(self) -> None:
        raise NotImplementedError

    def _write(self, line: bytes) -> None:
        raise NotImplementedError

    def _count(self, result: ResultLine) -> None:
        self.ids.add(result.id)
        self.failed += not result.succeeded

    def _recover(self, lines: Iterator[bytes], name: object) -> int:
        """Count earlier results, and return the bytes that they fill. A last line that a crash cut short is not one."""
        size = 0
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n") and (size or RESULT_START.startswith(line[: len(RESULT_START)])):
                break
            try:
                if line.strip():
                    result = from_json(line)
                    self._count(ResultLine(result["id"], succeeded(result), line))
                    self.settings = result.get("settings", self.settings)
            except (ValueError, LookupError, TypeError):
                raise ValueError(f"line {number} of {name} is not a batch result; choose another output") from None
            size += len(line)
        return size


class AppendedResults(Results):
    """A local file, which grows a line at a time."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file, which a job needs in order to resume; name a file")
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ValueError(f"another job is writing {path}; wait for it, or choose another output") from None
        except OSError:
            pass  # some cluster file systems have no locks
        self._file.seek(0)
        self._file.truncate(self._recover(self._file, path))

    def _write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())


class PartedResults(Results):
    """An object store, which cannot append: results collect as `PATH.parts/N`, and are joined at the end.

    An object appears whole or not at all. A crash after the join leaves parts that `PATH` already holds.
    """

    def __init__(self, path: "epath.Path", seconds_between_parts: float = 15) -> None:
        super().__init__()
        self._path, self._folder = path, path.parent / f"{path.name}.parts"
        self._interval, self._saved_at = seconds_between_parts, time.monotonic()
        self._unsaved: list[bytes] = []
        self._parts = [path] if path.exists() else []
        self._folder.mkdir(parents=True, exist_ok=True)
        # In a bucket, a folder exists only while it holds an object.
        for part in [*self._parts, *sorted(self._folder.iterdir() if self._folder.exists() else (), key=str)]:
            with part.open("rb") as file:
                if part != path and from_json(file.readline())["id"] in self.ids:
                    part.unlink()
                    continue
                file.seek(0)
                self._recover(iter(file.readline, b""), part)
            if part != path:
                self._parts.append(part)

    def _write(self, line: bytes) -> None:
        self._unsaved.append(line)
        if time.monotonic() - self._saved_at >= self._interval:
            self._save()

    def _save(self) -> None:
        if self._unsaved:
            part = self._folder / f"{time.time_ns()}"
            part.write_bytes(b"".join(self._unsaved))
            self._parts.append(part)
        self._unsaved, self._saved_at = [], time.monotonic()

    def close(self) -> None:
        self._save()

    def finish(self) -> None:
        self._save()
        if self._parts != [self._path]:
            joined = self._path.parent / f"{self._path.name}.joining"
            with joined.open("wb") as target:
                for part in self._parts:
                    with part.open("rb") as source:
                        shutil.copyfileobj(source, target)
            joined.replace(self._path)
        if self._folder.exists():
            self._folder.rmtree()
