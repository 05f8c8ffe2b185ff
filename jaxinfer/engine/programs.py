"""The compiled functions of an engine. They are pure; the runner owns the arrays that pass through them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer import sampling
from jaxinfer.engine.adapters.device import with_slots
from jaxinfer.engine.addressing import Tables, Upcoming
from jaxinfer.engine.compiled import DEVICE, RANK, WHOLE, Program, Shape, abstract_input, gather_ranks
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.drafter import Arrays, Drafter, LookupDrafter
from jaxinfer.engine.forward import Cache, Forward, Tapped
from jaxinfer.engine.inputs import packed_size
from jaxinfer.engine.model_drafter import ModelDrafter
from jaxinfer.engine.params import Params, abstract_param, head_params
from jaxinfer.engine.request import MAX_LABELS
from jaxinfer.engine.sampler import Sampler, SamplerState
from jaxinfer.engine.sizes import LAYER_BY_LAYER_FROM
from jaxinfer.engine.verifier import Verifier
from jaxinfer.engine.vision import Shown, VisionPrograms
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS, CPU_OPTIONS, INTERPRETER_OPTIONS
from jaxinfer.layers.vision.mrope import MOST_IMAGES
from jaxinfer.models.drafters.base import DraftModel
from jaxinfer.parallel.mesh import DATA


class Programs:
    """Nothing is compiled until it is called, or until warm-up goes through `shapes`."""

    def __init__(self, engine_config: EngineConfig, logits_fn: sampling.LogitsFunction | None = None) -> None:
        self.engine_config, self.mesh, self.sizes = engine_config, engine_config.mesh, engine_config.sizes
        model, hardware = engine_config.model, engine_config.kernels.hardware
        self._on_cpu = engine_config.kernels.native_cpu
        self.lazy_params: Params = nnx.to_pure_dict(nnx.state(model))
        adapters = engine_config.adapters
        self._lazy_inputs = with_slots(self.lazy_params, adapters.lazy_params) if adapters else self.lazy_params
        specs = jax.tree.map(lambda lazy: lazy.spec, self._lazy_inputs)
        self._embed_graph, self._head_graph = nnx.graphdef(model.embed), nnx.graphdef(model.head)

        vision = VisionPrograms(engine_config, model.vision) if model.vision else None
        if vision:
            self.vision = vision

        # An accelerator gets one executable, so that a small step is one launch.
        self._stages = Forward(engine_config, specs, vision)
        options = INTERPRETER_OPTIONS if hardware.interpret else None
        whole = jax.jit(self._stages.__call__, donate_argnums=1, compiler_options=options)
        self.forward: Any = self._stages if self._on_cpu else whole

        self.head = self._program(self._head_body, (head_params(specs), RANK, RANK), RANK, cpu=CPU_MATMUL_OPTIONS)
        self.pool = self._program(self._pool_body, (specs["head"], RANK, RANK), WHOLE)
        self.label_logprobs = self._program(_label_logprobs, (RANK, RANK), WHOLE)
        self.sampler = Sampler(self.mesh, hardware, logits_fn, engine_config.processed_logprobs)
        self.verifier = Verifier(self.mesh)
        self.drafter = self._drafter(specs)
        self.gather = self._program(gather_ranks, RANK, WHOLE)
        self.set_pages = self._program(_set_pages, (RANK, RANK, WHOLE), RANK, donate=(0,))
        self.copy_state = self._program(_copy_state, (DEVICE, RANK), DEVICE, donate=(0,))
        self.allocate = self._program(self._allocate_body, (), (Cache(DEVICE, *[RANK] * 5), RANK))  # type: ignore[arg-type]

    def forward_for(self, packed: Any, shown: Shown | None = None) -> Callable[..., Cache]:
        """`forward`, or for a large step its stages launched one by one, so that one layer is compiled for all."""
        if shown:
            return partial(self._stages, shown=shown)
        large = len(packed) >= self.mesh.shape[DATA] * packed_size(LAYER_BY_LAYER_FROM, self.sizes)
        return self._stages if large else self.forward

    def trace(
        self, params: Params, cache: Cache, upcoming: Upcoming, packed: Array, shown: Shown | None = None
    ) -> tuple[Cache, list[Any]]:
        """`forward`, and all the ranks' hidden states and routings."""
        cache, seen = self._stages.watch(params, cache, upcoming, packed, shown)
        return cache, self.gather(seen)

    def abstract_inputs(self, bucket: int) -> tuple[Params, Cache, Upcoming, Any]:
        """Arguments for `forward.lower`, with shapes and shardings but no memory behind them."""
        cache, sampler_state = self.allocate.abstract_results()
        params = jax.tree.map(partial(abstract_param, mesh=self.mesh), self._lazy_inputs)
        packed = abstract_input(self.mesh, RANK, (packed_size(bucket, self.sizes),))
        return params, cache, sampler_state.upcoming, packed

    def shapes(self) -> Iterator[Shape]:
        """All that generating, scoring and pooling can compile."""
        sizes, from_host = self.sizes, partial(abstract_input, self.mesh)
        params, cache, _, _ = self.abstract_inputs(1)
        _, sampler_state = self.allocate.abstract_results()

        def head_shape(rows: int) -> Shape:
            args = head_params(params), cache.hidden, from_host(RANK, (rows,))
            return Shape(f"head, {rows} rows", self.head, args, tuned=True)

        for bucket in sizes.token_buckets:
            yield from self._forward_shapes(bucket)
        with_drafts = [rows * (1 + drafts) for rows in sizes.row_buckets for drafts in sizes.draft_lengths]
        yield from map(head_shape, sorted({*sizes.row_buckets, *with_drafts, sizes.score_rows}))
        for rows in sorted({*sizes.row_buckets, sizes.score_rows}):
            yield self.sampler.logprobs_shape(sampler_state, rows)
        for rows in sizes.row_buckets:
            yield from self.sampler.shapes(sampler_state, rows)
        logits = self.head.abstract_results(*head_shape(sizes.score_rows).args)
        yield Shape("logits", self.gather, (logits,))
        yield Shape("labels", self.label_logprobs, (logits, from_host(RANK, (sizes.score_rows, MAX_LABELS))))
        yield Shape("pooling", self.pool, (params["head"], cache.hidden, from_host(RANK, (sizes.max_step_tokens,))))
        yield self.sampler.admit_shape(sampler_state)
        yield Shape("feedback", self.sampler.feedback, (sampler_state, from_host(RANK, (1,))))
        prefix = from_host(WHOLE, (sizes.pages_per_seq, sizes.groups.tables))
        yield Shape("set_pages", self.set_pages, (cache.tables, from_host(RANK, (1,)), prefix))
        if cache.expert_counts is not None:
            yield Shape("experts' counts", self.gather, (cache.expert_counts,))
        if sizes.snapshots:
            yield Shape("copy_state", self.copy_state, (cache.pools[sizes.groups.pools :], from_host(RANK, (2,))))
        if self.drafter:
            yield from self.drafter.shapes(Arrays(params, cache, sampler_state, None))
        if "vision" in params:
            yield from self.vision.shapes(params["vision"], cache.grids)

    def _drafter(self, specs: Params) -> Drafter | None:
        drafter = self.engine_config.drafter
        if isinstance(drafter, DraftModel):
            return ModelDrafter(self.engine_config, drafter, specs, self.sampler)
        return LookupDrafter(self.mesh, self.sizes, drafter) if drafter else None

    def _forward_shapes(self, bucket: int) -> Iterator[Shape]:
        inputs = self.abstract_inputs(bucket)
        in_stages = self.forward_for(inputs[-1]) is self._stages
        if in_stages or self._stages.takes_images(bucket):
            yield from self._stages.stage_shapes(bucket, *inputs)
        if not in_stages:
            yield Shape(f"forward, {bucket} tokens", self.forward, inputs, tuned=True)

    def _program(
        self, body: Callable[..., Any], ins: Any, outs: Any, donate: tuple[int, ...] = (), cpu: Any = CPU_OPTIONS
    ) -> Program:
        return Program(self.mesh, body, ins, outs, donate, cpu if self._on_cpu else None)

    @jax.named_scope("head")
    def _head_body(self, params: Params, hidden: Array, rows: Array) -> Float[Array, "rows vocab"]:
        tied = self.engine_config.model_config.tied
        table = nnx.merge(self._embed_graph, params["embed"]).table if tied else None
        return nnx.merge(self._head_graph, params["head"])(hidden[rows], table)

    def _pool_body(self, params: Params, hidden: Array, segments: Array) -> Float[Array, "rows width"]:
        return gather_ranks(nnx.merge(self._head_graph, params).pool(hidden, segments, self.sizes.score_rows))

    def _allocate_body(self) -> tuple[Cache, SamplerState]:
        config, sizes = self.engine_config.model_config, self.sizes
        slots, pool = sizes.max_num_seqs + 1, self.engine_config.pool_shape
        hidden = jnp.zeros((sizes.max_step_tokens, config.hidden_size), self.engine_config.kernels.activation_dtype)
        taps, expert_layers = len(self.engine_config.taps), len(self.engine_config.model.expert_layers)
        memories = (pool,) * sizes.groups.pools + self.engine_config.state_shapes
        cache = Cache(
            jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), memories),
            jnp.zeros((slots, sizes.groups.tables, sizes.pages_per_seq), jnp.int32),
            hidden,
            Tapped(jnp.tile(hidden, (1, taps)), jnp.zeros(slots, jnp.int32)) if taps else None,
            jnp.zeros((slots, MOST_IMAGES, 3), jnp.int32) if config.vision and config.vision.rope_axes else None,
            jnp.zeros((expert_layers, config.num_experts), jnp.uint32) if expert_layers else None,
        )
        return cache, SamplerState.initial(slots, config.vocab_size, sizes.max_model_len, sizes.max_drafts)


def _label_logprobs(logits: Float[Array, "rows vocab"], labels: Array) -> Float[Array, "rows labels"]:
    return gather_ranks(jnp.take_along_axis(logits, labels, axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True))


def _set_pages(tables: Tables, slot: Array, blocks: Array) -> Tables:
    return tables.at[slot].set(blocks.T)


def _copy_state(states: Any, rows: Int[Array, "2"]) -> Any:
    def copy(array: Array) -> Array:
        row, array = lax.optimization_barrier((lax.dynamic_index_in_dim(array, rows[0]), array))  # to stay in place
        return lax.dynamic_update_slice_in_dim(array, row, rows[1], axis=0)

    return jax.tree.map(copy, states)
