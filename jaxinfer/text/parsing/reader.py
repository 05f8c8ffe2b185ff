"""Lets a parser be written as if the whole text were there.

A parser is a generator. Where one of these methods needs text that has not arrived it yields, and `feed` resumes it.
So the outcome cannot depend on how the text was cut, and no character is read more than a few times.
"""

import re
from collections.abc import Generator, Sequence
from typing import TypeVar

from jaxinfer.text.parsing.markers import Markers, Write

T = TypeVar("T")
Parse = Generator[None, None, T]

_BLANKS = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser expected, or ended too soon."""


class Reader:
    """The `special` spellings are part of a marker only where `note_token` says that the model wrote that token."""

    def __init__(self, special: Sequence[str] = ()) -> None:
        self._text, self._place = "", 0
        self._fed = 0
        self._tape: list[str] | None = None
        self._special = special
        self._tokens: set[tuple[int, str]] = set()  # the offset and spelling of each special token
        self._hidden: set[int] = set()  # the offsets of the characters that `visible` leaves out
        self._hidden_end = 0
        self.hides = True
        self.ended = False

    def note_token(self, end: int, spelling: str, hidden: bool) -> None:
        """The text that ends at the offset `end`, which may not have been fed yet, is a special token."""
        self._tokens.add((end - len(spelling), spelling))
        if hidden:
            self._hidden.update(range(end - len(spelling), end))
            self._hidden_end = end

    def visible(self, text: str) -> str:
        """The text that has just been read, without its hidden tokens."""
        start = self.offset - len(text)
        if start >= self._hidden_end or not self.hides:
            return text
        return "".join(character for offset, character in enumerate(text, start) if offset not in self._hidden)

    def _is_marker(self, text: str, place: int) -> bool:
        start = self._fed - len(self._text) + place
        inside = (spelling for spelling in self._special if spelling in text)
        return all((start + text.index(spelling), spelling) in self._tokens for spelling in inside)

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
                    return option if self._is_marker(option, self._place) else None
            head = self._text[self._place : self._place + max(map(len, options), default=0)]
            if self.ended or not any(option.startswith(head) for option in options):
                return None
            yield

    def accept(self, *options: str) -> Parse[str | None]:
        if option := (yield from self.peek(*options)):
            self.take(len(option))
        return option

    def peek_word(self, *options: str) -> Parse[str | None]:
        """Read any whitespace first."""
        yield from self.blanks()
        return (yield from self.peek(*options))

    def accept_word(self, word: str) -> Parse[str | None]:
        yield from self.blanks()
        return (yield from self.accept(word))

    def expect(self, literal: str) -> Parse[None]:
        """Read `literal`. Any whitespace, or none, may come before it and stand for its own."""
        for word in literal.split():
            if not (yield from self.accept_word(word)):
                raise Malformed

    def copy(self, characters: re.Pattern[str], write: Write) -> Parse[None]:
        """Hand all that matches a pattern of the form `[...]*` to `write`, as it comes."""
        while True:
            match = characters.match(self._text, self._place)
            assert match
            write(self.take(match.end() - self._place))
            if self._place < len(self._text) or self.ended:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Parse[str]:
        parts: list[str] = []
        yield from self.copy(characters, parts.append)
        return "".join(parts)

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
            while marker and not self._is_marker(marker, place):
                place, marker = markers.find(self._text, place + 1)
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
