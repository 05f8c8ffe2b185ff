"""An id for each request, and a line in the log when it has been answered."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable, Container
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer_serving import logs
from jaxinfer_serving.request_record import RequestRecord, current

logger = logging.getLogger(logs.REQUESTS)

ID_HEADER = "X-Request-Id"
USABLE_ID = re.compile(r"[!-~]{1,128}")
CLIENT_LEFT = 499  # nginx's status, for a client that did not wait for one


class RequestLog:
    """The `polled` paths, which probes and scrapers call all day, are logged only at the level `debug`."""

    def __init__(self, app: ASGIApp, polled: Container[str]) -> None:
        self._app, self._polled = app, polled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(ID_HEADER, "")
        request_id = given if USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        record = RequestRecord(request_id, scope["method"], quote(scope["path"][:200], errors="replace"), CLIENT_LEFT)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (ID_HEADER.lower().encode(), request_id.encode())]
            return send(message)

        arrived, token = time.monotonic(), current.set(record)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            current.reset(token)
            record.seconds = round(time.monotonic() - arrived, 3)
            if logger.isEnabledFor(level := self._level(record)):
                fields = {name: value for name, value in vars(record).items() if value is not None}
                logger.log(level, "%s", _line(record), extra={"fields": fields})

    def _level(self, record: RequestRecord) -> int:
        if (record.path in self._polled and record.status in (200, 503)) or record.path.startswith("/static/"):
            return logging.DEBUG
        return logging.WARNING if record.cause else logging.INFO


def _line(record: RequestRecord) -> str:
    line = f"Request {record.request_id}: {record.method} {record.path} {record.status} in {record.seconds} s"
    if record.prompt_tokens is not None:
        line += f", {record.prompt_tokens} tokens in ({record.cached_tokens} cached), {record.completion_tokens} out"
        line += f", {record.finish}"
    return f"{line}: {record.cause}" if record.cause else line
