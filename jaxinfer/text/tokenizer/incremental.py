"""Decoding a token at a time."""

import codecs
from collections.abc import Container, Sequence

from jaxinfer.text.tokenizer.base import Tokenizer


class Detokenizer:
    """Gives the text that each token adds after `prompt`, holding back an unfinished UTF-8 character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))  # a prompt of ids may end in mid-character
        self._at_start = tokenizer.pads_start and all(token in tokenizer.special_ids for token in prompt)

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        if self._at_start and text:
            self._at_start = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
