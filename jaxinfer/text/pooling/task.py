"""Runs requests that have `pooling`, for a reader in a thread or in an event loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinfer.engine.request import Request, Update
from jaxinfer.text.builder import MAX_CHOICES

if TYPE_CHECKING:
    from jaxinfer.engine.engine import Engine


@dataclass(frozen=True)
class PoolingTask:
    requests: list[Request]
    width: int  # of the vector that each gives
    finish: Callable[[np.ndarray], np.ndarray]  # from a row for each request to the answer

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    def having(self, **fields: Any) -> PoolingTask:
        """With these fields set in every request."""
        return replace(self, requests=[replace(request, **fields) for request in self.requests])

    def answer(self, vectors: Sequence[np.ndarray]) -> np.ndarray:
        return self.finish(np.array(vectors, np.float32).reshape(-1, self.width))

    def run(self, engine: Engine) -> np.ndarray:
        """In turns, since the engine's queue is bounded."""
        vectors = []
        for first in range(0, len(self.requests), MAX_CHOICES):
            job = PoolingJob(engine, self.requests[first : first + MAX_CHOICES])
            try:
                vectors += job.vectors.result()
            finally:
                job.cancel()
        return self.answer(vectors)


class PoolingJob:
    """One or more running requests. Whoever waits for `vectors` calls `cancel` afterwards."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.vectors: Future[list[np.ndarray]] = Future()  # in the order of the requests
        self._size = len(requests)
        self._arrived: dict[int, np.ndarray] = {}
        self._ticket = engine.submit(requests, self._receive)

    def cancel(self) -> None:
        """Thread-safe, and harmless after the end."""
        self._ticket.cancel()

    def _receive(self, update: Update) -> None:
        """On the engine's thread."""
        with suppress(InvalidStateError):  # another request has failed, or the reader has left
            if update.error:
                self.vectors.set_exception(update.error)
            elif update.pooled is not None:
                self._arrived[update.index] = update.pooled
                if len(self._arrived) == self._size:
                    self.vectors.set_result([self._arrived.pop(index) for index in range(self._size)])
