"""One request, and its timing."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol


class Chat(NamedTuple):
    """A user's message, which goes through the model's chat template and is answered greedily."""

    message: str


Prompt = str | list[int] | Chat


class Piece(NamedTuple):
    """Tokens that arrived together."""

    time: float
    tokens: float  # a fraction where a server counts only the whole reply's


class Stream(NamedTuple):
    """One request as its client saw it, in `time.perf_counter` seconds."""

    prompt_tokens: int
    sent: float
    pieces: list[Piece]

    def gaps(self) -> Iterator[float]:
        """The time between tokens. Those of one piece share the wait for it."""
        for early, late in pairwise(self.pieces):
            yield from [(late.time - early.time) / late.tokens] * max(1, round(late.tokens))


class Client(Protocol):
    def generate(self, prompt: Prompt, tokens: int) -> Stream:
        """Generate exactly so many tokens."""

    def tokenize(self, text: str) -> list[int]: ...
