"""A model's layers as compiled programs. Layers that are alike share theirs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.engine.compiled import DEVICE, RANK, Program, Shape
from jaxinfer.engine.params import Params
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.moe import Moe
from jaxinfer.models.decoder import Hidden, LayerFunction
from jaxinfer.parallel.mesh import DATA

Model = Callable[[Hidden, Sequence[Array], Batch, Sequence[LayerFunction]], tuple[Hidden, tuple[Array, ...]]]

SHORTEST_RUN, LONGEST_RUN = 4, 8  # of layers in one program


class _CompiledLayer(NamedTuple):
    plain: Program
    watched: Program  # also gives the routing


class Stack:
    """`specs` say how the layers' parameters are sharded, and like `params` below, they go by the layer's number.

    `options` are for XLA's CPU compiler, and None on an accelerator.
    """

    def __init__(self, mesh: Mesh, layers: Iterable[nnx.Module], specs: Params, options: Any) -> None:
        kinds: dict[Any, _CompiledLayer] = {}
        self._layers = []
        for index, layer in enumerate(layers):
            graph, spec = nnx.graphdef(layer), specs[index]
            kind = graph, jax.tree.structure(spec), *jax.tree.leaves(spec)
            if kind not in kinds:
                ins = spec, RANK, DEVICE, RANK
                plain = Program(mesh, module_function(graph), ins, (RANK, DEVICE), (2,), options)
                watched = Program(mesh, partial(_watch, graph), ins, (RANK, DEVICE, RANK), (2,), options)
                kinds[kind] = _CompiledLayer(plain, watched)
            self._layers.append(kinds[kind])
        self._run: Program | None = None
        self._ranks = mesh.shape[DATA]
        self._same_shapes: bool | None = None  # of the layers' weights, once they have been seen
        self._run_length = min(range(SHORTEST_RUN, LONGEST_RUN + 1), key=lambda size: sum(divmod(index + 1, size)))
        if options and len(kinds) == 1 and len(self._layers) > LONGEST_RUN:
            body = partial(_in_turn, jax.jit(module_function(graph)))
            self._run = Program(mesh, body, ([spec] * self._run_length, *ins[1:]), (RANK, DEVICE), (2,), options)

    def __call__(
        self, model: Model, params: Params, x: Hidden, pools: Sequence[Array], batch: Batch
    ) -> tuple[Hidden, tuple[Array, ...]]:
        """What `model` gives with the layers of `bind`, in as few launches as pay."""
        if batch.layer_inputs or not (self._run and self._in_runs(params, x)):
            return model(x, pools, batch, self.bind(params))
        pools, size = list(pools), self._run_length
        whole = len(pools) - len(pools) % size
        for first in range(0, whole, size):
            run = [params[index] for index in range(first, first + size)]
            x, pools[first : first + size] = self._run(run, x, pools[first : first + size], batch)
        for index in range(whole, len(pools)):
            x, pools[index] = self._layers[index].plain(params[index], x, pools[index], batch)
        return x, tuple(pools)

    def bind(self, params: Params, outputs: list[Hidden] | None = None) -> list[LayerFunction]:
        """What stands in for the layers in a model's `__call__`. Each adds its result to `outputs`."""

        def call(index: int, x: Hidden, pool: Array, batch: Batch) -> tuple[Hidden, Array]:
            x, pool = self._layers[index].plain(params[index], x, pool, batch)
            if outputs is not None:
                outputs.append(x)
            return x, pool

        return [partial(call, index) for index in range(len(self._layers))]

    def bind_watched(self, params: Params, seen: list[tuple[Hidden, Any]]) -> list[LayerFunction]:
        """As `bind`, but each result comes with the layer's routing."""

        def call(index: int, x: Hidden, pool: Array, batch: Batch) -> tuple[Hidden, Array]:
            x, pool, routing = self._layers[index].watched(params[index], x, pool, batch)
            seen.append((x, routing))
            return x, pool

        return [partial(call, index) for index in range(len(self._layers))]

    def shapes(self, size: str, params: Params, x: Hidden, pools: Sequence[Array], batch: Batch) -> Iterator[Shape]:
        """The arguments are abstract, and `pools` has each layer's."""
        if not batch.layer_inputs and self._in_runs(params, x):
            run = [params[0]] * self._run_length, x, [pools[0]] * self._run_length, batch
            yield Shape(f"{self._run_length} layers, {size}", self._run, run, tuned=True)
        seen = set()
        for index, layer in enumerate(self._layers):
            args = params[index], x, pools[index], batch.through(0)
            # Layers that share a program may still differ in the shapes of their weights.
            if (kind := (layer, *jax.tree.leaves(args))) not in seen:
                seen.add(kind)
                yield Shape(f"layer {index} and its like, {size}", layer.plain, args, tuned=True)

    def _in_runs(self, params: Params, x: Hidden) -> bool:
        """A CPU's threads fall asleep between programs, which takes a good part of a small layer's time for one token.

        So layers that are all alike, and each have their own pool, then share a program with their neighbours.
        """
        if self._run is None or len(x) > self._ranks:
            return False
        if self._same_shapes is None:
            shapes = {tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(own)) for own in params.values()}
            self._same_shapes = len(shapes) == 1
        return self._same_shapes


def _in_turn(layer: Callable[..., Any], params: list[Params], x: Hidden, pools: list[Array], batch: Batch) -> Any:
    for index, own in enumerate(params):
        x, pools[index] = layer(own, x, pools[index], batch)
    return x, pools


def module_function(graph: nnx.GraphDef) -> Callable[..., Any]:
    """A module's `__call__`, as a pure function of its parameters and arguments."""

    def call(params: Params, *args: Any) -> Any:
        return nnx.merge(graph, params)(*args)

    return call


def _watch(graph: nnx.GraphDef, params: Params, x: Hidden, pool: Array, batch: Batch) -> tuple[Hidden, Array, Any]:
    layer = nnx.merge(graph, params)
    x, pool = layer.attend(x, pool, batch)
    routing = layer.mlp.router(layer.mlp_norm(x), batch.live) if isinstance(layer.mlp, Moe) else None
    return layer.feed_forward(x, batch), pool, routing
