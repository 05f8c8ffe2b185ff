"""The two limits with which llama.cpp keeps an editor's suggestion short. Each is a `StopRule`."""

import time
from collections.abc import Callable


class Limit(str):
    """The name of the field that ended a choice, told apart from a stop string that spells it."""


class Indentation:
    """Stops at the first character of a later line that is not blank, and is indented by less than `least`."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._indent: int | None = None  # of this line so far; None on the first line, or once the line has text

    def feed(self, new: str, armed: bool) -> tuple[str, str | None]:
        for place, character in enumerate(new):
            if character == "\n":
                self._indent = 0
            elif self._indent is None or character == "\r":
                continue
            elif character in " \t":
                self._indent += 1
            elif armed and self._indent < self._least:
                return new[:place], Limit("n_indent")
            else:
                self._indent = None
        return new, None


class Deadline:
    """Stops after the first line break that comes more than `seconds` after the first token."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._clock = seconds, clock
        self._due: float | None = None

    def feed(self, new: str, armed: bool) -> tuple[str, str | None]:
        if self._due is None:
            self._due = self._clock() + self._seconds
        elif armed and "\n" in new and self._clock() > self._due:
            return new[: new.index("\n") + 1], Limit("t_max_predict_ms")
        return new, None
