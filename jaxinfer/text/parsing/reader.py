"""Lets a parser be written as if the whole text were there.

A parser is a generator. Where one of these methods needs text that has not arrived it yields, and `feed` resumes it.
So the outcome cannot depend on how the text was cut, and no character is read more than a few times.
"""

import re
from collections.abc import Generator
from typing import Any, TypeVar

from jaxinfer.text.checks import parse_json
from jaxinfer.text.parsing.markers import Markers, Write

T = TypeVar("T")
Parse = Generator[None, None, T]

_BLANKS = re.compile(r"\s*")
_STRING_BODY = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_BRACKETS = re.compile(r"[\s,:+\-.0-9Eaeflnrstu]*")  # punctuation, numbers, true, false and null


class Malformed(Exception):
    """The text is not what the parser expected, or ended too soon."""


class Reader:
    def __init__(self) -> None:
        self._text, self._place = "", 0
        self._fed = 0
        self._tape: list[str] | None = None
        self.ended = False

    def feed(self, text: str) -> None:
        self._text, self._place = self.unread + text, 0
        self._fed += len(text)

    @property
    def unread(self) -> str:
        return self._text[self._place :]

    @property
    def offset(self) -> int:
        """Characters read so far."""
        return self._fed - len(self._text) + self._place

    def take(self, count: int) -> str:
        text = self._text[self._place : self._place + count]
        self._place += len(text)
        if self._tape is not None:
            self._tape.append(text)
        return text

    def put_back(self, text: str) -> None:
        self._text, self._place = text + self.unread, 0

    def record(self) -> None:
        """Keep what is read from here on, in case it turns out to be plain text. Forgets any earlier recording."""
        self._tape = []

    @property
    def recording(self) -> str:
        return "".join(self._tape or ())

    def recorded(self) -> str:
        """End the recording."""
        text, self._tape = self.recording, None
        return text

    def peek(self, *options: str) -> Parse[str | None]:
        """The option that comes next, if one does. None of them may be the start of another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._place):
                    return option
            head = self._text[self._place : self._place + max(map(len, options), default=0)]
            if self.ended or not any(option.startswith(head) for option in options):
                return None
            yield

    def accept(self, *options: str) -> Parse[str | None]:
        if option := (yield from self.peek(*options)):
            self.take(len(option))
        return option

    def expect(self, literal: str) -> Parse[None]:
        """Read `literal`. Any whitespace, or none, may come before it and stand for its own."""
        for word in literal.split():
            yield from self.blanks()
            if not (yield from self.accept(word)):
                raise Malformed

    def run(self, characters: re.Pattern[str]) -> Parse[str]:
        """Read all that matches a pattern of the form `[...]*`."""
        parts = []
        while True:
            match = characters.match(self._text, self._place)
            assert match
            parts.append(self.take(match.end() - self._place))
            if self._place < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def blanks(self) -> Parse[str]:
        return self.run(_BLANKS)

    def character(self) -> Parse[str]:
        """The next character, left unread, or "" at the end."""
        while self._place == len(self._text) and not self.ended:
            yield
        return self._text[self._place : self._place + 1]

    def until(self, markers: Markers, write: Write) -> Parse[str | None]:
        """Hand the text before the next marker to `write` as it comes, and read that marker. None at the end."""
        while True:
            place, marker = markers.find(self._text, self._place)
            if marker is None and self.ended:
                place = len(self._text)
            if place > self._place:
                write(self.take(place - self._place))
            if marker or self.ended:
                return marker and self.take(len(marker))
            yield

    def text_before(self, markers: Markers) -> Parse[str]:
        parts: list[str] = []
        if not (yield from self.until(markers, parts.append)):
            raise Malformed
        return "".join(parts)

    def json_object(self) -> Parse[dict[str, Any]]:
        """Gives up at the first character that JSON cannot hold, so that a marker after a broken call is still seen."""
        yield from self.expect("{")
        parts, depth = ["{"], 1
        while depth:
            parts.append((yield from self.run(_BETWEEN_BRACKETS)))
            character = yield from self.character()
            if character not in ('"', "{", "[", "]", "}"):
                raise Malformed
            parts.append(self.take(1))
            if character == '"':
                yield from self._string_tail(parts)
            else:
                depth += 1 if character in "{[" else -1
        try:
            return parse_json("".join(parts))
        except ValueError:
            raise Malformed from None

    def _string_tail(self, parts: list[str]) -> Parse[None]:
        while True:
            parts.append((yield from self.run(_STRING_BODY)))
            character = yield from self.character()
            if character not in ('"', "\\"):
                raise Malformed
            parts.append(self.take(1))
            if character == '"':
                return
            yield from self.character()
            parts.append(self.take(1))
