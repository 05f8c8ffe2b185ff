"""`bad_words` and `allowed_token_ids`, as a constraint on top of any other."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Self

import numpy as np

from jaxinfer.engine.request import Constraint
from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.checks import token_ids
from jaxinfer.text.tokenizer import NoTokenizer, Tokenizer

Tokens = tuple[int, ...]


def token_mask(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    """In the layout of `Constraint.fill_mask`. Ids beyond the vocabulary are left out."""
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[[token for token in tokens if token < vocab_size]] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class Bans:
    """What one request's choices may not write."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> None:
        if params.bad_words and isinstance(tokenizer, NoTokenizer):
            raise NoTokenizer.refusal("a word", "bad_words")
        self.after: dict[Tokens, list[int]] = defaultdict(list)  # the tokens that would complete a word
        for word in params.bad_words:
            for *start, last in _spellings(word, tokenizer):
                if last < vocab_size:
                    self.after[tuple(start)].append(last)
        self.allowed = ~token_mask(self.after.pop((), ()), vocab_size)
        if params.allowed_token_ids:
            self.allowed &= token_mask(token_ids(params.allowed_token_ids, vocab_size, "allowed_token_ids"), vocab_size)
        self.lengths = sorted(set(map(len, self.after)))


def _spellings(word: str, tokenizer: Tokenizer) -> set[Tokens]:
    bare = word.lstrip(" ") or word
    return {tuple(tokens) for text in (bare, " " + bare) if (tokens := tokenizer.encode_inside(text, True))}


class BanConstraint:
    def __init__(self, bans: Bans, inner: Constraint | None) -> None:
        self._bans, self._inner = bans, inner
        self._recent: Tokens = ()  # the end of the output
        self.exhausted = False  # the last mask allowed nothing, which ends the choice

    @property
    def failure(self) -> InvalidRequest | None:
        return getattr(self._inner, "failure", None)

    def fill_mask(self, mask: np.ndarray) -> None:
        if self._inner:
            self._inner.fill_mask(mask)
        mask &= self._bans.allowed
        for length in self._bans.lengths:
            for token in self._bans.after.get(self._recent[-length:], ()):
                mask.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)
        self.exhausted = not mask.any() and self.failure is None

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        if self._bans.lengths:
            self._recent = (*self._recent, token)[-self._bans.lengths[-1] :]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._inner = self._inner and self._inner.copy()
        return twin
