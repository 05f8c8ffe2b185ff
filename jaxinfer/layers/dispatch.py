"""How tokens reach their experts, and how the results come back.

With `dp_attention`, tokens travel only along `data`: every device of a rank has all its tokens, and sends them to the
devices at its own place in the other ranks. Buffers have room for the worst routing, so no token is ever dropped.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float, Int, UInt

from jaxinfer.kernels.experts.assignments import argsort, combine, sort_by_expert
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.routing.spec import Routing
from jaxinfer.layers.sharding import Shards
from jaxinfer.parallel.mesh import DATA, EXPERT

Rows = Float[Array, "rows width"]
Parcels = UInt[Array, "rows size"]
"""The bits of each token's row and of its routing, side by side, so that one collective carries both."""
LocalExperts = Callable[[Rows, Routing], Rows]
"""This device's experts. The routing numbers them from 0, and any other number adds nothing to its row."""

ROWS_AT_ONCE = 4096  # of those that arrive. The kernels' temporaries are `top_k` times as large as their input
LEAST_SAVING = 2**20  # bytes. Below it, the ragged form's third collective would cost more time than it saves
LANES = 128


class Dispatcher(Protocol):
    def __call__(self, experts: LocalExperts, x: Rows, routing: Routing) -> Rows:
        """This device's term of the output for its own rank's tokens."""


@dataclass(frozen=True)
class InPlace:
    """The rank has every expert, so nothing travels."""

    shards: Shards
    local: int  # experts on a device

    def __call__(self, experts: LocalExperts, x: Rows, routing: Routing) -> Rows:
        return experts(x, _renumbered(routing, self.shards, self.local))


@dataclass(frozen=True)
class GatherScatter:
    """Every token visits every rank."""

    shards: Shards
    local: int

    def __call__(self, experts: LocalExperts, x: Rows, routing: Routing) -> Rows:
        def compute(parcels: Parcels, _: Array | int) -> Rows:
            rows, theirs = _unpack(parcels, x, routing)
            return experts(rows, _renumbered(theirs, self.shards, self.local))

        arrived = lax.all_gather(_pack(x, routing), DATA, tiled=True)
        return lax.psum_scatter(_in_rounds(compute, arrived, len(arrived), x), DATA, tiled=True)


@dataclass(frozen=True)
class RaggedAllToAll:
    """A token travels once to each device that has any of its experts, and one sum comes back from there."""

    shards: Shards
    local: int
    skips_empty_rounds: bool  # a GPU would wait for the host to learn how long such a loop is

    def __call__(self, experts: LocalExperts, x: Rows, routing: Routing) -> Rows:
        ranks, rank = self.shards.ranks, lax.axis_index(DATA)
        tokens, k = routing.chosen.shape
        destinations = self._destinations(routing.chosen)
        order, starts = sort_by_expert(destinations, ranks)
        outgoing = _pack(x, routing)[order[: tokens * min(k, ranks)] // k]

        # These go by sender and receiver. Both keep their rows back to back, in order of the other's rank.
        sizes = lax.all_gather(jnp.diff(starts), DATA)
        at_sender, at_receiver = sizes.cumsum(axis=1) - sizes, sizes.cumsum(axis=0) - sizes
        sent, received = sizes[rank], sizes[:, rank]
        filled = received.sum()

        def compute(parcels: Parcels, first: Array | int) -> Rows:
            rows, theirs = _unpack(parcels, x, routing)
            chosen, gates = _renumbered(theirs, self.shards, self.local)
            written = first + jnp.arange(len(rows)) < filled
            return experts(rows, Routing(jnp.where(written[:, None], chosen, -1), gates))

        room = lax.empty((ranks * tokens, outgoing.shape[1]), outgoing.dtype)
        arrived = lax.ragged_all_to_all(
            outgoing, room, at_sender[rank], sent, at_receiver[rank], received, axis_name=DATA
        )
        results = _in_rounds(compute, arrived, filled if self.skips_empty_rounds else len(arrived), x)
        room = lax.empty((len(outgoing), x.shape[1]), x.dtype)
        returned = lax.ragged_all_to_all(
            results, room, at_receiver[:, rank], received, at_sender[:, rank], sent, axis_name=DATA
        )
        places = argsort(order, order.size).reshape(tokens, k)
        terms = returned.at[places.T].get(mode="clip")
        return combine(terms, destinations, jnp.ones((tokens, k)), ranks).astype(x.dtype)

    def _destinations(self, chosen: Int[Array, "tokens k"]) -> Int[Array, "tokens k"]:
        """The rank that this device sends each choice to. -1 if another does, or an earlier choice goes there too."""
        rank, place = jnp.divmod(chosen // self.local, self.shards.ep)
        rank = jnp.where((chosen >= 0) & (place == lax.axis_index(EXPERT)), rank, -1)
        repeats = jnp.tril(rank[:, :, None] == rank[:, None, :], -1).any(axis=2)
        return jnp.where(repeats, -1, rank)


def choose_dispatcher(shards: Shards, hardware: Hardware, local: int, top_k: int, step_bytes: int) -> Dispatcher:
    """`step_bytes` are those of one rank's rows."""
    if shards.ranks == 1:
        return InPlace(shards, local)
    unwanted = (1 - 1 / shards.expert_groups) ** top_k  # the share of tokens with no expert on a given device
    if shards.ragged and unwanted * (shards.ranks - 1) * step_bytes >= LEAST_SAVING:
        return RaggedAllToAll(shards, local, skips_empty_rounds=hardware.platform == "tpu")
    return GatherScatter(shards, local)


def has_ragged_all_to_all(mesh: Mesh | AbstractMesh, hardware: Hardware) -> bool:
    """XLA has none for CPUs. Its GPU kernel writes straight to the memory of up to 8 cards of one process; anywhere
    else it stops for the host in every layer or, in later versions, fails as it runs."""
    if hardware.runs_on_cpu or hardware.unsupported or not isinstance(mesh, Mesh):
        return False
    devices = list(mesh.devices.flat)
    if hardware.platform == "tpu":
        return len({getattr(device, "slice_index", 0) for device in devices}) == 1
    on_nvlink = re.search(r"SXM|HBM3|H200$|B[23]00", hardware.chip) is not None
    return on_nvlink and len(devices) <= 8 and len({device.process_index for device in devices}) == 1


def rows_at_once(shards: Shards, tokens: int) -> int:
    """What one call of the experts' kernel is given in a step of `tokens`."""
    return tokens if shards.ranks == 1 else min(shards.ranks * tokens, ROWS_AT_ONCE)


def _renumbered(routing: Routing, shards: Shards, local: int) -> Routing:
    if shards.expert_groups == 1:
        return routing
    return routing._replace(chosen=routing.chosen - lax.axis_index(shards.expert_axes) * local)


def _in_rounds(
    compute: Callable[[Parcels, Array | int], Rows], parcels: Parcels, used: Array | int, like: Rows
) -> Rows:
    """The results of the first `used` parcels. `compute` takes a run of them, and the number of its first."""
    if len(parcels) <= ROWS_AT_ONCE:
        return compute(parcels, 0)

    def one_round(number: Array, results: Rows) -> Rows:
        first = jnp.minimum(number * ROWS_AT_ONCE, len(parcels) - ROWS_AT_ONCE)  # the last may overlap the one before
        rows = compute(lax.dynamic_slice_in_dim(parcels, first, ROWS_AT_ONCE), first)
        return lax.dynamic_update_slice_in_dim(results, rows, first, axis=0)

    rounds = (used + ROWS_AT_ONCE - 1) // ROWS_AT_ONCE
    return lax.fori_loop(0, rounds, one_round, lax.empty((len(parcels), like.shape[1]), like.dtype))


def _pack(x: Rows, routing: Routing) -> Parcels:
    bits = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    parcels = jnp.concatenate([part.view(bits) for part in (x, *routing)], axis=1)
    return jnp.pad(parcels, ((0, 0), (0, -parcels.shape[1] % LANES)))


def _unpack(parcels: Parcels, like: Rows, routing: Routing) -> tuple[Rows, Routing]:
    """`like` and `routing` give the types and widths."""
    parts, start = [], 0
    for part in (like, *routing):
        end = start + part.shape[1] * part.dtype.itemsize // parcels.dtype.itemsize
        parts.append(parcels[:, start:end].view(part.dtype))
        start = end
    return parts[0], Routing(*parts[1:])
