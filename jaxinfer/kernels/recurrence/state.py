"""What a recurrent layer remembers, and where a step's tokens lie.

A matrix cannot give a token back, yet a step's last tokens may turn out not to count: they are drafts, or the draw was
put off. So those are left *pending*, and the next step, which knows where it starts, absorbs the ones that stand.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class State(NamedTuple):
    """A row for each slot, and for each snapshot. A *ring* of n entries holds position p at p mod n."""

    matrix: Float[Array, "rows heads value_dim key_dim"]
    absorbed: Int[Array, " rows"]  # how many tokens the matrix stands for
    pending: Float[Array, "rows 1+drafts width"]  # a ring of each token's keys, updates and decays
    inputs: Float[Array, "rows taps+drafts channels"]  # a ring of what went into the convolution


@dataclass(frozen=True)
class RecurrenceSpec:
    """One layer, as one device sees it. Neighbouring heads share their queries and keys."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    corrects: bool  # the delta rule: a token stores only what the state does not already predict

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    def state_shape(self, rows: int, drafts: int) -> State:
        def floats(*shape: int) -> Array:
            return jax.ShapeDtypeStruct((rows, *shape), jnp.float32)  # type: ignore[return-value]

        return State(
            matrix=floats(self.heads, self.value_dim, self.key_dim),
            absorbed=jax.ShapeDtypeStruct((rows,), jnp.int32),  # type: ignore[arg-type]
            pending=floats(1 + drafts, self.key_width + self.value_width + self.heads),
            inputs=floats(self.taps + drafts, 2 * self.key_width + self.value_width),
        )


class Chunks(NamedTuple):
    """The sequences' chunks back to back, then padding. The first three fields are as in attention's `Layout`."""

    positions: Int[Array, " tokens"]
    starts: Int[Array, " seqs+1"]
    lengths: Int[Array, " seqs"]
    rows: Int[Array, " seqs"]  # of the state

    @property
    def counts(self) -> Int[Array, " seqs"]:
        return jnp.diff(self.starts)

    @property
    def firsts(self) -> Int[Array, " seqs"]:
        """The position at which each chunk begins."""
        return self.lengths - self.counts

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return jnp.arange(len(self.positions)) < self.starts[-1]

    @property
    def owners(self) -> Int[Array, " tokens"]:
        """Each token's sequence."""
        return (jnp.arange(len(self.positions))[:, None] >= self.starts[1:-1]).sum(axis=1)

    @property
    def offsets(self) -> Int[Array, " tokens"]:
        """Each token's place in its chunk."""
        return jnp.arange(len(self.positions)) - self.starts[self.owners]

    def read(self, ring: Array, positions: Int[Array, "seqs n"]) -> Float[Array, "seqs n width"]:
        return ring[self.rows[:, None], positions % ring.shape[1]]

    def write(self, ring: Array, values: Float[Array, "tokens width"]) -> Array:
        """Each chunk's last tokens, as many as fit."""
        rows, size, _ = ring.shape
        kept = self.live & (self.lengths[self.owners] - self.positions <= size)
        return ring.at[jnp.where(kept, self.rows[self.owners], rows), self.positions % size].set(values, mode="drop")
