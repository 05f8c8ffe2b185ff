"""Each protocol has its own shape of error. This is the description of one, and OpenAI's."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import BaseModel

from jaxinfer_serving.wire.errors import Failure, failure


class ErrorShape(NamedTuple):
    """How a protocol writes its errors. `write` usually restates what `failure` gives."""

    model: type[BaseModel]
    write: Callable[[BaseException], Failure]


class ErrorDetail(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error", "unavailable_error"]
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


OPENAI_ERRORS = ErrorShape(Error, failure)
