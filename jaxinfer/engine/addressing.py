"""On the device: from a step's inputs to each token's id, position and place in the cache."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxinfer.engine.inputs import Inputs
from jaxinfer.layers.batch import PageTable, Spans

Tables = Int[Array, "slots tables pages"]
"""Each slot's blocks. The last slot is a spare, for writes that mean nothing."""


class Upcoming(NamedTuple):
    """What each slot's next decode reads. The sampler writes it, so it need not visit the host."""

    tokens: Int[Array, "slots 1+drafts"]  # the newest, and what the drafter expects after it
    position: Int[Array, " slots"]  # of the newest


def add_pages(tables: Tables, new_pages: Int[Array, "pages 2+tables"]) -> Tables:
    slots, pages, blocks = new_pages[:, 0], new_pages[:, 1], new_pages[:, 2:]
    is_padding = blocks[:, 0] == 0
    return tables.at[jnp.where(is_padding, -1, slots), :, pages].set(blocks)


def address(
    inputs: Inputs, upcoming: Upcoming, tables: Tables, page_size: int
) -> tuple[Int[Array, " tokens"], Spans, tuple[PageTable, ...]]:
    slots, counts, lengths = inputs.slots, inputs.counts, chunk_lengths(inputs, upcoming.position)
    owner, spans, page_tables = place(slots, counts, lengths, len(inputs.tokens), tables, page_size)
    row = jnp.arange(len(inputs.tokens))
    in_a_decode = (row < spans.starts[-1]) & (inputs.lengths[owner] == 0)
    drawn = upcoming.tokens.at[slots[owner], row - spans.starts[owner]].get(mode="clip")
    return jnp.where(in_a_decode, drawn, inputs.tokens), spans, page_tables


def chunk_lengths(inputs: Inputs, newest: Int[Array, " slots"]) -> Int[Array, " seqs"]:
    """`inputs.lengths` with those of the decodes, which start at each slot's `newest` position."""
    decodes = (inputs.counts > 0) & (inputs.lengths == 0)
    return jnp.where(decodes, newest[inputs.slots] + inputs.counts, inputs.lengths)


def place(
    slots: Array, counts: Array, lengths: Array, bucket: int, tables: Tables, page_size: int
) -> tuple[Int[Array, " bucket"], Spans, tuple[PageTable, ...]]:
    """Lay the sequences' chunks out back to back. The first result says whose each row is."""
    ends, row = jnp.cumsum(counts), jnp.arange(bucket)
    live = row < ends[-1]
    owner = jnp.minimum((row[:, None] >= ends).sum(axis=1), len(ends) - 1)
    positions = jnp.where(live, row + (lengths - ends)[owner], 0)

    blocks = tables[slots[owner], :, positions // page_size]
    cache_indices = jnp.where(live[:, None], blocks * page_size + (positions % page_size)[:, None], 0)
    page_tables = tuple(PageTable(tables[slots, table], cache_indices[:, table]) for table in range(tables.shape[1]))
    return owner, Spans(positions, jnp.pad(ends, (1, 0)), lengths, (counts > 0).sum()[None]), page_tables
