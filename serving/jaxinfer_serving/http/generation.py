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
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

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
                    await race(stream.relay(generation), stream.keep_alive())
                else:
                    await json_response(await generation.whole())(scope, receive, send)

        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await race(answer(), disconnect())


class _EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._written_at = time.monotonic()

    async def relay(self, generation: Generation) -> None:
        job, reply = generation.job, generation.reply
        try:
            await self._write(reply.opening(job.size))
            async for deltas in job.batches():
                await self._write("".join(map(reply.events, deltas)))
            last = reply.closing(job.usage)
        except Exception as error:
            last = event(failure(error).body) + DONE
        await self._send({"type": "http.response.body", "body": last.encode()})

    async def keep_alive(self) -> None:
        """Break silences with a comment. Returns if even that cannot be written: the client has stopped reading."""
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(self._written_at + SILENT_SECONDS - time.monotonic())
                if time.monotonic() >= self._written_at + SILENT_SECONDS:
                    await asyncio.wait_for(self._write(": waiting\n\n"), STALLED_SECONDS)

    async def _write(self, events: str) -> None:
        if events:
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            self._written_at = time.monotonic()
