"""The forward pass, in compiled stages: the embedding, each kind of layer, and the output."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.engine.addressing import Tables, Upcoming, add_pages, address
from jaxinfer.engine.compiled import RANK, Program, Shape, abstract
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.expert_load import Counts, count
from jaxinfer.engine.inputs import unpack
from jaxinfer.engine.params import Params
from jaxinfer.engine.stack import Routings, Stack
from jaxinfer.engine.vision import Grids, Shown, VisionPrograms
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS, CPU_OPTIONS
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.vision.mrope import multimodal_rotation
from jaxinfer.models.decoder import Hidden, LayerFunction, Memory


class Tapped(NamedTuple):
    """What a drafter's head needs of the last step, once the sampler has moved on."""

    states: Float[Array, "max_step_tokens taps*hidden"]  # after as many layers as each of `EngineConfig.taps` says
    position: Int[Array, " slots"]  # as `Upcoming` had it


class Cache(NamedTuple):
    """What the forward pass updates in place."""

    pools: tuple[Memory, ...]  # and then the recurrent states; see `cache/groups.py`
    tables: Tables
    hidden: Float[Array, "max_step_tokens hidden"]  # the last step's output, so that the head has few shapes
    tapped: Tapped | None = None
    grids: Grids | None = None
    expert_counts: Counts | None = None


class Forward:
    """Called under `jit`, its stages become one executable. Called as it is, they are launched one by one."""

    def __init__(self, engine_config: EngineConfig, specs: Params, vision: VisionPrograms | None) -> None:
        """`specs` say how each parameter is sharded."""
        self._model, mesh, self._sizes = engine_config.model, engine_config.mesh, engine_config.sizes
        self._mesh = mesh
        self._vision, self._taps = vision, engine_config.taps
        self._one_adapter = bool(engine_config.adapters and engine_config.adapters.permanent)
        self._embed_graph = nnx.graphdef(self._model.embed)
        on_cpu = engine_config.kernels.native_cpu
        options, layer_options = (CPU_OPTIONS, CPU_MATMUL_OPTIONS) if on_cpu else (None, None)

        embed_ins = specs["embed"], RANK, RANK, RANK, RANK
        self._embed = Program(mesh, self._embed_body, embed_ins, RANK, donate=(1,), options=options)
        self._stack = Stack(mesh, self._model.layers, specs["layers"], layer_options)
        self._keep_hidden = Program(mesh, _keep_hidden, RANK, RANK, donate=(0,), options=options)
        self._tap = Program(mesh, _tap, RANK, RANK, donate=(0,), options=options)
        scatter = engine_config.kernels.hardware.platform != "tpu"
        self._count = Program(mesh, partial(count, scatter=scatter), RANK, RANK, donate=(0,), options=options)

    def __call__(
        self, params: Params, cache: Cache, upcoming: Upcoming, packed: Array, shown: Shown | None = None
    ) -> Cache:
        """Prefill, decode, or both together. `shown` are the step's images."""
        x, batch, tables = self._enter(params, cache, upcoming, packed, shown)
        states = [x]
        routings: Routings = []
        if self._taps or shown:
            layers = self._stack.bind(params["layers"], routings, states if self._taps else None)
            x, pools = self._model(x, cache.pools, batch, self._deepened(layers, shown))
        else:
            x, pools, routings = self._stack(self._model, params["layers"], x, cache.pools, batch)
        return self._leave(cache._replace(pools=pools, tables=tables), upcoming, x, states, routings)

    def watch(
        self, params: Params, cache: Cache, upcoming: Upcoming, packed: Array, shown: Shown | None
    ) -> tuple[Cache, list[Any]]:
        """Also gives the hidden state and the routing after the embedding and after each layer."""
        x, batch, tables = self._enter(params, cache, upcoming, packed, shown)
        states = [x]
        routings: Routings = [None]
        layers = self._stack.bind(params["layers"], routings, states)
        x, pools = self._model(x, cache.pools, batch, self._deepened(layers, shown))
        cache = self._leave(cache._replace(pools=pools, tables=tables), upcoming, x, states, routings)
        return cache, list(zip(states, routings, strict=True))

    def takes_images(self, bucket: int) -> bool:
        return self._vision is not None and bucket in self._vision.step_buckets

    def stage_shapes(
        self, bucket: int, params: Params, cache: Cache, upcoming: Upcoming, packed: Any
    ) -> Iterator[Shape]:
        """What a call that is not under `jit` compiles. The arguments are abstract."""
        size, embed_args = f"{bucket} tokens", (params["embed"], cache.tables, cache.grids, upcoming, packed)
        x, batch, _ = self._embed.abstract_results(*embed_args)
        yield Shape(f"embedding, {size}", self._embed, embed_args)
        owners = map(self._model.config.cache_owner, range(len(self._model.layers)))
        memories = [cache.pools[self._sizes.groups.placements[owner].pool] for owner in owners]
        yield from self._stack.shapes(size, params["layers"], x, memories, batch)
        if self._vision and self.takes_images(bucket):
            shapes, with_images = self._vision.step_shapes(size, x, batch)
            yield from shapes
            if with_images is not batch:
                yield from self._stack.shapes(f"{size} with images", params["layers"], x, memories, with_images)
        yield Shape(f"output, {size}", self._keep_hidden, (cache.hidden, x))
        if self._taps:
            yield Shape(f"taps, {size}", self._tap, (cache.tapped, [x] * len(self._taps), upcoming.position))
        if cache.expert_counts is not None and (experts := self._model.config.experts):
            chosen = abstract(self._mesh, RANK, jax.ShapeDtypeStruct((len(x), experts.top_k), jnp.int32))
            by_layer = [chosen] * len(self._model.expert_layers)
            yield Shape(f"counts, {size}", self._count, (cache.expert_counts, by_layer))

    def _leave(self, cache: Cache, upcoming: Upcoming, x: Hidden, states: list[Hidden], routings: Routings) -> Cache:
        """Keep what the head, a drafter and the metrics need of the step."""
        if self._taps:
            tapped = self._tap(cache.tapped, [states[tap] for tap in self._taps], upcoming.position)
            cache = cache._replace(tapped=tapped)
        if chosen := [routing.chosen for routing in routings if routing]:
            cache = cache._replace(expert_counts=self._count(cache.expert_counts, chosen))
        return cache._replace(hidden=self._keep_hidden(cache.hidden, x))

    def _enter(
        self, params: Params, cache: Cache, upcoming: Upcoming, packed: Array, shown: Shown | None
    ) -> tuple[Hidden, Batch, Tables]:
        x, batch, tables = self._embed(params["embed"], cache.tables, cache.grids, upcoming, packed)
        if shown and self._vision:
            x, batch = self._vision.show(x, batch, shown)
        return x, batch, tables

    def _deepened(self, layers: list[LayerFunction], shown: Shown | None) -> list[LayerFunction]:
        return self._vision.deepened(layers, shown) if shown and self._vision else layers

    @jax.named_scope("embed")
    def _embed_body(
        self, params: Params, tables: Tables, grids: Grids | None, upcoming: Upcoming, packed: Array
    ) -> tuple[Hidden, Batch, Tables]:
        inputs = unpack(packed, self._sizes)
        tables = add_pages(tables, inputs.new_pages)
        tokens, spans, page_tables = address(inputs, upcoming, tables, self._sizes.page_size)
        if self._sizes.groups.states:
            spans = spans._replace(slots=inputs.slots)
        embed = nnx.merge(self._embed_graph, params)
        x = embed(tokens)
        batch = embed.batch(spans, page_tables)._replace(layer_inputs=embed.layer_inputs(tokens, x))
        batch = batch._replace(adapters=jnp.ones_like(tokens) if self._one_adapter else inputs.adapters)
        if grids is not None:
            batch = batch._replace(rotation=multimodal_rotation(embed.config, spans, grids[inputs.slots]))
        return x, batch, tables


def _keep_hidden(hidden: Array, x: Hidden) -> Array:
    return lax.dynamic_update_slice_in_dim(hidden, x, start_index=0, axis=0)


def _tap(tapped: Tapped, states: list[Hidden], position: Array) -> Tapped:
    return Tapped(_keep_hidden(tapped.states, jnp.concatenate(states, axis=1)), jnp.copy(position))
