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
        self._mesh = mesh
        self._lazies, self._tree = jax.tree.flatten(layout.lazy_params)
        specs = {lazy.spec for lazy in self._lazies}
        self._write = {spec: Program(mesh, _write, (spec, spec, WHOLE), spec, donate=(0,)) for spec in specs}
        zeros = [np.zeros(lazy.shape, abstract_param(lazy, mesh).dtype) for lazy in self._lazies]
        self.arrays = jax.tree.unflatten(
            self._tree, map(partial(place, mesh), zeros, (lazy.spec for lazy in self._lazies))
        )
        first = layout.read(layout.permanent).arrays if layout.permanent else [None] * len(zeros)
        self.fill(np.array(1, np.int32), first)  # so that no later one has to compile

    def fill(self, slot: np.ndarray, factors: Sequence[np.ndarray | None]) -> None:
        """`factors` are `Adapter.arrays`."""
        filled = []
        for lazy, array, given in zip(self._lazies, jax.tree.leaves(self.arrays), factors, strict=True):
            *parts, _, rank, width = lazy.shape
            padded = np.zeros((*parts, 1, rank, width), lazy.dtype)
            if given is not None:
                padded.reshape(-1, rank, width)[:, : given.shape[1]] = given
            inputs = put(self._mesh, padded.view(array.dtype), lazy.spec), put(self._mesh, slot, WHOLE)
            filled.append(self._write[lazy.spec](array, *inputs))
        self.arrays = jax.tree.unflatten(self._tree, filled)


def _write(array: Float[Array, "*parts slots rank width"], one: Array, slot: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, one, slot - 1, axis=array.ndim - 3)
