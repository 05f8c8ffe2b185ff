"""The slots on the devices. They lie apart from the model's params, and join them only for a forward pass."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.engine.adapters.layout import AdapterLayout
from jaxinfer.engine.compiled import WHOLE, Program, place, put
from jaxinfer.engine.params import Params, abstract_param

ADAPTERS = "adapters"  # the key of a layer's slots, beside those of its params


def with_slots(params: Params, slots: Params) -> Params:
    layers = {index: own | {ADAPTERS: slots[index]} for index, own in params["layers"].items()}
    return params | {"layers": layers}


class DeviceSlots:
    def __init__(self, layout: AdapterLayout, mesh: Mesh) -> None:
        self._layout, self._mesh = layout, mesh
        self._lazies, self._tree = jax.tree.flatten(layout.lazy_params)
        write = partial(_write, layout.slots, layout.rank)
        specs = {lazy.spec for lazy in self._lazies}
        self._write = {spec: Program(mesh, write, (spec, spec, WHOLE), spec, donate=(0,)) for spec in specs}
        zeros = [np.zeros(lazy.shape, abstract_param(lazy, mesh).dtype) for lazy in self._lazies]
        self.arrays = jax.tree.unflatten(
            self._tree, map(partial(place, mesh), zeros, (lazy.spec for lazy in self._lazies))
        )
        self.fill(np.array(1, np.int32), [None] * len(zeros))  # so that no later one has to compile

    def fill(self, slot: np.ndarray, factors: Sequence[np.ndarray | None]) -> None:
        """`factors` are `Adapter.arrays`."""
        slots, rank, filled = self._layout.slots, self._layout.rank, []
        for lazy, array, given in zip(self._lazies, jax.tree.leaves(self.arrays), factors, strict=True):
            padded = np.zeros((lazy.shape[0] // (slots * rank), rank, lazy.shape[1]), lazy.dtype)
            if given is not None:
                padded[:, : given.shape[1]] = given
            rows = put(self._mesh, padded.reshape(-1, lazy.shape[1]).view(array.dtype), lazy.spec)
            filled.append(self._write[lazy.spec](array, rows, put(self._mesh, slot, WHOLE)))
        self.arrays = jax.tree.unflatten(self._tree, filled)


def _write(slots: int, rank: int, array: Array, rows: Float[Array, "parts*rank width"], slot: Array) -> Array:
    by_slot = array.reshape(-1, slots, rank, array.shape[1])
    by_slot = lax.dynamic_update_index_in_dim(by_slot, rows.reshape(-1, rank, array.shape[1]), slot - 1, axis=1)
    return by_slot.reshape(array.shape)
