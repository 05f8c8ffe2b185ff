"""The device's side of speculation: what every drafter does in a step, and the drafter that needs no weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxinfer.engine.compiled import RANK, WHOLE, Program, Shape, abstract_input, gather_ranks, put
from jaxinfer.engine.forward import Cache
from jaxinfer.engine.inputs import DraftOrder
from jaxinfer.engine.params import Params
from jaxinfer.engine.sampler import SamplerState
from jaxinfer.engine.sizes import Sizes
from jaxinfer.sampling.schedule import Schedule
from jaxinfer.sampling.state import gather, take
from jaxinfer.speculation.lookup import Lookup


class Arrays(NamedTuple):
    """What the runner lends a drafter, and takes back."""

    params: Params  # the target's
    cache: Cache
    sampler_state: SamplerState  # drafts go in its `upcoming`, where the next forward pass finds them
    own: Any  # the drafter's weights and cache


class Drafter(Protocol):
    """Only speed depends on it. A draft is kept if the sampler draws that very token, so the output is the same."""

    @property
    def lazy_params(self) -> Params: ...

    def allocate(self, params: Params) -> Any:
        """`Arrays.own`."""

    def draft(self, arrays: Arrays, order: DraftOrder, schedule: Schedule, mask: jax.Array | None) -> Arrays:
        """Before the forward pass. The last two are as for `Sampler.sample`."""

    def follow(self, arrays: Arrays, packed: np.ndarray, slots: np.ndarray | None) -> tuple[Arrays, jax.Array | None]:
        """After the sampler has drawn for `slots`. Guesses that cost nothing are made now, and given to the host."""

    def shapes(self, arrays: Arrays) -> Iterator[Shape]:
        """All that it can compile. The arrays are abstract, and lack `own`."""


class LookupDrafter:
    """Guesses after every step, so that the host can judge it without checking any."""

    def __init__(self, mesh: Mesh, sizes: Sizes, lookup: Lookup) -> None:
        self._mesh, self._sizes = mesh, sizes
        self._propose = Program(mesh, partial(_propose, lookup), RANK, (RANK, WHOLE), donate=(0,))
        self.lazy_params: Params = {}

    def allocate(self, params: Params) -> None:
        return None

    def draft(self, arrays: Arrays, order: DraftOrder, schedule: Schedule, mask: jax.Array | None) -> Arrays:
        return arrays

    def follow(self, arrays: Arrays, packed: np.ndarray, slots: np.ndarray | None) -> tuple[Arrays, jax.Array | None]:
        if slots is None:
            return arrays, None
        sampler_state, guesses = self._propose(arrays.sampler_state, put(self._mesh, slots))
        guesses.copy_to_host_async()
        return arrays._replace(sampler_state=sampler_state), guesses

    def shapes(self, arrays: Arrays) -> Iterator[Shape]:
        for rows in self._sizes.row_buckets:
            slots = abstract_input(self._mesh, RANK, (rows,))
            yield Shape(f"lookup, {rows} rows", self._propose, (arrays.sampler_state, slots))


def _propose(lookup: Lookup, sampler_state: SamplerState, slots: Int[Array, " rows"]) -> tuple[SamplerState, Array]:
    state, upcoming = sampler_state
    rows, vocab_size = gather(state, slots), state.settings.bias.shape[1]
    drafts = lookup.propose(take(state.history, rows.slots), rows.length)
    tokens = upcoming.tokens.at[slots, 1:].set(jnp.clip(drafts, 0, vocab_size - 1))  # slot -1 is the spare
    return SamplerState(state, upcoming._replace(tokens=tokens)), gather_ranks(drafts)
