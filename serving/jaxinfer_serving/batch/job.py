"""`jaxinfer batch`: one file in, one file out, and the same command again after any interruption."""

from __future__ import annotations

import asyncio
import gzip
import io
import json
import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from etils import epath
from jaxinfer_convert.files import BUCKETS
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from jaxinfer.text.requests import TOKEN_LIMITS
from jaxinfer_serving.batch.entries import Entry, read_entries
from jaxinfer_serving.batch.results import AppendedResults, PartedResults, ResultLine, Results
from jaxinfer_serving.batch.runner import LineLimit, answer_all
from jaxinfer_serving.batch.settings import Settings, check_unchanged
from jaxinfer_serving.service import Service, favour_the_engine
from jaxinfer_serving.tasks import race

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline

logger = logging.getLogger(__name__)

LOG_SECONDS = 30
GZIP = b"\x1f\x8b"
BLANK = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # in any Unicode encoding, with its byte-order mark


def run_job(
    service: Service, source: str, target: str, load: Callable[[], Pipeline], settings: Settings, allow_changes: bool
) -> None:
    """Both files are checked before `load` is called, and it is not called if every line is already answered."""
    for flag, path in (("--input", source), ("--output", target)):
        if "://" in path:
            _check_url(flag, path)
    if not (epath.Path(source).exists() if "://" in source else Path(source).is_file()):
        raise ValueError(f"--input {source} is not a regular file; name a JSONL file that can be read twice")
    if source == target or (Path(target).exists() and Path(source).exists() and Path(source).samefile(target)):
        raise ValueError(f"--output {target} is the input; choose another")
    if target.endswith(".gz"):
        raise ValueError(f"--output {target} cannot be compressed, since it grows a line at a time; drop the .gz")
    if next(_read(source), None) is None:
        raise ValueError(f"--input {source} has no requests")

    with closing(_open_results(target)) as results:
        total = _count(source, target, results)
        earlier = None if allow_changes else results.settings
        check_unchanged(target, earlier, settings)
        if results.ids:
            logger.info("%s already answers %d of %d lines", target, len(results.ids), total)
        if len(results.ids) < total:
            with closing(service):
                service.attach(load())
                favour_the_engine()
                if commit := service.pipeline.commit:
                    settings = settings | {"commit": commit}
                    check_unchanged(target, earlier, settings)
                remaining = (_under(settings, entry) for entry in _read(source) if entry.id not in results.ids)
                asyncio.run(_answer(service, remaining, results, total))
        results.finish()
    if results.failed == total:
        raise ValueError(f"every line failed; {target} says why. Remove it before you try again")
    logger.info("%d lines answered and %d failed, in %s", total - results.failed, results.failed, target)


def _check_url(flag: str, url: str) -> None:
    if not url.startswith(BUCKETS):  # epath would take it for a local path
        raise ValueError(f"{flag} {url} must be a path, or start with {', '.join(BUCKETS)}")
    try:
        epath.Path(url).exists()
    except Exception as error:  # each store's driver has errors of its own, and may not be installed
        raise ValueError(f"{flag} {url} cannot be reached: {error}") from None


def _read(source: str) -> Iterator[Entry]:
    with epath.Path(source).open("rb") if "://" in source else open(source, "rb") as file:
        try:
            yield from read_entries(_as_lines(file))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"--input {source} is a damaged gzip file: {error}") from None


def _as_lines(file: Any) -> IO[bytes]:
    """Look inside gzip, and take the items of one JSON array for lines."""
    if _start(file).startswith(GZIP):
        file = gzip.GzipFile(fileobj=file)
    if (start := _start(file).translate(None, BLANK)).startswith(b"["):
        try:
            return io.BytesIO("\n".join(map(json.dumps, json.load(file))).encode())
        except (ValueError, RecursionError) as error:
            if start.startswith(b"[{") and not str(error).startswith("Extra data"):
                raise ValueError(f"--input starts as one JSON array, but is not valid JSON: {error}") from None
        file.seek(0)  # it is only a bad first line
    return file


def _start(file: IO[bytes]) -> bytes:
    start = file.read(256)
    file.seek(0)
    return start


def _open_results(target: str) -> Results:
    if "://" in target:
        return PartedResults(epath.Path(target))
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    return AppendedResults(Path(target))


def _count(source: str, target: str, results: Results) -> int:
    total = done = 0
    for entry in _read(source):
        total, done = total + 1, done + (entry.id in results.ids)
    if strays := len(results.ids) - done:
        raise ValueError(
            f"{target} has {strays} results for lines that {source} lacks or has changed; "
            "restore the input, or choose another --output"
        )
    return total


def _under(settings: Settings, entry: Entry) -> Entry:
    return _limited(replace(entry, labels=entry.labels | {"settings": settings}), settings.get("max_tokens"))


def _limited(entry: Entry, max_tokens: int | None) -> Entry:
    has_limit = any(entry.body.get(name) is not None for name in TOKEN_LIMITS)
    alias = entry.body.get("max_new_tokens")  # a bad one is dropped, which must not leave the line without a limit
    if max_tokens is None or has_limit or (type(alias) is int and (alias > 0 or alias == -1)):
        return entry
    return replace(entry, body=entry.body | {"max_tokens": max_tokens})


async def _answer(service: Service, entries: Iterator[Entry], results: Results, total: int) -> None:
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
    progress = Progress(*columns, console=console, speed_estimate_period=600, disable=not console.is_terminal)
    bar = progress.add_task("", total=total, completed=len(results.ids))

    def record(result: ResultLine) -> None:
        results.add(result)
        progress.advance(bar)

    async def log_progress() -> None:
        """A job's log file cannot show a bar."""
        while True:
            await asyncio.sleep(LOG_SECONDS)
            if progress.disable:
                left = TimeRemainingColumn().render(progress.tasks[0])
                logger.info("%d of %d lines, %s left", len(results.ids), total, left)

    limit = LineLimit(service.pipeline.engine.max_num_seqs)
    with progress:
        await race(answer_all(service, entries, record, limit), log_progress())
