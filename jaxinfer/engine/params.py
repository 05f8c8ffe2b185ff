"""The param tree's way onto the devices, and its way to and from the user."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxinfer_convert.quantized.packed import Packed
from jaxinfer_convert.ranged import REQUESTS, Prefetch
from jaxinfer_convert.tensor import Box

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


class Budget:
    """Bytes that threads take and give back."""

    def __init__(self, size: int) -> None:
        self._free, self._changed = size, threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: size <= self._free)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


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
    """Read each local device's slices straight from the files.

    From remote files, no more bytes are in flight than the largest weight needs. The largest come first, while memory
    is emptiest. A quantised weight's parts are read together, since rounding makes them all from the same bytes.
    """
    weights, tree = jax.tree.flatten(lazy_params, is_leaf=lambda node: isinstance(node, Packed))
    prefetches = [
        Prefetch((lazy.tensor, box) for lazy in jax.tree.leaves(weight) for box, _ in _local_slices(lazy, mesh))
        for weight in weights
    ]
    budget, huge_pages = Budget(max((each.size for each in prefetches), default=0)), HugePages()
    readers, requests = ThreadPoolExecutor(READERS), ThreadPoolExecutor(REQUESTS)

    def load(index: int) -> tuple[int, jax.Array | Packed]:
        with budget.taken(prefetches[index].size), prefetches[index].held(requests):
            return index, jax.tree.map(partial(_load, mesh=mesh, huge_pages=huge_pages), weights[index])

    try:
        order = sorted(range(len(weights)), key=lambda index: -prefetches[index].size)
        loaded = dict(track(readers.map(load, order), len(weights), "Loading weights", progress))
        return jax.tree.unflatten(tree, [loaded[index] for index in range(len(weights))])
    finally:
        requests.shutdown(wait=False, cancel_futures=True)  # first, so that no reader starts another download
        readers.shutdown(cancel_futures=True)


def stage_params(lazy_params: Params, mesh: Mesh) -> Params:
    """Read everything into the host's memory. Each leaf of the result is a function that puts it on the devices."""
    lazies, tree = jax.tree.flatten(lazy_params)
    huge_pages = HugePages()

    def stage(lazy: Lazy) -> Callable[[], jax.Array]:
        return partial(_place, lazy, mesh, list(_read(lazy, mesh, huge_pages)))

    with ThreadPoolExecutor(READERS) as readers:
        return jax.tree.unflatten(tree, readers.map(stage, lazies))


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


def _local_slices(lazy: Lazy, mesh: Mesh) -> list[tuple[Box, list[jax.Device]]]:
    """Each slice that this host holds, once, with the devices that hold it."""
    holders: dict[str, tuple[Box, list[jax.Device]]] = {}
    for device, index in NamedSharding(mesh, lazy.spec).addressable_devices_indices_map(lazy.shape).items():
        holders.setdefault(str(index), (lazy.tensor.box(index or ()), []))[1].append(device)
    return list(holders.values())


def _load(lazy: Lazy, mesh: Mesh, huge_pages: HugePages) -> jax.Array:
    return _place(lazy, mesh, _read(lazy, mesh, huge_pages))


def _read(lazy: Lazy, mesh: Mesh, huge_pages: HugePages) -> Iterator[tuple[np.ndarray, list[jax.Device]]]:
    for box, devices in _local_slices(lazy, mesh):
        piece = lazy.read(box).view(abstract_param(lazy, mesh).dtype)
        yield huge_pages.move(piece) if devices[0].platform == "cpu" else piece, devices


def _place(lazy: Lazy, mesh: Mesh, slices: Iterable[tuple[np.ndarray, list[jax.Device]]]) -> jax.Array:
    shards = []
    for piece, devices in slices:
        shards += jax.block_until_ready([jax.device_put(piece, device, may_alias=True) for device in devices])
    return jax.make_array_from_single_device_arrays(lazy.shape, abstract_param(lazy, mesh).sharding, shards)


def _view(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Reinterpret an array on the CPU without copying it."""
    if array.dtype == dtype:
        return array
    shards = [
        jax.device_put(np.asarray(s.data).view(dtype), s.device, may_alias=True) for s in array.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
