"""The param tree's way onto the devices, and its way to and from the user."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinfer.errors import InvalidOption
from jaxinfer.layers.scope import Lazy
from jaxinfer.progress import track

Params = dict[Any, Any]
READERS = 4  # each holds one device's slice of one weight on the host


def abstract_param(lazy: Lazy, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """A weight as the step takes it. `kernels.linear` says why a CPU holds bfloat16 as bits."""
    as_bits = mesh.devices.flat[0].platform == "cpu" and lazy.dtype == jnp.bfloat16 and lazy.role != "other"
    return jax.ShapeDtypeStruct(
        lazy.shape, np.uint16 if as_bits else lazy.dtype, sharding=NamedSharding(mesh, lazy.spec)
    )


def load_params(lazy_params: Params, mesh: Mesh, progress: bool = False) -> Params:
    """Read each local device's slices straight from the files."""
    leaves, tree = jax.tree.flatten(lazy_params)
    readers = ThreadPoolExecutor(READERS)
    try:
        arrays = readers.map(partial(_load, mesh=mesh), leaves)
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


def _load(lazy: Lazy, mesh: Mesh) -> jax.Array:
    target = abstract_param(lazy, mesh)
    holders: dict[str, tuple[tuple[slice, ...], list[jax.Device]]] = {}  # a slice is read once, however many hold it
    for device, index in target.sharding.addressable_devices_indices_map(lazy.shape).items():
        holders.setdefault(str(index), (index, []))[1].append(device)
    shards = []
    for index, devices in holders.values():
        piece = lazy.read(index).view(target.dtype)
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
