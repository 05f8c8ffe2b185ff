"""What the transport asks of a protocol that writes generated output."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, Result, Usage


class Writer:
    """Writes one reply: `whole` on a worker's thread, or else the text of a stream's events on the event loop."""

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> Any:
        """A JSON value, or its bytes."""
        raise NotImplementedError

    def opening(self, choices: int) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        raise NotImplementedError

    def closing(self, usage: Usage) -> str:
        raise NotImplementedError

    def failed(self, error: Exception) -> str:
        """Ends a stream in place of `closing`."""
        raise NotImplementedError

    def waiting(self) -> str:
        """Breaks a long silence."""
        return ": waiting\n\n"

    def release(self) -> None:
        """Called once the request is over, however it ended."""
