"""A model's layers as compiled programs. Layers that are alike share theirs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.engine.adapters.device import ADAPTERS
from jaxinfer.engine.compiled import DEVICE, RANK, Program, Shape
from jaxinfer.engine.params import Params
from jaxinfer.kernels.routing.spec import Routing
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.lora import adapt
from jaxinfer.models.decoder import Hidden, Layer, LayerFunction
from jaxinfer.parallel.mesh import DATA

Model = Callable[[Hidden, Sequence[Array], Batch, Sequence[LayerFunction]], tuple[Hidden, tuple[Array, ...]]]
Routings = list[Routing | None]  # by layer

SHORTEST_RUN, LONGEST_RUN = 4, 8  # of layers in one program


class Stack:
    """`specs` say how the layers' parameters are sharded, and like `params` below, they go by the layer's number.

    `options` are for XLA's CPU compiler, and None on an accelerator.
    """

    def __init__(self, mesh: Mesh, layers: Iterable[nnx.Module], specs: Params, options: Any) -> None:
        kinds: dict[Any, Program] = {}
        self._layers = []
        for index, layer in enumerate(layers):
            graph, spec = nnx.graphdef(layer), specs[index]
            kind = graph, jax.tree.structure(spec), *jax.tree.leaves(spec)
            if kind not in kinds:
                ins, outs = (spec, RANK, DEVICE, RANK), (RANK, DEVICE, RANK)
                kinds[kind] = Program(mesh, partial(_with_routing, graph), ins, outs, (2,), options)
            self._layers.append(kinds[kind])
        self._run: Program | None = None
        self._ranks = mesh.shape[DATA]
        self._same_shapes: bool | None = None  # of the layers' weights, once they have been seen
        self._run_length = min(range(SHORTEST_RUN, LONGEST_RUN + 1), key=lambda size: sum(divmod(index + 1, size)))
        if options and len(kinds) == 1 and len(self._layers) > LONGEST_RUN:
            body = partial(_in_turn, jax.jit(partial(_with_routing, graph)))
            self._run = Program(mesh, body, ([spec] * self._run_length, *ins[1:]), outs, (2,), options)

    def __call__(
        self, model: Model, params: Params, x: Hidden, pools: Sequence[Array], batch: Batch
    ) -> tuple[Hidden, tuple[Array, ...], Routings]:
        """What `model` gives with the layers of `bind`, in as few launches as pay."""
        routings: Routings = []
        layers = self.bind(params, routings)
        if batch.layer_inputs or not (self._run and self._in_runs(params, x)):
            return *model(x, pools, batch, layers), routings
        pools, size = list(pools), self._run_length
        whole = len(pools) - len(pools) % size
        for first in range(0, whole, size):
            run = [params[index] for index in range(first, first + size)]
            x, pools[first : first + size], routed = self._run(run, x, pools[first : first + size], batch)
            routings += routed
        for index in range(whole, len(pools)):
            x, pools[index] = layers[index](x, pools[index], batch)
        return x, tuple(pools), routings

    def bind(self, params: Params, routings: Routings, outputs: list[Hidden] | None = None) -> list[LayerFunction]:
        """What stands in for the layers in a model's `__call__`. Each adds to `routings`, and to `outputs`."""

        def call(index: int, x: Hidden, pool: Array, batch: Batch) -> tuple[Hidden, Array]:
            x, pool, routing = self._layers[index](params[index], x, pool, batch)
            routings.append(routing)
            if outputs is not None:
                outputs.append(x)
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
                yield Shape(f"layer {index} and its like, {size}", layer, args, tuned=True)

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
    routings = []
    for index, own in enumerate(params):
        x, pools[index], routing = layer(own, x, pools[index], batch)
        routings.append(routing)
    return x, pools, routings


def module_function(graph: nnx.GraphDef) -> Callable[..., Any]:
    """A module's `__call__`, as a pure function of its parameters and arguments."""

    def call(params: Params, *args: Any) -> Any:
        return nnx.merge(graph, params)(*args)

    return call


def _with_routing(
    graph: nnx.GraphDef, params: Params, x: Hidden, pool: Array, batch: Batch
) -> tuple[Hidden, Array, Routing | None]:
    layer = nnx.merge(graph, {name: own for name, own in params.items() if name != ADAPTERS})
    if batch.adapters is not None:
        adapt(layer, params[ADAPTERS], batch.adapters)
    if isinstance(layer, Layer):
        return layer.with_routing(x, pool, batch)
    x, pool = layer(x, pool, batch)
    return x, pool, None
