"""Errors in Anthropic's shape."""

from typing import Literal

from pydantic import BaseModel

from jaxinfer_serving.wire.error_shapes import ErrorShape
from jaxinfer_serving.wire.errors import Failure, failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesErrorDetail(BaseModel):
    type: str
    message: str


class MessagesError(BaseModel):
    type: Literal["error"]
    error: MessagesErrorDetail


def _failure(error: BaseException) -> Failure:
    status, body = failure(error)
    detail = {"type": _TYPES.get(status, "invalid_request_error"), "message": body["error"]["message"]}
    return Failure(status, {"type": "error", "error": detail})


ANTHROPIC_ERRORS = ErrorShape(MessagesError, _failure)
