"""The param tree's way onto the devices, and its way to and from the user."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinfer.errors import InvalidOption
from jaxinfer.layers.scope import Lazy
from jaxinfer.progress import track

Params = dict[Any, Any]
READERS = 4  # each holds one device's slice of one weight on the host


class HugePages:
    """Room for a CPU's smaller weights, side by side.

    NumPy asks Linux for huge pages only for an array of 4 MiB or more. Without them, a decode step spends a tenth of
    its time translating addresses.
    """

    SIZES = range(2**16, 2**23)  # in bytes, of the arrays that are moved
    SLAB, ALIGNMENT = 2**26, 64  # JAX would copy an array that is not aligned

    def __init__(self) -> None:
        self._free, self._lock = np.empty(0, np.uint8), threading.Lock()

    def move(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes not in self.SIZES:
            return array
        with self._lock:
            if len(self._free) < array.nbytes + self.ALIGNMENT:
                self._free = np.empty(self.SLAB, np.uint8)
            start = -self._free.ctypes.data % self.ALIGNMENT
            _, room, self._free = np.split(self._free, [start, start + array.nbytes])
        moved = room.view(array.dtype).reshape(array.shape)
        moved[...] = array
        return moved


def abstract_param(lazy: Lazy, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """A weight as the step takes it."""
    dtype = np.uint16 if lazy.as_bits else lazy.dtype
    return jax.ShapeDtypeStruct(lazy.shape, dtype, sharding=NamedSharding(mesh, lazy.spec))


def shard_of(lazy: Lazy, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """What one device holds of it."""
    whole = abstract_param(lazy, mesh)
    return jax.ShapeDtypeStruct(whole.sharding.shard_shape(whole.shape), whole.dtype)


def head_params(params: Params) -> Params:
    """What `Programs.head` takes. The embedding is there for the models that tie the two."""
    return {"embed": params["embed"], "head": params["head"]}


def load_params(lazy_params: Params, mesh: Mesh, progress: bool = False) -> Params:
    """Read each local device's slices straight from the files."""
    leaves, tree = jax.tree.flatten(lazy_params)
    readers = ThreadPoolExecutor(READERS)
    try:
        arrays = readers.map(partial(_load, mesh=mesh, huge_pages=HugePages()), leaves)
        return jax.tree.unflatten(tree, track(arrays, len(leaves), "Loading weights", progress))
    finally:
        readers.shutdown(cancel_futures=True)


def public_params(params: Params, lazy_params: Params) -> Params:
    """The same memory, with each weight in its real type."""
    return jax.tree.map(lambda array, lazy: _view(array, lazy.dtype), params, lazy_params)


def adopt_params(tree: Params, lazy_params: Params, mesh: Mesh) -> Params:
    """Check a user's tree against the model, and give it the types and shardings that the step was compiled for."""
    given, wanted = (
        {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(t)}
        for t in (tree, lazy_params)
    )
    for name in sorted(given.keys() ^ wanted.keys()):
        raise InvalidOption(f"params {'lack' if name in wanted else 'have no place for'} {name}; start from llm.params")
    for name, lazy in wanted.items():
        if np.shape(given[name]) != lazy.shape:
            raise InvalidOption(f"param {name} has shape {np.shape(given[name])}, but the model needs {lazy.shape}")

    def adopt(name: str) -> jax.Array:
        target = abstract_param(wanted[name], mesh)
        leaf, dtype = given[name], wanted[name].dtype
        # A NumPy array is copied: a CPU device could share its memory, which the user may go on to change.
        leaf = leaf.astype(dtype) if isinstance(leaf, jax.Array) else np.array(leaf, dtype)
        return _view(jax.device_put(leaf, target.sharding), target.dtype)

    return jax.tree.unflatten(jax.tree.structure(lazy_params), map(adopt, wanted))


def _load(lazy: Lazy, mesh: Mesh, huge_pages: HugePages) -> jax.Array:
    target = abstract_param(lazy, mesh)
    holders: dict[str, tuple[tuple[slice, ...], list[jax.Device]]] = {}  # a slice is read once, however many hold it
    for device, index in target.sharding.addressable_devices_indices_map(lazy.shape).items():
        holders.setdefault(str(index), (index, []))[1].append(device)
    shards = []
    for index, devices in holders.values():
        piece = lazy.read(index).view(target.dtype)
        if devices[0].platform == "cpu":
            piece = huge_pages.move(piece)
        shards += jax.block_until_ready([jax.device_put(piece, device, may_alias=True) for device in devices])
    return jax.make_array_from_single_device_arrays(lazy.shape, target.sharding, shards)


def _view(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Reinterpret an array on the CPU without copying it."""
    if array.dtype == dtype:
        return array
    shards = [
        jax.device_put(np.asarray(s.data).view(dtype), s.device, may_alias=True) for s in array.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
