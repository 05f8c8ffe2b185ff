"""A reply as server-sent events: one write for each batch of deltas, and a word to break a long silence."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import Send

from jaxinfer_serving.http.pacing import Pacer
from jaxinfer_serving.service import Generation
from jaxinfer_serving.tasks import race
from jaxinfer_serving.wire.bodies import ignored_header

SILENT_SECONDS = 10.0  # proxies drop a stream that is silent for much longer
STALLED_SECONDS = 60.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def stream(generation: Generation, pacer: Pacer, send: Send) -> None:
    ignored = [(name.lower().encode(), value.encode()) for name, value in ignored_header(generation.ignored).items()]
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS + ignored})
    events = _EventStream(send)
    await race(_relay(generation, pacer, events), events.keep_alive(generation.reply.waiting))


async def _relay(generation: Generation, pacer: Pacer, events: "_EventStream") -> None:
    job, reply, unfinished = generation.job, generation.reply, generation.job.size
    try:
        with pacer.streaming(job.size):
            await events.write(reply.opening(job.size))
            async for deltas in job.abatches(generation.pool.run):
                await events.write(await generation.events(deltas))
                unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                if unfinished:
                    await pacer.pause()
        last = reply.closing(job.usage)
    except Exception as error:
        last = reply.failed(error)
    await events.write(last, more=False)


class _EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._written_at = time.monotonic()

    async def write(self, events: str, more: bool = True) -> None:
        if events or not more:
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": more})
            self._written_at = time.monotonic()

    async def keep_alive(self, waiting: Callable[[], str]) -> None:
        """Break silences. Returns if even that cannot be written: the client has stopped reading."""
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(self._written_at + SILENT_SECONDS - time.monotonic())
                if time.monotonic() >= self._written_at + SILENT_SECONDS:
                    await asyncio.wait_for(self.write(waiting()), STALLED_SECONDS)
