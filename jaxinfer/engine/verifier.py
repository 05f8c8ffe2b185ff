"""The compiled programs that surround the sampler when there is a drafter.

A decode's chunk is its newest token and its drafts, so it has logits for each. The sampler draws from them in order,
as it would in as many steps, and a row drops out at the first draw that is not its draft. Nothing is ever undone.
"""

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.engine.addressing import Upcoming
from jaxinfer.engine.compiled import RANK, WHOLE, Program, gather_ranks


class Verifier:
    def __init__(self, mesh: Mesh) -> None:
        self.split = Program(mesh, _split, RANK, RANK)
        self.still_right = Program(mesh, _still_right, RANK, RANK)
        self.drafts = Program(mesh, _drafts, RANK, WHOLE)


def _split(logits: Float[Array, "positions*rows vocab"], slots: Int[Array, " rows"]) -> list[Array]:
    return jnp.split(logits, len(logits) // len(slots))


def _still_right(upcoming: Upcoming, slots: Int[Array, " rows"], draft: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """The slots whose last draw was their draft of this number, and -1 for the others. Number 0 means no draft."""
    tokens = upcoming.tokens
    return jnp.where((draft > 0) & (tokens[slots, 0] == tokens[slots, draft]), slots, -1)


def _drafts(upcoming: Upcoming, slots: Int[Array, " rows"]) -> Int[Array, "ranks*rows drafts"]:
    return gather_ranks(upcoming.tokens[slots, 1:])
