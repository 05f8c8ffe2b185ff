"""The server's batches. Each goes on from its stored status, so a restart needs no code of its own."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import from_json

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.pause import Pause
from jaxinfer_serving.batch.entries import Entry, read_entries
from jaxinfer_serving.batch.results import AppendedResults, ResultLine, Results, never_run, succeeded
from jaxinfer_serving.batch.runner import LineLimit, answer_all
from jaxinfer_serving.batch.store import Batch, Counts, Problem, Problems, Status, Store, new_id
from jaxinfer_serving.service import Service
from jaxinfer_serving.tasks import race
from jaxinfer_serving.wire.errors import Unavailable, is_disk_full

logger = logging.getLogger(__name__)

MAX_LINES = 50_000
MAX_PROBLEMS = 100
WINDOW_SECONDS = 24 * 60 * 60
POLL_SECONDS = 0.1
FULL_DISK_SECONDS = 5.0


class NewBatch(BaseModel, frozen=True, strict=True):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions"]
    completion_window: Literal["24h"] = "24h"
    metadata: dict[str, str] | None = None


class BatchManager:
    """Batches change only on the event loop, and always from their latest state in the store."""

    def __init__(self, service: Service, store: Store) -> None:
        self._service, self._store = service, store
        self._tasks: set[asyncio.Task[None]] = set()
        self._limit: LineLimit | None = None  # shared, so that many batches take no more of the queue than one

    def create(self, asked: NewBatch) -> Batch:
        if self._store.file(asked.input_file_id).purpose != "batch":
            raise InvalidRequest(f"{asked.input_file_id} holds results, not requests", "input_file_id")
        now = int(time.time())
        times: dict[str, Any] = {"created_at": now, "expires_at": now + WINDOW_SECONDS}
        batch = Batch(id=new_id("batch_"), model=self._service.model, **asked.model_dump() | times)
        self._store.save(batch)
        self._launch(batch.id)
        return batch

    def cancel(self, batch_id: str) -> Batch:
        batch = self._store.batch(batch_id)
        if batch.status in ("validating", "in_progress"):
            return self._move(batch_id, "cancelling")
        if batch.status not in ("cancelling", "cancelled"):
            raise InvalidRequest(f"{batch_id} is {batch.status}, so there is nothing left to cancel")
        return batch

    def resume(self) -> None:
        for batch in self._store.batches.values():
            if not batch.ended:
                self._launch(batch.id)

    async def pause(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _launch(self, batch_id: str) -> None:
        task = asyncio.create_task(self._run(batch_id))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _move(self, batch_id: str, status: Status, **changes: Any) -> Batch:
        changes = {"status": status, f"{status}_at": int(time.time()), "errors": None} | changes
        self._store.save(self._store.batch(batch_id).model_copy(update=changes))
        return self._store.batch(batch_id)

    def _status(self, batch_id: str) -> Status:
        return self._store.batch(batch_id).status

    async def _run(self, batch_id: str) -> None:
        try:
            while not await self._advance_if_there_is_room(batch_id):
                await asyncio.sleep(FULL_DISK_SECONDS)
        except Unavailable as error:
            logger.error("%s will go on after a restart: %s", batch_id, error)
        except Exception:
            logger.exception("%s will go on after a restart", batch_id)

    async def _advance_if_there_is_room(self, batch_id: str) -> bool:
        try:
            await self._advance(self._store.batch(batch_id))
        except OSError as error:
            if not is_disk_full(error):
                raise
            if self._store.batch(batch_id).errors is None:
                logger.error("%s waits for room on the disk of %s", batch_id, self._store.root)
            problem = Problem(code="disk_full", message="the server's disk is full; the batch goes on once it has room")
            self._show(batch_id, errors=Problems(data=[problem]))
            return False
        return True

    async def _advance(self, batch: Batch) -> None:
        total, problems = batch.request_counts.total, list[Problem]()
        if batch.in_progress_at is None:
            total, problems = await self._service.workers.batch.run(partial(self._validate, batch))
        if problems:
            self._move(batch.id, "failed", errors=Problems(data=problems))
            return
        if self._status(batch.id) == "validating":
            self._move(batch.id, "in_progress", request_counts=Counts(total=total))

        with closing(await asyncio.to_thread(AppendedResults, self._store.progress(batch))) as results:
            self._show(batch.id, request_counts=_counts(total, results))
            await race(self._interruption(batch.id), self._answer(batch, total, results))
            if self._status(batch.id) == "in_progress" and len(results.ids) == total:
                self._move(batch.id, "finalizing")
        ends: dict[Status, Status] = {"finalizing": "completed", "cancelling": "cancelled", "in_progress": "expired"}
        end = ends[self._status(batch.id)]
        self._move(batch.id, end, **await asyncio.to_thread(self._publish, batch, results, end))

    def _entries(self, batch: Batch) -> Iterator[Entry]:
        with self._store.content(self._store.file(batch.input_file_id)).open("rb") as file:
            yield from read_entries(file, batch.endpoint)

    def _validate(self, batch: Batch, pause: Pause) -> tuple[int, list[Problem]]:
        total, problems = 0, list[Problem]()
        for entry in islice(self._entries(batch), MAX_LINES + 1):
            pause()
            total += 1
            if (error := entry.problem) and len(problems) < MAX_PROBLEMS:
                problems.append(Problem(code=error.code, message=str(error), param=error.param, line=entry.line))
        if total > MAX_LINES:
            message = f"the file has more than the limit of {MAX_LINES:,} requests; split it"
            problems.insert(0, Problem(code="too_many_requests", message=message, line=entry.line))
        if total == 0:
            problems.append(Problem(code="empty_file", message="the file has no requests"))
        return total, problems

    async def _interruption(self, batch_id: str) -> None:
        while (batch := self._store.batch(batch_id)).status == "in_progress" and time.time() < batch.expires_at:
            await asyncio.sleep(POLL_SECONDS)

    async def _answer(self, batch: Batch, total: int, results: Results) -> None:
        def record(result: ResultLine) -> None:
            results.add(result)
            self._show(batch.id, request_counts=_counts(total, results), errors=None)

        if batch.model != self._service.model:
            logger.warning("%s was begun with %s, and waits for a server of that model", batch.id, batch.model)
        while not self._service.ready or batch.model != self._service.model:
            await asyncio.sleep(POLL_SECONDS)
        self._limit = self._limit or LineLimit(self._service.pipeline.engine.max_num_seqs)
        remaining = (entry for entry in self._entries(batch) if entry.id not in results.ids)
        await answer_all(self._service, remaining, record, self._limit)

    def _show(self, batch_id: str, **changes: Any) -> None:
        """In memory only: counts follow from the results on disk, and a full disk could not take the news."""
        self._store.batches[batch_id] = self._store.batch(batch_id).model_copy(update=changes)

    def _publish(self, batch: Batch, results: Results, end: Status) -> dict[str, str | None]:
        """Split the results into the output file and the error file. Lines never run go in the second."""

        def recorded(successes: bool) -> Iterator[bytes]:
            with self._store.progress(batch).open("rb") as file:
                yield from (line for line in file if succeeded(from_json(line)) == successes)

        skipped = (
            never_run(entry, f"batch_{end}", f"not run, because the batch was {end}").data
            for entry in (() if end == "completed" else self._entries(batch))
            if entry.id not in results.ids
        )
        return {
            "output_file_id": self._result_file(f"{batch.id}_output.jsonl", recorded(True)),
            "error_file_id": self._result_file(f"{batch.id}_error.jsonl", chain(recorded(False), skipped)),
        }

    def _result_file(self, name: str, lines: Iterator[bytes]) -> str | None:
        for file in list(self._store.files.values()):
            if (file.filename, file.purpose) == (name, "batch_output"):  # written just before a crash
                return file.id
        first = next(lines, None)
        return self._store.add_file(chain([first], lines), name, "batch_output").id if first else None


def _counts(total: int, results: Results) -> Counts:
    return Counts(total=total, completed=len(results.ids) - results.failed, failed=results.failed)
