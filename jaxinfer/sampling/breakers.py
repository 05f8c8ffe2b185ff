"""DRY's sequence breakers: from strings to token sequences, and from those to arrays of a fixed shape. No JAX."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling.vocabulary import Vocabulary

MAX_BYTES = 40  # of a string
MAX_TAIL = 20  # tokens after a sequence's first
MAX_PATTERNS = 2048

Tail = tuple[int, ...]
Family = tuple[np.ndarray, Tail]  # a sequence for each of these first tokens, all with the same tail


class Breakers(NamedTuple):
    """Thousands of tokens can start a sequence, so those that go on in the same ways are matched as one group."""

    single: Any  # bool [vocab]: the token is a breaker by itself
    group: Any  # int16 [vocab]: 0 if the token starts no longer sequence
    patterns: Any  # int32 [MAX_PATTERNS, 1 + MAX_TAIL]: a group and a tail, both padded with 0; ids are stored plus 1
    size: Any  # int32: patterns in use

    @staticmethod
    def from_sequences(sequences: Iterable[Sequence[int]], vocab_size: int) -> "Breakers":
        """Breakers that are token ids already, at most 21 to a sequence."""
        return _tabulate([(np.array([first]), tuple(tail)) for first, *tail in sequences], vocab_size)

    @staticmethod
    def from_strings(strings: Iterable[str], vocabulary: Vocabulary, vocab_size: int) -> "Breakers":
        """Every way in which the vocabulary can spell each string. `vocab_size` is the width of the logits."""
        return _tabulate([family for text in strings if text for family in _families(text, vocabulary)], vocab_size)


class _Index:
    """The bytes of all the tokens in one array, so that a string is looked for in every token at once."""

    END = -1  # follows each token

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = [vocabulary.token_bytes(token) for token in range(vocabulary.size)]
        lengths = np.array([len(piece) for piece in pieces])
        joined = np.frombuffer(b"".join(pieces), np.uint8).astype(np.int16)
        self._bytes = np.insert(joined, lengths.cumsum(), self.END)
        self._owner = np.repeat(np.arange(len(pieces), dtype=np.int32), lengths + 1)
        self.non_ascii: dict[bytes, int] = {}  # the lowest id of each piece that can be part of a character
        for token, piece in enumerate(pieces):
            if not piece.isascii():
                self.non_ascii.setdefault(piece, token)

    def search(self, wanted: bytes) -> tuple[np.ndarray, list[np.ndarray]]:
        """The tokens that hold `wanted`; and of the others, those that end with its first byte, its first two, ..."""
        after = np.flatnonzero(self._bytes == wanted[0]) + 1  # the place that follows each match so far
        endings = []
        for byte in wanted[1:]:
            following = self._bytes[after]
            endings.append(self._owner[after[following == self.END]])
            after = after[following == byte] + 1
        holders = self._owner[after]
        holds = np.zeros(self._owner[-1] + 1, bool)
        holds[holders] = True
        return holders, [tokens[~holds[tokens]] for tokens in endings]


_index = lru_cache(maxsize=4)(_Index)


def _families(text: str, vocabulary: Vocabulary) -> list[Family]:
    wanted = text.encode()[:MAX_BYTES]
    holders, endings = _index(vocabulary).search(wanted)
    families: list[Family] = [(holders, ())]
    for split, firsts in enumerate(endings, 1):
        if len(firsts) and (tail := _encode(wanted[split:], vocabulary)):
            families.append((firsts, tuple(tail[:MAX_TAIL])))
    return families


def _encode(data: bytes, vocabulary: Vocabulary) -> list[int] | None:
    """Tokenize bytes that may begin or end inside a character. None if the vocabulary cannot spell them."""
    text = data.decode(errors="ignore")
    if text.encode() == data:
        return vocabulary.encode_plain(text)
    before, after = data.split(text.encode(), 1) if text else (data, b"")
    first, last = _spell(before, vocabulary), _spell(after, vocabulary)
    return None if first is None or last is None else first + (vocabulary.encode_plain(text) if text else []) + last


def _spell(fragment: bytes, vocabulary: Vocabulary) -> list[int] | None:
    """Part of a character, in the longest tokens that fit."""
    if not fragment:
        return []
    tokens = _index(vocabulary).non_ascii
    for end in range(len(fragment), 0, -1):
        if fragment[:end] in tokens and (rest := _spell(fragment[end:], vocabulary)) is not None:
            return [tokens[fragment[:end]], *rest]
    return None


def _group(families: Sequence[Family], vocab_size: int) -> tuple[np.ndarray, list[list[Tail]]]:
    """Each token's group, numbered from 1 in the order of first mention, and the tails of each group in turn."""
    label = np.zeros(vocab_size, np.int32)  # an index into `ways`
    ways: list[frozenset[Tail]] = [frozenset()]
    labels = {ways[0]: 0}
    for firsts, tail in families:
        before = label[firsts]
        relabel = np.zeros(len(ways), np.int32)
        for old in np.flatnonzero(np.bincount(before)):
            grown = ways[old] | {tail}
            if grown not in labels:
                labels[grown] = len(ways)
                ways.append(grown)
            relabel[old] = labels[grown]
        label[firsts] = relabel[before]

    in_order = list(dict.fromkeys(chain.from_iterable(label[firsts].tolist() for firsts, _ in families)))
    number = np.zeros(len(ways), np.int32)
    number[in_order] = np.arange(1, len(in_order) + 1)
    return number[label], [sorted(ways[each]) for each in in_order]


def _tabulate(families: Iterable[Family], vocab_size: int) -> Breakers:
    single, longer = np.zeros(vocab_size, bool), []
    for firsts, tail in families:
        firsts = firsts[firsts < vocab_size]  # a tokenizer can have ids that the model lacks
        if tail:
            longer.append((firsts, tail))
        else:
            single[firsts] = True

    group, tails = _group(longer, vocab_size)
    rows = [(number, *(token + 1 for token in tail)) for number, own in enumerate(tails, 1) for tail in own]
    if len(rows) > MAX_PATTERNS:
        raise InvalidRequest(
            f"dry_sequence_breakers can be split into tokens in {len(rows)} ways, and the limit is {MAX_PATTERNS}; "
            "give fewer or shorter strings",
            "dry_sequence_breakers",
        )
    patterns = np.zeros((MAX_PATTERNS, 1 + MAX_TAIL), np.int32)
    for pattern, row in zip(patterns, rows, strict=False):
        pattern[: len(row)] = row
    return Breakers(single, group.astype(np.int16), patterns, np.int32(len(rows)))
