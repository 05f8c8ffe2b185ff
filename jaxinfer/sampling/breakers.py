"""DRY's sequence breakers: from strings to token sequences, and from those to arrays of a fixed shape. No JAX."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling.vocabulary import Vocabulary

MAX_BYTES = 40  # of a string
MAX_TAIL = 20  # tokens after a sequence's first
MAX_PATTERNS = 2048

Tail = tuple[int, ...]
Family = tuple[Sequence[int], Tail]  # a sequence for each of these first tokens, all with the same tail


class Breakers(NamedTuple):
    """Thousands of tokens can start a sequence, so those that go on in the same ways are matched as one group."""

    single: Any  # bool [vocab]: the token is a breaker by itself
    group: Any  # int16 [vocab]: 0 if the token starts no longer sequence
    patterns: Any  # int32 [MAX_PATTERNS, 1 + MAX_TAIL]: a group and a tail, both padded with 0; ids are stored plus 1
    size: Any  # int32: patterns in use

    @staticmethod
    def from_sequences(sequences: Iterable[Sequence[int]], vocab_size: int) -> "Breakers":
        """Breakers that are token ids already, at most 21 to a sequence."""
        return _tabulate([([first], tuple(tail)) for first, *tail in sequences], vocab_size)

    @staticmethod
    def from_strings(strings: Iterable[str], vocabulary: Vocabulary, vocab_size: int) -> "Breakers":
        """Every way in which the vocabulary can spell each string. `vocab_size` is the width of the logits."""
        return _tabulate([family for text in strings if text for family in _families(text, vocabulary)], vocab_size)


@lru_cache(maxsize=4)
def _pieces(vocabulary: Vocabulary) -> list[bytes]:
    return [vocabulary.token_bytes(token) for token in range(vocabulary.size)]


@lru_cache(maxsize=256)
def _families(text: str, vocabulary: Vocabulary) -> list[Family]:
    wanted = text.encode()[:MAX_BYTES]
    starts = tuple(wanted[:split] for split in range(1, len(wanted)))
    pieces = _pieces(vocabulary)
    families: list[Family] = [([token for token, piece in enumerate(pieces) if wanted in piece], ())]
    partial = [token for token, piece in enumerate(pieces) if piece.endswith(starts) and wanted not in piece]
    for start in starts:
        firsts = [token for token in partial if pieces[token].endswith(start)]
        if firsts and (tail := _encode(wanted[len(start) :], vocabulary)):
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
    pieces = _pieces(vocabulary)
    for end in range(len(fragment), 0, -1):
        if fragment[:end] in pieces and (rest := _spell(fragment[end:], vocabulary)) is not None:
            return [pieces.index(fragment[:end]), *rest]
    return None


def _tabulate(families: Iterable[Family], vocab_size: int) -> Breakers:
    single, group = np.zeros(vocab_size, bool), np.zeros(vocab_size, np.int16)
    tails: defaultdict[int, set[Tail]] = defaultdict(set)
    for firsts, tail in families:
        firsts = [token for token in firsts if token < vocab_size]  # a tokenizer can have ids that the model lacks
        if not tail:
            single[firsts] = True
            continue
        for token in firsts:
            tails[token].add(tail)

    groups: dict[frozenset[Tail], int] = {}
    numbers = [groups.setdefault(frozenset(ways), len(groups) + 1) for ways in tails.values()]
    rows = [(number, *(token + 1 for token in tail)) for ways, number in groups.items() for tail in sorted(ways)]
    if len(rows) > MAX_PATTERNS:
        raise InvalidRequest(
            f"dry_sequence_breakers can be split into tokens in {len(rows)} ways, and the limit is {MAX_PATTERNS}; "
            "give fewer or shorter strings",
            "dry_sequence_breakers",
        )
    group[list(tails)] = numbers
    patterns = np.zeros((MAX_PATTERNS, 1 + MAX_TAIL), np.int32)
    for pattern, row in zip(patterns, rows, strict=False):
        pattern[: len(row)] = row
    return Breakers(single, group, patterns, np.int32(len(rows)))
