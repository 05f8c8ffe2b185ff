"""How tokens reach their experts, and how the results come back."""

from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.kernels.routing.spec import Routing
from jaxinfer.layers.sharding import Shards
from jaxinfer.parallel.mesh import DATA

Rows = Float[Array, "rows width"]
LocalExperts = Callable[[Rows, Routing], Rows]
"""This device's experts. The routing numbers them from 0, and a row is given zeros for any other number."""

ROWS_AT_ONCE = 4096  # of other ranks' tokens. The kernels' temporaries are `top_k` times as large as their input


class Dispatcher(Protocol):
    def __call__(self, experts: LocalExperts, x: Rows, routing: Routing, shards: Shards, local: int) -> Rows:
        """This device's term of the output for its own rank's tokens. Each device holds `local` experts."""


def stay(experts: LocalExperts, x: Rows, routing: Routing, shards: Shards, local: int) -> Rows:
    """The rank has every expert, and each of its devices has every token."""
    return experts(x, _renumbered(routing, shards, local))


def gather_and_scatter(experts: LocalExperts, x: Rows, routing: Routing, shards: Shards, local: int) -> Rows:
    """Every token visits every rank."""
    x, chosen, gates = lax.all_gather((x, *routing), DATA, tiled=True)
    y = _in_rounds(experts, x, _renumbered(Routing(chosen, gates), shards, local), len(x))
    return lax.psum_scatter(y, DATA, tiled=True)


def choose_dispatcher(shards: Shards) -> Dispatcher:
    return stay if shards.ranks == 1 else gather_and_scatter


def _renumbered(routing: Routing, shards: Shards, local: int) -> Routing:
    if shards.expert_groups == 1:
        return routing
    return routing._replace(chosen=routing.chosen - lax.axis_index(shards.expert_axes) * local)


def _in_rounds(experts: LocalExperts, x: Rows, routing: Routing, used: Int[Array, ""] | int) -> Rows:
    """Replace the first `used` rows by their results, a few at a time."""
    if len(x) <= ROWS_AT_ONCE:
        return experts(x, routing)

    def one_round(number: Array, x: Rows) -> Rows:
        first = jnp.minimum(number * ROWS_AT_ONCE, len(x) - ROWS_AT_ONCE)  # the last may overlap the one before
        rows, chosen, gates = (lax.dynamic_slice_in_dim(each, first, ROWS_AT_ONCE) for each in (x, *routing))
        done = (first + jnp.arange(ROWS_AT_ONCE) < number * ROWS_AT_ONCE)[:, None]
        y = experts(rows, Routing(jnp.where(done, -1, chosen), gates))
        return lax.dynamic_update_slice_in_dim(x, jnp.where(done, rows, y), first, axis=0)

    return lax.fori_loop(0, (used + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE, one_round, x)
