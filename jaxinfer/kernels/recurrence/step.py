"""One step of a recurrence, for decodes and prefills together.

A *short* chunk, such as a decode with its drafts, stays pending as a whole, and all of them are solved side by side.
A long one is scanned in runs, and leaves only its last token pending.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.recurrence.chunked import Increment, Keys, Matrices, Tokens, Values, solve
from jaxinfer.kernels.recurrence.state import Chunks, State


class RecurrenceBackend(Protocol):
    def advance(
        self, matrices: Matrices, increments: Increment, cues: Keys, chunks: Chunks, hardware: Hardware
    ) -> tuple[Matrices, Values]:
        """Apply each sequence's increment to its matrix, and give what that then recalls. Padding gets anything."""

    def scan(
        self, matrices: Matrices, tokens: Tokens, chunks: Chunks, wanted: Bool[Array, " seqs"], hardware: Hardware
    ) -> tuple[Matrices, Values, Values]:
        """Absorb all but the last token of the `wanted` chunks. Gives outputs and updates, and anything for others."""


def recur(
    backend: RecurrenceBackend, tokens: Tokens, state: State, chunks: Chunks, hardware: Hardware
) -> tuple[Values, State]:
    """A chunk may start anywhere among its sequence's pending tokens or right after them, or else at 0."""
    bucket, width = len(tokens.v), min(state.pending.shape[1], len(tokens.v))
    places = jnp.minimum(chunks.starts[:-1, None] + jnp.arange(width), bucket - 1)
    short = jax.tree.map(lambda part: part[places], tokens).only(jnp.arange(width) < chunks.counts[:, None])
    matrices, recalled = backend.advance(state.matrix, _standing(state, tokens, chunks), short.cues, chunks, hardware)
    outputs, updates = (part[chunks.owners, jnp.minimum(chunks.offsets, width - 1)] for part in solve(short, recalled))

    is_long = chunks.counts > width
    if bucket > width:
        matrices, long_outputs, long_updates = backend.scan(matrices, tokens, chunks, is_long, hardware)
        scanned = is_long[chunks.owners, None, None]
        outputs, updates = jnp.where(scanned, long_outputs, outputs), jnp.where(scanned, long_updates, updates)

    rows = jnp.where(chunks.counts > 0, chunks.rows, len(matrices))
    absorbed = state.absorbed.at[rows].set(jnp.where(is_long, chunks.lengths - 1, chunks.firsts), mode="drop")
    records = jnp.concatenate([part.reshape(bucket, -1) for part in (tokens.k, updates, tokens.decay)], axis=1)
    state = state._replace(matrix=matrices, absorbed=absorbed, pending=chunks.write(state.pending, records))
    return jnp.where(chunks.live[:, None, None], outputs, 0), state


def _standing(state: State, like: Tokens, chunks: Chunks) -> Increment:
    """What takes each matrix to the start of its chunk. For a new sequence, that wipes it."""
    positions = state.absorbed[chunks.rows, None] + jnp.arange(state.pending.shape[1])
    key_width, value_width = like.k[0].size, like.v[0].size
    keys, updates, decay = jnp.split(chunks.read(state.pending, positions), [key_width, key_width + value_width], -1)
    keys, updates = keys.reshape(*positions.shape, *like.k.shape[1:]), updates.reshape(*decay.shape, -1)
    increment = Increment.of(keys, updates, decay, taken=positions < chunks.firsts[:, None])
    return increment._replace(retained=jnp.where(chunks.firsts[:, None] > 0, increment.retained, 0))
