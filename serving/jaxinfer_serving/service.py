"""From a request body to a running job and its reply. Live requests and batch lines both come through here."""

from __future__ import annotations

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer_serving.metrics import Metrics
from jaxinfer_serving.wire.errors import Refused, Unavailable
from jaxinfer_serving.wire.replies import ChatReply, CompletionReply, Json, Reply
from jaxinfer_serving.wire.requests import CHAT, read_envelope

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Job, Pipeline

SWITCH_SECONDS = 0.0002


def favour_the_engine() -> None:
    """Set the interpreter up for a process that only serves. Call it once the model is loaded.

    The engine's thread gives up the interpreter lock at every dispatch, and by default waits 5 ms, a whole step, to
    have it back. A full garbage collection of all that JAX has made would stop it for many steps.
    """
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.collect()
    gc.freeze()


class Generation(NamedTuple):
    job: Job
    reply: Reply
    stream: bool

    async def whole(self) -> Json:
        return await asyncio.to_thread(self.reply.whole, await self.job.aresults(), self.job.usage)


class Service:
    """One model, under one or more names. It exists before the model is loaded, and until then is `Unavailable`."""

    def __init__(self, model: str, aliases: Sequence[str] = ()) -> None:
        self.model = model
        self.names = list(dict.fromkeys([*aliases, model]))
        self.created = int(time.time())
        self.metrics = Metrics()
        self._pipeline: Pipeline | None = None
        self._absence = "the model is still loading; try again when /health answers 200"

    def attach(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def close(self) -> None:
        pipeline, self._pipeline, self._absence = self._pipeline, None, "the server is shutting down"
        if pipeline:
            pipeline.close()

    @property
    def ready(self) -> bool:
        return self._pipeline is not None and self._pipeline.engine.failure is None

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise Unavailable(self._absence)
        if (cause := self._pipeline.engine.failure) is not None:
            raise Unavailable(f"the engine has failed and needs a restart: {cause}")
        return self._pipeline

    def check_name(self, name: str | None) -> str:
        if name is not None and name not in self.names:
            message = f"model {name!r:.200} is not served here; use {self.names[0]!r}, or add it by --served-model-name"
            raise Refused(404, message, "model", "model_not_found")
        return name or self.names[0]

    @asynccontextmanager
    async def generate(self, url: str, body: Json, can_stream: bool = True) -> AsyncIterator[Generation]:
        """Validate and submit, off the event loop. However the block is left, the job does not outlive it."""
        arrived = time.monotonic()
        starting = asyncio.get_running_loop().run_in_executor(None, self._start, url, body, can_stream)
        try:
            generation = await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(_abandon)  # a thread cannot be interrupted, so the job may yet be submitted
            raise
        try:
            yield generation
        finally:
            generation.job.cancel()
            self.metrics.record(generation.job, arrived)

    def _start(self, url: str, body: Json, can_stream: bool) -> Generation:
        pipeline, envelope = self.pipeline, read_envelope(body)
        name, include_usage = self.check_name(envelope.model), bool(envelope.stream_options.include_usage)
        if envelope.stream and not can_stream:
            raise InvalidRequest("stream must be false in a batch", "stream")
        request = ChatRequest.from_wire(body) if url == CHAT else CompletionRequest.from_wire(body)
        if envelope.best_of > request.params.n:
            raise InvalidRequest(f"best_of={envelope.best_of} exceeds n; raise n and choose by logprobs", "best_of")
        if isinstance(request, ChatRequest):
            return Generation(pipeline.chat(request), ChatReply(name, include_usage), envelope.stream)
        return Generation(pipeline.complete(request), CompletionReply(name, include_usage), envelope.stream)


def _abandon(started: asyncio.Future[Generation]) -> None:
    if not started.cancelled() and not started.exception():
        started.result().job.cancel()
