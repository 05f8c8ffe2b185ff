"""A step's inputs: packed into one array on the host, so that they cost one transfer, and unpacked on the device."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxinfer.engine.scheduler import Chunk
from jaxinfer.engine.sizes import Sizes

DRAWN = -1  # in place of a token that the last step drew and the host has not seen yet
IMAGE = -2  # in place of a token whose embedding is waiting in the hidden buffer


class Inputs(NamedTuple):
    tokens: Int[Array, " tokens"]
    cache_slots: Int[Array, " tokens"]  # page * page_size + offset
    slots: Int[Array, " seqs"]  # each sequence's row of the page table and of the sampler's state
    counts: Int[Array, " seqs"]
    lengths: Int[Array, " seqs"]


def packed_size(bucket: int, sizes: Sizes) -> int:
    return 2 * bucket + 3 * min(bucket, sizes.max_num_seqs)


def pack(ranks: Sequence[Sequence[Chunk]], bucket: int, sizes: Sizes, image_tokens: int = 0) -> np.ndarray:
    """One row for each data rank. Padding is all zeros: token 0, written to page 0."""
    packed = np.zeros((len(ranks), packed_size(bucket, sizes)), np.int32)
    size = sizes.page_size
    for row, chunks in zip(packed, ranks, strict=True):
        tokens: list[int] = []
        cache_slots: list[int] = []
        slots, counts, lengths = [], [], []
        for sequence, start, end, _ in chunks:
            pages = sequence.pages
            slots.append(sequence.slot)
            counts.append(end - start)
            lengths.append(end)
            if start >= len(sequence.tokens):  # the common case, kept short
                tokens.append(DRAWN)
                cache_slots.append(pages[start // size] * size + start % size)
                continue
            offset = len(tokens) - start
            tokens += sequence.tokens[start:end]
            cache_slots += [pages[p // size] * size + p % size for p in range(start, end)]
            for image in sequence.request.images:
                for position in range(max(start, image.start), min(end, image.start + image_tokens)):
                    tokens[offset + position] = IMAGE
        places = (0, bucket, *range(2 * bucket, len(row), min(bucket, sizes.max_num_seqs)))
        columns: list[list[Any]] = [tokens, cache_slots, slots, counts, lengths]
        for place, values in zip(places, columns, strict=True):  # NumPy reads a list more slowly than `struct` does
            struct.pack_into(f"{len(values)}i", row.data, place * row.itemsize, *values)
    return packed.ravel()


def unpack(packed: Int[Array, " size"], sizes: Sizes) -> Inputs:
    bucket = next(bucket for bucket in sizes.token_buckets if packed_size(bucket, sizes) == len(packed))
    return Inputs(packed[:bucket], packed[bucket : 2 * bucket], *jnp.split(packed[2 * bucket :], 3))
