"""The two generation routes: a reply whole or streamed, and cancelled if its client goes away."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer_serving.http.messages import json_response, read_json
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.tasks import race
from jaxinfer_serving.wire.errors import failure
from jaxinfer_serving.wire.replies import DONE, Json, event
from jaxinfer_serving.wire.requests import CHAT, COMPLETIONS

SILENT_SECONDS = 10.0  # proxies drop a stream that is silent for much longer
STALLED_SECONDS = 60.0
PAUSE_PER_CHOICE, SHORTEST_PAUSE, LONGEST_PAUSE = 0.0003, 0.0015, 0.1  # seconds
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._streamed_choices = 0

    async def chat(self, request: Request) -> ASGIApp:
        """Answer a conversation."""
        return partial(self._respond, CHAT, await read_json(request))

    async def complete(self, request: Request) -> ASGIApp:
        """Continue or score one or more prompts."""
        return partial(self._respond, COMPLETIONS, await read_json(request))

    async def _respond(self, url: str, body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with self._service.generate(url, body) as generation:
                if generation.stream:
                    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
                    stream = _EventStream(send)
                    await race(self._relay(generation, stream), stream.keep_alive())
                else:
                    await json_response(await generation.whole())(scope, receive, send)

        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await race(answer(), disconnect())

    async def _relay(self, generation: Generation, stream: "_EventStream") -> None:
        """Write the job's news, in larger pieces the busier the server is.

        Waking and writing cost far more than a token does, and take the interpreter from the engine's thread. At 256
        streams each pauses for 77 ms after a write and then takes all that has come; a few streams never pause.
        """
        job, reply, unfinished = generation.job, generation.reply, generation.job.size
        self._streamed_choices += job.size
        try:
            await stream.write(reply.opening(job.size))
            async for deltas in job.abatches():
                await stream.write("".join(map(reply.events, deltas)))
                unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                if unfinished and (pause := self._streamed_choices * PAUSE_PER_CHOICE) > SHORTEST_PAUSE:
                    await asyncio.sleep(min(pause, LONGEST_PAUSE))
            last = reply.closing(job.usage)
        except Exception as error:
            last = event(failure(error).body) + DONE
        finally:
            self._streamed_choices -= job.size
        await stream.write(last, more=False)


class _EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._written_at = time.monotonic()

    async def write(self, events: str, more: bool = True) -> None:
        if events:
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": more})
            self._written_at = time.monotonic()

    async def keep_alive(self) -> None:
        """Break silences with a comment. Returns if even that cannot be written: the client has stopped reading."""
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(self._written_at + SILENT_SECONDS - time.monotonic())
                if time.monotonic() >= self._written_at + SILENT_SECONDS:
                    await asyncio.wait_for(self.write(": waiting\n\n"), STALLED_SECONDS)
