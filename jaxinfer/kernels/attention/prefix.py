"""Find the prefix that several of a step's sequences share, from their page tables, so that it can be read once."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxinfer.kernels.attention.layout import Layout


class SharedPrefix(NamedTuple):
    leader: Int[Array, ""]  # a sequence whose page table holds it
    length: Int[Array, ""]  # in tokens. It is whole pages, and ends before the chunk of any sequence that shares it
    by_sequence: Int[Array, " seqs"]  # `length` for those, and 0 for the others

    def by_token(self, layout: Layout) -> Int[Array, " tokens"]:
        """As `by_sequence`, with 0 for padding."""
        seq = (layout.starts[1:-1] <= jnp.arange(len(layout.positions))[:, None]).sum(axis=1)
        return jnp.where(layout.live, self.by_sequence[seq], 0)


def shared_prefix(
    layout: Layout, page_size: int, longest_chunk: int, fewest_tokens: int, least_gain: int
) -> SharedPrefix:
    """The prefix that saves the most reading, among the sequences with chunks of up to `longest_chunk` tokens.

    Its length is 0 unless `fewest_tokens` of the step's tokens share it, and it saves reading `least_gain` keys.
    """
    counts = jnp.diff(layout.starts)
    readers = jnp.where(counts <= longest_chunk, counts, 0)
    first_pages = layout.pages[:, 0]
    leader = jnp.argmax(((first_pages[:, None] == first_pages) * readers).sum(axis=1) * (readers > 0))

    page = jnp.arange(layout.pages.shape[1])
    in_common = jnp.where(layout.pages == layout.pages[leader], len(page), page).min(axis=1)
    reach = jnp.where(readers > 0, jnp.minimum(in_common, (layout.lengths - counts) // page_size), 0) * page_size
    reach = jnp.minimum(reach, reach[leader])  # past that, the leader's table is stale

    sharers = ((reach[:, None] <= reach) * readers).sum(axis=1)  # of each sequence's reach
    gain = jnp.where(sharers >= fewest_tokens, (sharers - 1) * reach, 0)
    length = jnp.where(gain.max() >= least_gain, reach[jnp.argmax(gain)], 0)
    return SharedPrefix(leader, length, jnp.where(reach >= length, length, 0))
