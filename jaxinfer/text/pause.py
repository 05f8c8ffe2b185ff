"""How slow work on text gives way to other work, and learns that nobody waits for it any more."""

from collections.abc import Callable

Pause = Callable[[], None]
"""Called between the stages of a piece of work. It may wait, and it raises if the result is no longer wanted."""


def no_pause() -> None:
    """For a caller who waits on its own thread."""
