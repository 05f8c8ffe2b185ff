"""The served model, and the life of a request to it. Every protocol and every batch line comes through here."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jaxinfer.text.adapters import with_adapters
from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta
from jaxinfer_serving import request_record
from jaxinfer_serving.memory import Memory
from jaxinfer_serving.metrics import Metrics
from jaxinfer_serving.sessions import Sessions
from jaxinfer_serving.wire.bodies import AdaptableBody, Body, IgnoredFields
from jaxinfer_serving.wire.codec import validate
from jaxinfer_serving.wire.errors import StatusError, Unavailable
from jaxinfer_serving.wire.writer import Writer
from jaxinfer_serving.workers import Pool, Workers

if TYPE_CHECKING:
    from jaxinfer.text.choice import ChoiceSpec
    from jaxinfer.text.pipeline import Job, Pipeline

T = TypeVar("T")
B = TypeVar("B", bound=Body)

SWITCH_SECONDS = 0.001
OBJECTS_BETWEEN_COLLECTIONS = 50_000  # more than the tokens that wait for their streams' next writes


def favour_the_engine() -> None:
    """Set the interpreter up for a process that only serves. Call it once the model is loaded.

    The engine's thread gives up the interpreter lock at every dispatch, and by default waits 5 ms, a whole step, to
    have it back; a much shorter interval has the threads spend their time on switching. A garbage collection stops
    every thread: one of all that JAX has made for many steps, and by default a small one comes every few steps.
    """
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.collect()
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


class Generation(NamedTuple):
    """A request that is being answered."""

    job: Job
    reply: Writer
    stream: bool
    pool: Pool  # for what is too slow for the event loop
    ignored: Sequence[str] = ()  # for the header that names what had no effect

    async def whole(self, write: Callable[[Any], T]) -> T:
        """Wait for the end. `write` encodes the reply, on a worker's thread."""
        results = await self.job.aresults(self.pool.run)
        return await self.pool.run(lambda pause: write(self.reply.whole(results, self.job.usage, pause)))

    async def events(self, deltas: Sequence[Delta]) -> str:
        if self.job.scores_prompt:  # a delta may hold a whole prompt's logprobs
            return await self.pool.run(partial(self._events, deltas))
        return "".join(map(self.reply.events, deltas))

    def _events(self, deltas: Sequence[Delta], pause: Pause) -> str:
        events = []
        for delta in deltas:
            pause()
            events.append(self.reply.events(delta))
        return "".join(events)

    def end(self) -> None:
        self.job.cancel()
        self.reply.release()


class Service:
    """One model, under one or more names. It exists before the model is loaded, and until then is `Unavailable`."""

    def __init__(self, model: str, aliases: Sequence[str] = (), strict_fields: bool = False) -> None:
        self.model = model
        self.names = list(dict.fromkeys([*aliases, model]))
        self.created = int(time.time())
        self.metrics = Metrics(self.names[0])
        self.workers = Workers()
        self.memory = Memory()
        self.sessions = Sessions(self.memory)
        self.strict_fields = strict_fields
        self.ignored_fields = IgnoredFields(strict_fields)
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
        """Whoever runs the model under this name must heed `adapter_named`."""
        if name is not None and name not in self.names and self.adapter_named(name) is None:
            message = f"model {name!r:.200} is not served here; use {self.names[0]!r}, or add it by --served-model-name"
            raise StatusError(404, message, "model", "model_not_found")
        return name or self.names[0]

    @property
    def adapters(self) -> list[str]:
        return self.pipeline.engine.adapters.names

    def adapter_named(self, model: str | None) -> str | None:
        """As NAME or BASE:NAME. The model's own names come first, and may hold a colon."""
        if model is None or model in self.names:
            return None
        meanings = [model, *(model.removeprefix(f"{base}:") for base in self.names)]
        return next((name for name in meanings if name in self.adapters), None)

    def adapted(self, specs: Sequence[ChoiceSpec], body: AdaptableBody) -> list[ChoiceSpec]:
        """With the adapter that `model` names, or else those of `lora_path`, which is never opened as a path."""
        library, named = self.pipeline.engine.adapters, body.model not in (None, *self.names)
        specs = with_adapters(specs, body.lora_path, library, "lora_path")
        # If it was unloaded a moment ago, the name is refused, and the base does not answer in its place.
        return with_adapters(specs, self.adapter_named(body.model) or body.model, library, "model") if named else specs

    def read(self, model: type[B], decoded: dict[str, Any]) -> B:
        """Validate a request, and log or refuse the fields that would have no effect."""
        body = validate(model, decoded)
        self.ignored_fields.check(body.ignored())
        return body

    def start(self, specs: Sequence[ChoiceSpec], reply: Writer, stream: bool, in_batch: bool = False) -> Generation:
        """Submit the choices. A batch's line gives way to every live request."""
        dropped = list(dict.fromkeys(name for spec in specs for name in spec.ignored))
        self.ignored_fields.log(dropped)
        ignored = (*dropped, *dict.fromkeys(keyword for spec in specs for keyword in spec.unenforced))
        job = self.pipeline.start(specs, background=in_batch)
        return Generation(job, reply, stream, self.workers.batch if in_batch else self.workers.live, ignored)

    @asynccontextmanager
    async def running(self, pool: Pool, start: Callable[[Pause], Generation]) -> AsyncIterator[Generation]:
        """Call `start` on a worker's thread. However the block is left, the job does not outlive it."""
        arrived = time.monotonic()
        generation = await pool.run(start, undo=Generation.end)
        try:
            yield generation
        finally:
            generation.end()
            self.metrics.record(generation.job, arrived)
            if record := request_record.current.get():
                record.note(generation.job, arrived)
