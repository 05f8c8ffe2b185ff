"""Declaring a route: its request's model, its shape of errors, and the work that answers it.

A route's body is read and validated on a worker's thread, and its work ends if the client goes away.
"""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer.text.pause import Pause
from jaxinfer_serving.http.messages import disconnection, json_response, read_body
from jaxinfer_serving.http.pacing import Pacer
from jaxinfer_serving.http.streaming import stream
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.tasks import race
from jaxinfer_serving.wire.bodies import Body, ignored_header
from jaxinfer_serving.wire.codec import decode
from jaxinfer_serving.wire.error_shapes import OPENAI_ERRORS, ErrorShape
from jaxinfer_serving.workers import Pool

B = TypeVar("B", bound=Body)
Answer = Callable[[bytes, Scope, Receive, Send], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Operation:
    """A route, and its entry in the OpenAPI document. Its endpoint's docstring is its summary."""

    method: str
    path: str
    endpoint: Callable[..., Any]
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    reply: type[BaseModel] | None = None
    errors: ErrorShape = OPENAI_ERRORS


class WithIgnored(NamedTuple):
    """A reply, with the fields that turned out to have no effect while it was worked out."""

    reply: Any
    ignored: Sequence[str]


class Router:
    """Makes the operations that take a JSON body. Their `details` are the further fields of an `Operation`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._pacer = Pacer()

    def computing(self, path: str, model: type[B], work: Callable[[B, Pause], Any], **details: Any) -> Operation:
        """`work` runs on a worker's thread, and returns a JSON value, a `Response` or a `WithIgnored`."""

        def respond(data: bytes, pause: Pause) -> Response:
            body = self._read(model, data, pause)
            reply = work(body, pause)
            pause()
            return _response(reply, body.ignored())

        async def answer(data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
            response = await self._service.workers.for_body(data).run(partial(respond, data))
            await response(scope, receive, send)

        return Operation("POST", path, _endpoint(answer, work.__doc__), model, **details)

    def awaiting(
        self, path: str, model: type[B], work: Callable[[B, Pool], Awaitable[Any]], **details: Any
    ) -> Operation:
        """The same for `work` that waits, on the event loop. It gives whatever is slow to the pool."""

        async def answer(data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
            pool = self._service.workers.for_body(data)
            body = await pool.run(partial(self._read, model, data))
            reply = await work(body, pool)
            response = await pool.run(lambda pause: _response(reply, body.ignored()))
            await response(scope, receive, send)

        return Operation("POST", path, _endpoint(answer, work.__doc__), model, **details)

    def generating(
        self, path: str, model: type[B], start: Callable[[B, Pause], Generation], **details: Any
    ) -> Operation:
        """`start` runs on a worker's thread, and ends with `Service.start`. The reply is sent whole or streamed."""

        def begin(data: bytes, pause: Pause) -> Generation:
            body = self._read(model, data, pause)
            ignored = body.ignored()
            generation = start(body, pause)
            return generation._replace(ignored=(*ignored, *generation.ignored))

        async def answer(data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
            async with self._service.running(self._service.workers.for_body(data), partial(begin, data)) as generation:
                if generation.stream:
                    await stream(generation, self._pacer, send)
                else:
                    response = await generation.whole(partial(_response, ignored=generation.ignored))
                    await response(scope, receive, send)

        return Operation("POST", path, _endpoint(answer, start.__doc__), model, **details)

    def _read(self, model: type[B], data: bytes, pause: Pause) -> B:
        decoded = decode(data)
        pause()
        _ = self._service.pipeline  # 503 until there is one
        return self._service.read(model, decoded)


def _endpoint(answer: Answer, summary: str | None) -> Callable[[Request], Awaitable[ASGIApp]]:
    async def while_connected(data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        await race(answer(data, scope, receive, send), disconnection(receive))

    async def endpoint(request: Request) -> ASGIApp:
        return partial(while_connected, await read_body(request))

    endpoint.__doc__ = summary
    return endpoint


def _response(reply: Any, ignored: Sequence[str]) -> Response:
    if isinstance(reply, WithIgnored):
        reply, ignored = reply.reply, [*ignored, *reply.ignored]
    response = reply if isinstance(reply, Response) else json_response(reply)
    response.headers.update(ignored_header(ignored))
    return response
