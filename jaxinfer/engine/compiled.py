"""A compiled function over the mesh, and a description of one call of it that holds no memory.

Every function runs under `shard_map`, so its body sees one device's share. An array that differs between data ranks
is the ranks' arrays joined along the first axis.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxinfer.parallel.mesh import DATA, MODEL

RANK, WHOLE, DEVICE = P(DATA), P(), P((DATA, *MODEL))


class Program:
    """`ins` and `outs` say how the arguments and results are sharded. `options` are XLA's."""

    def __init__(
        self,
        mesh: Mesh,
        body: Callable[..., Any],
        ins: Any,
        outs: Any,
        donate: tuple[int, ...] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._mesh, self._outs = mesh, outs
        self._jitted = jax.jit(
            jax.shard_map(body, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False),
            in_shardings=jax.tree.map(partial(NamedSharding, mesh), ins),
            out_shardings=jax.tree.map(partial(NamedSharding, mesh), outs),
            donate_argnums=donate,
            compiler_options=dict(options) if options else None,
        )
        self.trace, self.lower = self._jitted.trace, self._jitted.lower
        # CPU devices share a few threads. A long queue of calls takes some, and an all-reduce then never meets.
        self._waits = isinstance(mesh, Mesh) and mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"

    def __call__(self, *args: Any) -> Any:
        results = self._jitted(*args)
        return jax.block_until_ready(results) if self._waits else results

    def abstract_results(self, *args: Any) -> Any:
        return jax.tree.map(partial(abstract, self._mesh), self._outs, jax.eval_shape(self._jitted, *args))


class Shape(NamedTuple):
    """One thing to compile: a jitted function, and abstract arguments for it."""

    name: str
    function: Any
    args: tuple[Any, ...]
    tuned: bool = False  # it has matmuls, for which XLA's GPU compiler times candidate kernels on the device

    def compile(self) -> jax.stages.Compiled:
        return self.function.lower(*self.args).compile()


def abstract(mesh: Mesh, spec: P, tree: Any) -> Any:
    """Arrays on the devices, with no memory behind them."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def abstract_input(mesh: Mesh, spec: P, shape: tuple[int, ...], dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
    """An array that comes from the host, as `Runner` passes it. With `RANK`, `shape` is one data rank's."""
    if spec == RANK:
        shape = (mesh.shape[DATA] * shape[0], *shape[1:])
    array = jax.ShapeDtypeStruct(shape, dtype)
    return abstract(mesh, spec, array) if isinstance(mesh, Mesh) and mesh.is_multi_process else array


def put(mesh: Mesh, tree: Any, spec: P = RANK) -> Any:
    """Inputs from the host. A single host hands NumPy arrays straight to `jit`, which is quicker than placing them."""
    return jax.tree.map(lambda x: place(mesh, np.asarray(x), spec), tree) if mesh.is_multi_process else tree


def place(mesh: Mesh, array: np.ndarray, spec: P = RANK) -> jax.Array:
    # Not `device_put`, which would compare the array across hosts.
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def gather_ranks(tree: Any) -> Any:
    """Join the data ranks' results on every device, so that any host can read them."""
    return lax.all_gather(tree, DATA, tiled=True) if lax.axis_size(DATA) > 1 else tree  # XLA would run a group of one
