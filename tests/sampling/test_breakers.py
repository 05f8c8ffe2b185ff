"""The indexed search for DRY's breakers, against a scan of every token."""

import random
from collections import defaultdict

import numpy as np
import pytest

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import Breakers
from jaxinfer.sampling.breakers import MAX_BYTES, MAX_PATTERNS, MAX_TAIL

LETTERS = "abc é€"


class RandomVocabulary:
    """Pieces of a few letters' bytes, some empty and some repeated. It tokenizes by the longest piece."""

    def __init__(self, rng, size):
        text = "".join(rng.choices(LETTERS, k=2000)).encode()
        starts = rng.choices(range(len(text)), k=size)
        self.pieces = [bytes([byte]) for byte in sorted(set(text))]
        self.pieces += [text[start : start + rng.randrange(8)] for start in starts]
        rng.shuffle(self.pieces)
        self.size, self.reads = len(self.pieces), 0
        self._ids = {piece: token for token, piece in reversed(list(enumerate(self.pieces)))}

    def token_bytes(self, token):
        self.reads += 1
        return self.pieces[token]

    def encode_plain(self, text):
        return self.longest_first(text.encode())

    def longest_first(self, data):
        tokens = []
        while data:
            piece = next(data[:end] for end in range(8, 0, -1) if data[:end] in self._ids)
            data, tokens = data[len(piece) :], [*tokens, self._ids[piece]]
        return tokens

    def encode_bytes(self, data):
        """The parts of characters at either end are spelled apart from the text between them."""
        text = data.decode(errors="ignore").encode()
        parts = data.partition(text) if text else [data]
        return [token for part in parts for token in self.longest_first(part)]


def naive_breakers(strings, vocabulary, vocab_size):
    """The tokens that are breakers by themselves, and the tails that may follow each token that starts one."""
    singles, tails = set(), defaultdict(set)
    for wanted in (text.encode()[:MAX_BYTES] for text in strings if text):
        for token, piece in enumerate(vocabulary.pieces[:vocab_size]):
            if wanted in piece:
                singles.add(token)
                continue
            for split in range(1, min(len(wanted), len(piece) + 1)):
                if piece.endswith(wanted[:split]):
                    tails[token].add(tuple(vocabulary.encode_bytes(wanted[split:])[:MAX_TAIL]))
    return singles, tails


@pytest.mark.parametrize("seed", range(12))
def test_the_tables_hold_what_a_scan_of_every_token_finds(seed):
    rng = random.Random(seed)
    vocabulary = RandomVocabulary(rng, 300)
    strings = ["".join(rng.choices(LETTERS, k=rng.choice([0, 1, 2, 3, 6, 45]))) for _ in range(16)]
    vocab_size = vocabulary.size + rng.choice([-20, 0, 20])
    singles, tails = naive_breakers(strings, vocabulary, vocab_size)

    breakers = Breakers.from_strings(strings, vocabulary, vocab_size)
    of_group = defaultdict(set)
    for group, *tail in breakers.patterns[: breakers.size].tolist():
        of_group[group].add(tuple(token - 1 for token in tail if token))
    assert set(np.flatnonzero(breakers.single)) == singles
    assert {token: of_group[breakers.group[token]] for token in np.flatnonzero(breakers.group)} == tails
    assert breakers.size == sum(map(len, set(map(frozenset, tails.values()))))  # no two groups are alike
    assert vocabulary.reads == vocabulary.size


def test_too_many_ways_to_split_the_breakers_are_refused():
    with pytest.raises(InvalidRequest, match=f"in {MAX_PATTERNS + 1} ways"):
        Breakers.from_sequences([[token, token] for token in range(MAX_PATTERNS + 1)], 4096)
