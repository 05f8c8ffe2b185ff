"""Keeps other sites' pages from using a server that has no key."""

from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer_serving.http.messages import error_response
from jaxinfer_serving.wire.error_shapes import ErrorShape
from jaxinfer_serving.wire.errors import StatusError

# A browser sends a POST of these types to any server. For other types it asks first, and CORS answers.
UNASKED_TYPES = ("", "text/plain", "application/x-www-form-urlencoded", "multipart/form-data")


class RefuseOtherSites:
    def __init__(self, app: ASGIApp, allowed: Sequence[str], errors_of: Callable[[str], ErrorShape]) -> None:
        self._app, self._allowed, self._errors_of = app, allowed, errors_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or self._admits(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            refusal = StatusError(403, "this comes from a page of another site; add its origin to --allowed-origins")
            await error_response(refusal, self._errors_of(scope["path"]))(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self._allowed or "*" in self._allowed:
            return True
        same_site = origin.partition("://")[2] == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        return same_site or (media_type not in UNASKED_TYPES and "," not in media_type)
