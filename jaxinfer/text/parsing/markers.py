"""Looking for strings in a text whose end has not been written yet."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable

Write = Callable[[str], object]


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = tuple(sorted(set(markers)))  # so a marker comes before any that extends it
        self._longest = max(map(len, self._sorted), default=0)
        self._first_character = re.compile("|".join({re.escape(marker[0]) for marker in self._sorted}) or "(?!)")

    def find(self, text: str, start: int = 0, ending_after: int = 0) -> tuple[int, str | None]:
        """The earliest marker and its place. With none: where a tail starts that may yet become one, and None."""
        tail = len(text)
        while candidate := self._first_character.search(text, start):
            place = candidate.start()
            if text.startswith(self._sorted, place):
                for marker in self._sorted:
                    if place + len(marker) > ending_after and text.startswith(marker, place):
                        return place, marker
            if place < tail and len(text) - place < self._longest and self.may_grow_from(text[place:]):
                tail = place
            start = place + 1
        return tail, None

    def may_grow_from(self, text: str) -> bool:
        place = bisect_left(self._sorted, text + "\0")
        return place < len(self._sorted) and self._sorted[place].startswith(text)


class StopFinder:
    """Lets through the text before the earliest stop string."""

    def __init__(self, stops: Markers, keep_match: bool) -> None:
        self._stops, self._keep_match = stops, keep_match
        self._held = ""

    def feed(self, new: str, armed: bool) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string. One that is completed while not `armed` never counts."""
        text = self._held + new
        place, stop = self._stops.find(text, ending_after=len(self._held) if armed else len(text))
        self._held = "" if stop else text[place:]
        return text[:place] + (stop if stop and self._keep_match else ""), stop

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Trimmer:
    """Passes text on, holding back its trailing whitespace until it is known whether that is wanted."""

    def __init__(self, write: Write, trim_start: bool) -> None:
        self._write, self._trim_start = write, trim_start
        self._blanks: list[str] = []
        self._written = False
        self._gap = ""  # stands for the whitespace that is being trimmed

    def write(self, text: str) -> None:
        if self._trim_start:
            text = text.lstrip()
            self._trim_start = not text
            text = self._gap + text if text else ""
        if body := text.rstrip():
            self.flush()
            self._write(body)
            self._written = True
        if len(body) < len(text):
            self._blanks.append(text[len(body) :])

    def flush(self) -> None:
        if self._blanks:
            self._write("".join(self._blanks))
            self._blanks.clear()

    def trim(self) -> None:
        """Drop the whitespace on both sides of this point."""
        self._blanks.clear()
        self._trim_start = True

    def separate(self) -> None:
        """The same, but with a line break for it if there is text on both sides."""
        self.trim()
        self._gap = "\n" if self._written else ""
