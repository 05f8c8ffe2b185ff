"""Reading requests within their limits, and writing JSON responses."""

import asyncio
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from jaxinfer_serving.wire.codec import MAX_BODY_BYTES, decode, encode
from jaxinfer_serving.wire.error_shapes import ErrorShape
from jaxinfer_serving.wire.errors import StatusError

SMALL_BODY_BYTES = 2**16  # parsed sooner than a thread could be woken


def limited(request: Request, most: int, complaint: str) -> Request:
    """The same request, but reading more than `most` bytes of it is a 413."""
    if int(request.headers.get("content-length", 0)) > most:
        raise StatusError(413, complaint)
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > most:
            raise StatusError(413, complaint)
        return message

    return Request(request.scope, receive)


async def read_body(request: Request) -> bytes:
    return await limited(request, MAX_BODY_BYTES, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB").body()


async def read_json(request: Request) -> dict[str, Any]:
    data = await read_body(request)
    return decode(data) if len(data) <= SMALL_BODY_BYTES else await asyncio.to_thread(decode, data)


async def disconnection(receive: Receive) -> None:
    """Returns when the client has gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(body: Any, status: int = 200) -> Response:
    """`body` is a JSON value, a model, or bytes that are JSON already."""
    content = body if type(body) is bytes else encode(body.model_dump() if isinstance(body, BaseModel) else body)
    return Response(content, status, media_type="application/json")


def error_response(error: Exception, shape: ErrorShape) -> Response:
    status, body = shape.write(error)
    response = json_response(body, status)
    if status == 503:
        response.headers["Retry-After"] = "1"
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
