"""Decoding a token at a time."""

from codecs import utf_8_decode
from collections.abc import Container, Iterable, Sequence

from jaxinfer.text.tokenizer.base import Tokenizer


class Detokenizer:
    """Gives the text that each token adds after `prompt`, holding back an unfinished UTF-8 character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, skipped
        tail = b"".join(map(tokenizer.token_bytes, prompt[-3:]))  # a prompt of ids may end in mid-character
        self._held = tail[utf_8_decode(tail, "replace")[1] :]
        self._at_start = tokenizer.pads_start and all(token in tokenizer.special_ids for token in prompt)

    def add(self, token: int) -> str:
        return "" if token in self._skipped else self._decode(self._tokenizer.token_bytes(token))

    def extend(self, tokens: Iterable[int]) -> str:
        """What `add` would give for each, joined."""
        spell, skipped = self._tokenizer.token_bytes, self._skipped
        return self._decode(b"".join([spell(token) for token in tokens if token not in skipped]))

    def _decode(self, piece: bytes) -> str:
        data = self._held + piece
        text, used = utf_8_decode(data, "replace")
        self._held = data[used:]
        if self._at_start and text:
            self._at_start = False
            return text.removeprefix(" ")
        return text

    @property
    def pending(self) -> int:
        """The characters that the held bytes become if nothing completes them."""
        return len(self._held.decode(errors="replace"))

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
