"""What the sampler needs to know of a tokenizer."""

from collections.abc import Hashable
from typing import Protocol


class Vocabulary(Hashable, Protocol):
    """Must not change, since what is derived from it is cached."""

    @property
    def size(self) -> int: ...

    def token_bytes(self, token: int, /) -> bytes:
        """The bytes that a token stands for, with special tokens spelled out."""

    def encode_plain(self, text: str, /) -> list[int]:
        """Tokenize with no BOS and without recognising special tokens."""
