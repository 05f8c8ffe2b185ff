"""The threads that prepare requests and write replies, shared so that no client's work holds up another's.

Quick work starts at once on a thread of its own. Work that turns out slow rests between its stages, so that all the
slow work together takes about one thread's share of the interpreter, and leaves the rest to the engine.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import thread_time
from typing import TypeVar

from jaxinfer.text.pause import Pause

T = TypeVar("T")

LIVE_THREADS, BATCH_THREADS = 256, 4  # a thread is started only when none is idle
LARGE_BODY_BYTES = 2**20
TURN_SECONDS = 0.02  # of the processor; work that needs more than one turn is slow
LONGEST_TURN_SECONDS = 0.1  # a longer stage counts as this, since the others have had their share meanwhile


class Abandoned(Exception):
    """Ends work that nobody waits for."""


class WorkerCall:
    """One call on a worker thread."""

    def __init__(self, slow: set["WorkerCall"]) -> None:
        self.abandoned = threading.Event()
        self._slow = slow
        self._turn_began = 0.0

    def run(self, function: Callable[[Pause], T]) -> T:
        self._turn_began = thread_time()
        try:
            return function(self.pause)
        finally:
            self._slow.discard(self)

    def pause(self) -> None:
        """After a turn, rest for as long as the other slow work needs to have one each."""
        if (used := thread_time() - self._turn_began) > TURN_SECONDS:
            self._slow.add(self)
            self.abandoned.wait(min(used, LONGEST_TURN_SECONDS) * (len(self._slow) - 1))
            self._turn_began = thread_time()
        if self.abandoned.is_set():
            raise Abandoned


class Pool:
    def __init__(self, name: str, threads: int | None, slow: set[WorkerCall]) -> None:
        self._executor, self._slow = ThreadPoolExecutor(threads, name), slow

    async def run(self, function: Callable[[Pause], T], undo: Callable[[T], None] | None = None) -> T:
        """If this is cancelled, `function` never starts, or stops at its next pause, or has its result undone."""
        call = WorkerCall(self._slow)
        future = self._executor.submit(call.run, function)

        def discard(ended: Future[T]) -> None:
            if undo and not ended.cancelled() and not ended.exception():
                undo(ended.result())

        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.cancel()
            call.abandoned.set()
            future.add_done_callback(discard)
            raise


class Workers:
    """Large bodies need much memory, and batch lines come by the hundred, so each kind queues for a few threads."""

    def __init__(self) -> None:
        slow: set[WorkerCall] = set()
        self.live = Pool("live", LIVE_THREADS, slow)
        self.large = Pool("large", None, slow)  # four more than there are cores, and 32 at most
        self.batch = Pool("batch", BATCH_THREADS, slow)

    def for_body(self, data: bytes) -> Pool:
        return self.large if len(data) > LARGE_BODY_BYTES else self.live
