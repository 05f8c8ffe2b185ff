"""Which status and body each exception becomes."""

import errno
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxinfer_convert import CheckpointError

from jaxinfer.errors import EngineError, InvalidOption, InvalidRequest, Overloaded
from jaxinfer_serving.request_record import note_failure

logger = logging.getLogger(__name__)


class StatusError(InvalidRequest):
    """A client's mistake that has an HTTP status of its own, rather than 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


class Unavailable(RuntimeError):
    """The server is still loading, is shutting down, or has lost its engine."""


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """A refusal names a field of the translated request. Give that field the name that the client knows."""
    try:
        yield
    except InvalidRequest as error:
        if error.param is None or error.param not in names:
            raise
        ours, theirs, message = error.param, names[error.param], str(error)
        if message.startswith((f"{ours} ", f"{ours}=")):
            message = theirs + message.removeprefix(ours)
        raise InvalidRequest(message, theirs.partition(".")[0], error.code) from None


class Failure(NamedTuple):
    status: int
    body: dict[str, Any]


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def failure(error: BaseException) -> Failure:
    """The reply to an exception. SDKs retry a 5xx by themselves, so a client's mistake never becomes one."""
    message, param, code = str(error), None, None
    if isinstance(error, InvalidRequest | InvalidOption | CheckpointError):
        status, kind = (error.status if isinstance(error, StatusError) else 400), "invalid_request_error"
        if isinstance(error, InvalidRequest):
            param, code = error.param, error.code
    elif isinstance(error, Overloaded | Unavailable):
        status, kind = 503, "unavailable_error"
    elif is_disk_full(error):
        status, kind, code = 507, "server_error", "disk_full"
        message = "the server's disk is full; make room there, or delete files, and try again"
    else:
        status, kind = 500, "server_error"
        if not isinstance(error, EngineError):
            logger.error("A request failed", exc_info=error)
            message = f"internal error ({type(error).__name__}); the server's log has the details"
    note_failure(message)
    return Failure(status, {"error": {"message": message, "type": kind, "param": param, "code": code}})
