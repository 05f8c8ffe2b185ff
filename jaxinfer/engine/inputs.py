"""A step's inputs: packed into one array on the host, so that they cost one transfer, and unpacked on the device."""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxinfer.engine.scheduler import Work
from jaxinfer.engine.sizes import Sizes, bucket_for


class Inputs(NamedTuple):
    """Padding is all zeros. So are a decode's tokens and length, which only the device knows."""

    tokens: Int[Array, " tokens"]
    slots: Int[Array, " seqs"]  # each sequence's row of the page tables and of the sampler's state
    counts: Int[Array, " seqs"]  # of its tokens in this step
    lengths: Int[Array, " seqs"]  # those and all before them
    new_pages: Int[Array, "pages 2+tables"]  # as in `TableUpdates.entries`
    adapters: Int[Array, " tokens"] | None = None  # each token's slot, if the engine has any


class Read(NamedTuple):
    """Tokens for a draft model to read. They are placed by the sequence's newest, which only the device knows."""

    slot: int
    count: int  # type: ignore[assignment]
    ahead: int  # how far the last of them is past the newest: a draft's number, or below 0 while catching up


class DraftOrder(NamedTuple):
    """What a draft model or a head does before one step. Each array is the data ranks' parts, joined."""

    slots: np.ndarray  # [rows]; those that get drafts, then -1
    counts: np.ndarray  # [rows]; how many each gets
    reads: np.ndarray | None  # a whole model first catches up with these
    new_pages: np.ndarray | None  # the step's, which drafts may need before the forward pass has entered them


def field_sizes(bucket: int, sizes: Sizes) -> tuple[int, ...]:
    """Of `Inputs`, for a step of `bucket` tokens."""
    seqs = min(bucket, sizes.max_num_seqs)
    adapters = (bucket,) if sizes.adapter_slots else ()
    return bucket, seqs, seqs, seqs, most_new_pages(bucket, sizes) * (2 + sizes.groups.tables), *adapters


def most_new_pages(bucket: int, sizes: Sizes) -> int:
    return min(bucket, bucket // sizes.page_size + sizes.max_num_seqs)


def packed_size(bucket: int, sizes: Sizes) -> int:
    return sum(field_sizes(bucket, sizes))


def pack(ranks: Sequence[Work], new_pages: Sequence[list[list[int]]], bucket: int, sizes: Sizes) -> np.ndarray:
    """The data ranks' inputs, one after the other."""
    tokens_at, slots_at, counts_at, lengths_at, pages_at, *_, size = accumulate(field_sizes(bucket, sizes), initial=0)
    packed = np.zeros(len(ranks) * size, np.int32)
    for rank, work in enumerate(ranks):
        row = packed.data[rank * size :]
        slots = [sequence.memory.slot for sequence in work.decodes]
        counts = list(work.decodes.values())
        for chunk, first_row in work.placed_prefills():
            _write(row, tokens_at + first_row, chunk.sequence.tokens[chunk.start : chunk.end].tolist())
            row[lengths_at + len(slots)] = chunk.end
            slots.append(chunk.sequence.memory.slot)
            counts.append(chunk.end - chunk.start)
        _write(row, slots_at, slots)
        _write(row, counts_at, counts)
        if new_pages[rank]:
            _write(row, pages_at, list(chain.from_iterable(new_pages[rank])))
        if sizes.adapter_slots and counts:
            sequences = [*work.decodes, *(chunk.sequence for chunk in work.prefills)]
            _write(row, size - bucket, np.repeat([each.adapter_slot for each in sequences], counts).tolist())
    return packed


def unpack(packed: Int[Array, " size"], sizes: Sizes) -> Inputs:
    """One rank's."""
    bucket = next(bucket for bucket in sizes.token_buckets if packed_size(bucket, sizes) == len(packed))
    *borders, _ = accumulate(field_sizes(bucket, sizes))
    tokens, slots, counts, lengths, new_pages, *adapters = jnp.split(packed, borders)
    return Inputs(tokens, slots, counts, lengths, new_pages.reshape(-1, 2 + sizes.groups.tables), *adapters)


def pack_reads(ranks: Sequence[list[Read]], sizes: Sizes) -> np.ndarray:
    """A row for each read, and then zeros. The number of rows tells the device the bucket of tokens."""
    bucket = bucket_for(max(sum(read.count for read in reads) for reads in ranks), sizes.read_buckets)
    return pad_ranks(ranks, bucket, Read(0, 0, 0))


def pack_new_pages(ranks: Sequence[list[list[int]]], sizes: Sizes) -> np.ndarray:
    return pad_ranks(ranks, most_new_pages(sizes.max_step_tokens, sizes), [0] * (2 + sizes.groups.tables))


def pad_ranks(ranks: Iterable[list[Any]], width: int, filler: object) -> np.ndarray:
    """An input that has `width` entries for each data rank."""
    values = []
    for own in ranks:
        values += own + [filler] * (width - len(own))
    return np.array(values, np.int32)


def on_rank(rank: int, ranks: int, values: object, elsewhere: int) -> np.ndarray:
    """An input that holds `values` on one data rank."""
    own = np.asarray(values, np.int32)
    array = np.full((ranks, len(own)), elsewhere, np.int32)
    array[rank] = own
    return array.ravel()


def _write(row: memoryview, start: int, values: list[int]) -> None:
    """NumPy reads a list more slowly than `struct` does."""
    struct.pack_into(f"{len(values)}i", row, start * row.itemsize, *values)
