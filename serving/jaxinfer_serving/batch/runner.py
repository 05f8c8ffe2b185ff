"""Answering many lines at once, with enough of them in flight to keep the engine full."""

import asyncio
from collections.abc import Callable, Iterator

from jaxinfer.errors import Overloaded
from jaxinfer_serving.batch.entries import Entry
from jaxinfer_serving.batch.results import answered, never_run
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.errors import Unavailable, failure
from jaxinfer_serving.wire.replies import Json

OVERLOADED_PAUSE_SECONDS = 0.5


def line_slots(service: Service) -> asyncio.Semaphore:
    """Room for every sequence that can run, and a few more that are ready to take a freed place at once."""
    running = service.pipeline.engine.max_num_seqs
    return asyncio.Semaphore(running + max(2, running // 4))


async def answer_all(
    service: Service, entries: Iterator[Entry], record: Callable[[Json], None], slots: asyncio.Semaphore
) -> None:
    """Record a result for each entry. If the engine fails, raise `Unavailable` and leave the rest for another run."""

    async def answer(entry: Entry) -> None:
        record(await _result(service, entry))

    try:
        async with asyncio.TaskGroup() as group:
            while entry := await asyncio.to_thread(next, entries, None):
                await slots.acquire()
                group.create_task(answer(entry)).add_done_callback(lambda _: slots.release())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _result(service: Service, entry: Entry) -> Json:
    if entry.problem:
        return never_run(entry, entry.problem.code, str(entry.problem))
    while True:
        try:
            async with service.generate(entry.url, entry.body, can_stream=False) as generation:
                return answered(entry, 200, await generation.whole())
        except Overloaded:
            await asyncio.sleep(OVERLOADED_PAUSE_SECONDS)
        except Exception as error:
            if not service.ready:  # no fault of this line's
                raise Unavailable(f"the engine stopped: {error}") from error
            return answered(entry, *failure(error))
