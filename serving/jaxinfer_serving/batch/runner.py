"""Answering many lines at once, with enough of them in flight to keep the engine full."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from jaxinfer.errors import Overloaded
from jaxinfer.text.builder import MAX_CHOICES
from jaxinfer_serving.batch.entries import Entry
from jaxinfer_serving.batch.results import ResultLine, answered, never_run
from jaxinfer_serving.completions import CompletionRoutes
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.errors import Unavailable, failure

OVERLOADED_PAUSE_SECONDS = 0.5


class LineLimit:
    """Bounds the lines in flight, and their choices, which wait in the same bounded queue as live requests do."""

    def __init__(self, max_num_seqs: int) -> None:
        # A line for every sequence that can run, and a few more that are ready to take a freed slot at once.
        self._free_lines = max_num_seqs + max(2, max_num_seqs // 4)
        self._free_choices = MAX_CHOICES
        self._next_in_turn = asyncio.Lock()  # so that small lines cannot keep passing a large one
        self._freed = asyncio.Event()

    async def acquire(self, choices: int) -> None:
        async with self._next_in_turn:
            while not self._free_lines or self._free_choices < choices:
                self._freed.clear()
                await self._freed.wait()
            self._free_lines -= 1
            self._free_choices -= choices

    def release(self, choices: int) -> None:
        self._free_lines += 1
        self._free_choices += choices
        self._freed.set()


async def answer_all(
    service: Service, entries: Iterator[Entry], record: Callable[[ResultLine], None], limit: LineLimit
) -> None:
    """Record a result for each entry. If the engine fails, raise `Unavailable` and leave the rest for another run."""

    async def answer(entry: Entry) -> None:
        record(await _result(service, entry))

    def release(choices: int, _: asyncio.Task[None]) -> None:
        limit.release(choices)

    try:
        async with asyncio.TaskGroup() as group:
            while entry := await asyncio.to_thread(next, entries, None):
                choices = _count_choices(entry)
                await limit.acquire(choices)
                group.create_task(answer(entry)).add_done_callback(partial(release, choices))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _count_choices(entry: Entry) -> int:
    """Of a line that is not yet validated, so any count will do for a bad one."""
    n, prompt = entry.body.get("n") or entry.body.get("n_cmpl"), entry.body.get("prompt")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = len(entry.body["prompt"]) if several else 1
    return min(prompts * (n if isinstance(n, int) and n > 0 else 1), MAX_CHOICES)


async def _result(service: Service, entry: Entry) -> ResultLine:
    if entry.problem:
        return never_run(entry, entry.problem.code, str(entry.problem))
    start = partial(CompletionRoutes(service, in_batch=True).line, entry.url, entry.body)
    while True:
        try:
            async with service.running(service.workers.batch, start) as generation:
                return await generation.whole(partial(answered, entry, 200, ignored=generation.ignored))
        except Overloaded:
            await asyncio.sleep(OVERLOADED_PAUSE_SECONDS)
        except Exception as error:
            if not service.ready:  # no fault of this line's
                raise Unavailable(f"the engine stopped: {error}") from error
            return answered(entry, *failure(error))
