"""The compiled functions of an engine. They are pure; the runner owns the arrays that pass through them.

Every function runs under `shard_map`, so its body sees one device's share. An array that differs between data ranks
is the ranks' arrays joined along the first axis.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxinfer import sampling
from jaxinfer.engine.blueprint import Blueprint
from jaxinfer.engine.inputs import DRAWN, IMAGE, packed_size, unpack
from jaxinfer.engine.params import Params, abstract_param
from jaxinfer.kernels.attention.layout import Layout
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS, CPU_OPTIONS
from jaxinfer.layers.moe import Moe
from jaxinfer.parallel.mesh import DATA, MODEL

RANK, WHOLE, DEVICE = P(DATA), P(), P((DATA, *MODEL))


class Cache(NamedTuple):
    """What the forward pass updates in place."""

    pools: tuple[Array, ...]  # one a layer
    table: Int[Array, "slots pages"]  # each slot's pages; the last slot is a spare, for writes that mean nothing
    hidden: Float[Array, "max_step_tokens hidden"]  # the last step's output, so that the head has few shapes


class Draws(NamedTuple):
    """What the sampler updates in place."""

    state: sampling.State
    last: Int[Array, " slots"]  # the next step's input, which need not visit the host


class Step:
    def __init__(self, blueprint: Blueprint, logits_fn: sampling.LogitsFunction | None = None) -> None:
        self.blueprint, self.mesh, self.sizes = blueprint, blueprint.mesh, blueprint.sizes
        self._on_cpu = blueprint.kernels.platform == "cpu"
        self._logits_fn = logits_fn
        model = blueprint.model
        self.lazy_params: Params = nnx.to_pure_dict(nnx.state(model))
        specs = jax.tree.map(lambda lazy: lazy.spec, self.lazy_params)
        self._embed_graph, self._head_graph = nnx.graphdef(model.embed), nnx.graphdef(model.head)

        self._begin = self._compile(self._begin_body, (specs["embed"], RANK, RANK, RANK, RANK), RANK, donate=(1,))
        self._end = self._compile(partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=0), RANK, RANK, (0,))
        with_matmuls = partial(self._compile, cpu=CPU_MATMUL_OPTIONS)
        alike: dict[Any, list[Any]] = {}  # layers that are alike are traced once
        self._layers, self._watched_layers = [], []
        for index, layer in enumerate(model.layers):
            graph, spec = nnx.graphdef(layer), specs["layers"][index]
            key = graph, jax.tree.structure(spec), *jax.tree.leaves(spec)
            if key not in alike:
                compile_layer = partial(with_matmuls, ins=(spec, RANK, DEVICE, RANK, RANK), donate=(2,))
                alike[key] = [
                    compile_layer(partial(_call, graph), outs=(RANK, DEVICE)),
                    compile_layer(partial(_watch, graph), outs=(RANK, DEVICE, RANK)),
                ]
            self._layers.append(alike[key][0])
            self._watched_layers.append(alike[key][1])
        # An accelerator gets one executable. On a CPU, where a dispatch costs little beside a layer, the stages are
        # dispatched one by one, so that a single layer is compiled rather than all of them.
        self.forward: Any = self._forward if self._on_cpu else jax.jit(self._forward, donate_argnums=1)

        ends = {name: specs[name] for name in ("embed", "head")}
        self.head = with_matmuls(self._head_body, (ends, RANK, RANK), RANK)
        self.score = with_matmuls(self._score_body, (ends, RANK, RANK, RANK), WHOLE)
        self.gather = self._compile(_gather, RANK, WHOLE)
        self.sample = self._compile(self._sample_body, RANK, (RANK, WHOLE), donate=(0,))
        self.admit = self._compile(_admit, (RANK, RANK, WHOLE, WHOLE, WHOLE), RANK, donate=(0,))
        self.set_pages = self._compile(
            lambda table, slot, pages: table.at[slot].set(pages), (RANK, RANK, WHOLE), RANK, (0,)
        )
        if blueprint.config.vision:
            self.see = self._compile(partial(_call, nnx.graphdef(model.vision)), (specs["vision"], WHOLE), WHOLE)
            self.splice = self._compile(_splice, (RANK, WHOLE, RANK), RANK, donate=(0,))
        self.allocate = self._compile(self._allocate_body, (), (Cache(DEVICE, RANK, RANK), RANK))  # type: ignore[arg-type]

    def abstract_inputs(self, bucket: int) -> tuple[Params, Cache, Array, Array]:
        """Arguments for `forward.lower`, with shapes and shardings but no memory behind them."""

        def shaped(array: Any, spec: P) -> Any:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(self.mesh, spec))

        cache, draws = jax.eval_shape(self.allocate)
        pools = tuple(shaped(pool, DEVICE) for pool in cache.pools)
        packed = jax.ShapeDtypeStruct((self.mesh.shape[DATA] * packed_size(bucket, self.sizes),), jnp.int32)
        return (
            jax.tree.map(partial(abstract_param, mesh=self.mesh), self.lazy_params),
            Cache(pools, shaped(cache.table, RANK), shaped(cache.hidden, RANK)),
            shaped(draws.last, RANK),
            shaped(packed, RANK),
        )

    def trace(self, params: Params, cache: Cache, last: Array, packed: Array) -> tuple[Cache, list[Any]]:
        """`forward`, a stage at a time. Also gives the hidden state and routing after the embedding and each layer."""
        x, layout, context, table = self._begin(params["embed"], cache.table, cache.hidden, last, packed)
        pools, seen = list(cache.pools), [(x, None)]
        for index, layer in enumerate(self._watched_layers):
            x, pools[index], routing = layer(params["layers"][index], x, pools[index], layout, context)
            seen.append((x, routing))
        return Cache(tuple(pools), table, self._end(cache.hidden, x)), self.gather(seen)

    def _compile(
        self, body: Callable[..., Any], ins: Any, outs: Any, donate: tuple[int, ...] = (), cpu: Any = CPU_OPTIONS
    ) -> Any:
        def shardings(specs: Any) -> Any:
            return jax.tree.map(partial(NamedSharding, self.mesh), specs)

        compiled = jax.jit(
            jax.shard_map(body, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False),
            in_shardings=shardings(ins),
            out_shardings=shardings(outs),
            donate_argnums=donate,
            compiler_options=cpu if self._on_cpu else None,
        )
        if self._on_cpu and self.mesh.size > 1:
            # CPU devices share a few threads. A long queue of calls takes some, and an all-reduce then never meets.
            return lambda *args: jax.block_until_ready(compiled(*args))
        return compiled

    def _forward(self, params: Params, cache: Cache, last: Array, packed: Array) -> Cache:
        """Prefill, decode, or both together."""
        x, layout, context, table = self._begin(params["embed"], cache.table, cache.hidden, last, packed)
        pools = list(cache.pools)
        for index, layer in enumerate(self._layers):
            x, pools[index] = layer(params["layers"][index], x, pools[index], layout, context)
        return Cache(tuple(pools), table, self._end(cache.hidden, x))

    def _begin_body(self, params: Params, table: Array, hidden: Array, last: Array, packed: Array) -> tuple[Any, ...]:
        tokens, cache_slots, slots, counts, lengths = unpack(packed, self.sizes)
        index, ends = jnp.arange(len(tokens)), jnp.cumsum(counts)
        live = index < ends[-1]
        owner = jnp.minimum((index[:, None] >= ends).sum(axis=1), len(ends) - 1)
        positions = jnp.where(live, index + (lengths - ends)[owner], 0)
        # The tokens bring their pages with them, so the host never sends a whole table.
        page_size = self.sizes.page_size
        table = table.at[jnp.where(live, slots[owner], -1), positions // page_size].set(cache_slots // page_size)
        layout = Layout(positions, cache_slots, jnp.pad(ends, (1, 0)), lengths, table[slots], (counts > 0).sum()[None])

        embed = nnx.merge(self._embed_graph, params)
        x = embed(jnp.where(tokens == DRAWN, last[slots[owner]], jnp.maximum(tokens, 0)))
        if self.blueprint.config.vision:
            x = jnp.where((tokens == IMAGE)[:, None], hidden[: len(x)], x)
        return x, layout, embed.context(positions), table

    def _head_body(self, params: Params, hidden: Array, rows: Array) -> Float[Array, "rows vocab"]:
        table = nnx.merge(self._embed_graph, params["embed"]).table if self.blueprint.config.tied else None
        return nnx.merge(self._head_graph, params["head"])(hidden[rows], table)

    def _score_body(self, params: Params, hidden: Array, rows: Array, targets: Array) -> Any:
        return _gather(sampling.logprobs(self._head_body(params, hidden, rows), targets))

    def _sample_body(self, draws: Draws, logits: Array, slots: Array, mask: Array) -> tuple[Draws, sampling.Sampled]:
        state, sampled = sampling.sample(draws.state, logits, slots, mask, self._logits_fn)
        return Draws(state, draws.last.at[slots].set(sampled.token)), _gather(sampled)  # slot -1 is the spare

    def _allocate_body(self) -> tuple[Cache, Draws]:
        config, kernels, sizes = self.blueprint.config, self.blueprint.kernels, self.sizes
        slots = sizes.max_num_seqs + 1
        specs = [layer.attention_spec for layer in self.blueprint.model.layers]
        pools = [kernels.pool_shape(spec, sizes.pages + 1, sizes.page_size) for spec in specs]
        cache = Cache(
            tuple(jnp.zeros(pool.shape, pool.dtype) for pool in pools),
            jnp.zeros((slots, sizes.pages_per_seq), jnp.int32),
            jnp.zeros((sizes.max_step_tokens, config.hidden_size), kernels.activation_dtype),
        )
        state = sampling.initial_state(slots, config.vocab_size, sizes.max_model_len)
        return cache, Draws(state, jnp.zeros(slots, jnp.int32))


def _call(graph: nnx.GraphDef, params: Params, *args: Any) -> Any:
    return nnx.merge(graph, params)(*args)


def _watch(graph: nnx.GraphDef, params: Params, x: Array, pool: Array, layout: Layout, context: Any) -> Any:
    layer = nnx.merge(graph, params)
    x, pool = layer.attend(x, pool, layout, context)
    routing = layer.mlp.router(layer.mlp_norm(x)) if isinstance(layer.mlp, Moe) else None
    return layer.feed_forward(x, layout.live), pool, routing


def _gather(tree: Any) -> Any:
    """Join the data ranks' results on every device, so that any host can read them."""
    return lax.all_gather(tree, DATA, tiled=True)


def _admit(draws: Draws, slot: Array, settings: sampling.Settings, prompt: Array, length: Array) -> Draws:
    return draws._replace(state=sampling.admit(draws.state, slot[0], settings, prompt, length))


def _splice(hidden: Array, embeddings: Array, sources: Array) -> Array:
    """Row r takes embedding `sources[r]`, unless that is negative."""
    return jnp.where((sources >= 0)[:, None], embeddings[sources].astype(hidden.dtype), hidden)
