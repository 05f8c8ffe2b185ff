"""Drafts from the sequence's own tokens: where its end occurred before, what followed is likely to follow again."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxinfer.speculation.lookup import NO_DRAFT

SHORTEST_MATCH, LONGEST_MATCH = 2, 8


@dataclass(frozen=True)
class NgramLookup:
    max_drafts: int

    def propose(self, history: Int[Array, "rows max_len"], lengths: Int[Array, " rows"]) -> Int[Array, "rows drafts"]:
        """After the longest match, and of those the latest. A copy that reaches the end goes round again."""
        max_len, newest = history.shape[1], lengths[:, None] - 1
        position = jnp.arange(max_len)
        padded = jnp.pad(history, ((0, 0), (LONGEST_MATCH, 0)), constant_values=NO_DRAFT)

        unbroken, matched = position < newest, jnp.zeros(history.shape, jnp.int32)
        for back in range(LONGEST_MATCH):
            shifted = padded[:, LONGEST_MATCH - back :][:, :max_len]
            unbroken &= shifted == jnp.take_along_axis(padded, newest + LONGEST_MATCH - back, axis=1, mode="clip")
            matched += unbroken
        longest, end = jnp.divmod((matched * max_len + position).max(axis=1, keepdims=True), max_len)

        sources = end + 1 + jnp.arange(self.max_drafts) % jnp.maximum(newest - end, 1)
        drafts = jnp.take_along_axis(history, sources, axis=1, mode="clip")
        return jnp.where(longest >= SHORTEST_MATCH, drafts, NO_DRAFT)
