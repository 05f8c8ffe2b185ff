"""Runs a draft model or a head. Tokens and lengths come from the sampler's state, so no draft visits the host.

Its layers have pools of their own, laid out by one of the target's page tables. A head reads every step's tokens just
after the target, since it needs their hidden states. A whole model reads only when told to, and so can fall behind.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinfer.engine.addressing import Tables, add_pages, chunk_lengths, place
from jaxinfer.engine.compiled import DEVICE, RANK, Program, Shape, abstract_input, put
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.drafter import Arrays
from jaxinfer.engine.forward import Tapped
from jaxinfer.engine.guesser import Guesser
from jaxinfer.engine.inputs import DraftOrder, Read, most_new_pages, pack_reads, packed_size, unpack
from jaxinfer.engine.params import Params, abstract_param, head_params
from jaxinfer.engine.sampler import Sampler, SamplerState
from jaxinfer.engine.stack import Stack
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS, CPU_OPTIONS, INTERPRETER_OPTIONS
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.embedding import make_batch
from jaxinfer.models.drafters.base import DraftModel, Ends, Target
from jaxinfer.parallel.mesh import DATA
from jaxinfer.sampling.schedule import Schedule


class Memory(NamedTuple):
    pools: tuple[Array, ...]  # by layer
    last: Float[Array, "slots hidden"]  # the output from which each slot's next draft is drawn


class Own(NamedTuple):
    params: Params
    memory: Memory


class _Entry(NamedTuple):
    """A pass through the layers, about to begin."""

    x: Array
    batch: Batch
    slots: Int[Array, " seqs"]  # -1 for padding
    last_rows: Int[Array, " seqs"]  # of `x`, whose outputs go to `Memory.last`


class ModelDrafter:
    def __init__(self, engine_config: EngineConfig, model: DraftModel, target_specs: Params, sampler: Sampler) -> None:
        self._engine_config, self._model = engine_config, model
        self._guesser = Guesser(engine_config.mesh, engine_config.kernels.hardware, sampler)
        self._mesh, self._sizes = engine_config.mesh, engine_config.sizes
        self._shift = 1 if model.taps else 0  # a head's entry for a position holds the token after it
        target = engine_config.model
        self._graphs = nnx.graphdef(model.ends), nnx.graphdef(target.embed), nnx.graphdef(target.head)
        self.lazy_params: Params = nnx.to_pure_dict(nnx.state(model))
        specs = jax.tree.map(lambda lazy: lazy.spec, self.lazy_params)

        self._on_cpu = engine_config.kernels.native_cpu
        plain, matmul = (CPU_OPTIONS, CPU_MATMUL_OPTIONS) if self._on_cpu else (None, None)
        ends = specs["ends"], head_params(target_specs)
        self._enter_reads = Program(self._mesh, self._enter_reads_body, (ends, *[RANK] * 4), RANK, options=matmul)
        self._enter_step = Program(self._mesh, self._enter_step_body, (ends, *[RANK] * 4), RANK, options=matmul)
        self._stack = Stack(self._mesh, model.layers, specs["layers"], matmul)
        self._keep_last = Program(self._mesh, _keep_last, RANK, RANK, donate=(0,), options=plain)
        self._logits = Program(self._mesh, self._logits_body, (ends, RANK, RANK), RANK, options=matmul)
        self._add_pages = Program(self._mesh, add_pages, RANK, RANK, donate=(0,), options=plain)
        self._allocate = Program(self._mesh, self._allocate_body, (), Memory(DEVICE, RANK))  # type: ignore[arg-type]
        self._read, self._read_step = self._as_one(self._read_stages), self._as_one(self._read_step_stages)

    def allocate(self, params: Params) -> Own:
        return Own(params, self._allocate())

    def draft(self, arrays: Arrays, order: DraftOrder, schedule: Schedule, mask: jax.Array | None) -> Arrays:
        target, cache, sampler_state, (params, memory) = arrays
        ends = params["ends"], head_params(target)
        if order.new_pages is not None:
            cache = cache._replace(tables=self._add_pages(cache.tables, put(self._mesh, order.new_pages)))
        if order.reads is not None:
            memory = self._read(
                memory, params["layers"], ends, cache.tables, sampler_state, put(self._mesh, order.reads)
            )
        for number in range(1, order.counts.max() + 1):
            slots = np.where(order.counts >= number, order.slots, -1)
            if number > 1:
                reads = put(self._mesh, self._reads_of_draft(slots, number - 1))
                memory = self._read(memory, params["layers"], ends, cache.tables, sampler_state, reads)
            slots, numbers = put(self._mesh, (slots, np.full_like(slots, number)))
            logits = self._logits(ends, memory.last, slots)
            sampler_state = self._guesser.guess(sampler_state, logits, slots, mask, schedule, numbers)
        return Arrays(target, cache, sampler_state, Own(params, memory))

    def follow(self, arrays: Arrays, packed: np.ndarray, slots: np.ndarray | None) -> tuple[Arrays, None]:
        if not self._model.taps:
            return arrays, None
        target, cache, sampler_state, (params, memory) = arrays
        ends, step = (params["ends"], head_params(target)), (cache.tapped, put(self._mesh, packed))
        memory = self._read_step(memory, params["layers"], ends, cache.tables, sampler_state, *step)
        return arrays._replace(own=Own(params, memory)), None

    def shapes(self, arrays: Arrays) -> Iterator[Shape]:
        target, cache, sampler_state, _ = arrays
        sizes, from_host = self._sizes, partial(abstract_input, self._mesh, RANK)
        params = jax.tree.map(partial(abstract_param, mesh=self._mesh), self.lazy_params)
        memory, ends = self._allocate.abstract_results(), (params["ends"], head_params(target))
        shared = memory, params["layers"], ends, cache.tables, sampler_state

        def of_pass(name: str, whole: Any, enter: Program, entering: tuple[Any, ...], *own: Any) -> Iterator[Shape]:
            if not self._on_cpu:
                yield Shape(name, whole, (*shared, *own), tuned=True)
                return
            entry = enter.abstract_results(*entering)
            yield Shape(name, enter, entering)
            yield from self._stack.shapes(name, params["layers"], entry.x, memory.pools, entry.batch)

        for bucket in sizes.read_buckets:
            reads = from_host((bucket, len(Read._fields)))
            entering = ends, cache.tables, sampler_state, memory.last, reads
            yield from of_pass(f"drafter, {bucket} tokens", self._read, self._enter_reads, entering, reads)
        for bucket in sizes.token_buckets if self._model.taps else ():
            step = cache.tapped, from_host((packed_size(bucket, sizes),))
            entering = ends, cache.tables, sampler_state, *step
            yield from of_pass(f"drafter's head, {bucket} tokens", self._read_step, self._enter_step, entering, *step)
        for rows in sizes.row_buckets:
            slots = from_host((rows,))
            yield Shape(f"drafter's logits, {rows} rows", self._logits, (ends, memory.last, slots), tuned=True)
            logits = self._logits.abstract_results(ends, memory.last, slots)
            yield from self._guesser.shapes(sampler_state, logits, slots)
        new_pages = from_host((most_new_pages(sizes.max_step_tokens, sizes), 2 + sizes.groups.tables))
        yield Shape("drafter's pages", self._add_pages, (cache.tables, new_pages))

    def _as_one(self, stages: Callable[..., Memory]) -> Callable[..., Memory]:
        """As with the target's forward pass, an accelerator gets one executable."""
        options = INTERPRETER_OPTIONS if self._engine_config.kernels.hardware.interpret else None
        return stages if self._on_cpu else jax.jit(stages, donate_argnums=0, compiler_options=options)

    def _read_stages(
        self, memory: Memory, layers: Params, ends: Any, tables: Tables, sampler_state: SamplerState, reads: Array
    ) -> Memory:
        return self._through_layers(memory, layers, self._enter_reads(ends, tables, sampler_state, memory.last, reads))

    def _read_step_stages(self, memory: Memory, layers: Params, *entering: Any) -> Memory:
        return self._through_layers(memory, layers, self._enter_step(*entering))

    def _through_layers(self, memory: Memory, layers: Params, entry: _Entry) -> Memory:
        x, pools, _ = self._stack(self._model, layers, entry.x, memory.pools, entry.batch)
        return Memory(pools, self._keep_last(memory.last, x, entry.slots, entry.last_rows))

    def _reads_of_draft(self, slots: np.ndarray, number: int) -> np.ndarray:
        ranks = slots.reshape(self._mesh.shape[DATA], -1).tolist()
        return pack_reads([[Read(slot, 1, number) for slot in own if slot >= 0] for own in ranks], self._sizes)

    def _merged(self, params: tuple[Params, Params]) -> tuple[Ends, Target]:
        (own, target), (ends_graph, embed_graph, head_graph) = params, self._graphs
        borrowed = Target(nnx.merge(embed_graph, target["embed"]), nnx.merge(head_graph, target["head"]))
        return nnx.merge(ends_graph, own), borrowed

    def _enter_reads_body(
        self, params: Any, tables: Tables, sampler_state: SamplerState, last: Array, reads: Int[Array, "tokens 3"]
    ) -> _Entry:
        ends, target = self._merged(params)
        slots, counts, ahead = reads[: self._sizes.max_num_seqs].T
        lengths = jnp.where(counts > 0, sampler_state.state.lengths[slots, 1] + ahead - self._shift, 0)
        token_slots, tokens, batch = self._lay_out(slots, counts, lengths, len(reads), tables, sampler_state)
        x = ends.enter(tokens, ends.next_state(last[token_slots]), target)
        return _Entry(x, batch, jnp.where(counts > 0, slots, -1), batch.spans.starts[1:] - 1)

    def _enter_step_body(
        self, params: Any, tables: Tables, sampler_state: SamplerState, tapped: Tapped, packed: Array
    ) -> _Entry:
        """The target's own chunks. The entries of rejected drafts lie past the length, and are written again."""
        ends, target = self._merged(params)
        inputs = unpack(packed, self._sizes)
        slots, counts, lengths = inputs.slots, inputs.counts, chunk_lengths(inputs, tapped.position)
        _, tokens, batch = self._lay_out(slots, counts, lengths, len(inputs.tokens), tables, sampler_state)
        x = ends.enter(tokens, ends.state(tapped.states[: len(tokens)], target), target)
        rejected = jnp.maximum(lengths + 1 - sampler_state.state.lengths[slots, 1], 0)
        return _Entry(x, batch, jnp.where(counts > 0, slots, -1), batch.spans.starts[1:] - 1 - rejected)

    def _lay_out(
        self, slots: Array, counts: Array, lengths: Array, bucket: int, tables: Tables, sampler_state: SamplerState
    ) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"], Batch]:
        """Each row's slot and token, which is from the history or else a draft; and where the rows are cached."""
        owner, spans, page_tables = place(slots, counts, lengths, bucket, tables, self._sizes.page_size)
        state, upcoming = sampler_state
        token_slots, index = slots[owner], spans.positions + self._shift
        past_newest = index - (state.lengths[token_slots, 1] - 1)
        known = state.history.at[token_slots, index].get(mode="clip")
        drafted = upcoming.tokens.at[token_slots, jnp.maximum(past_newest, 0)].get(mode="clip")
        batch = make_batch(self._model.config, spans, page_tables).through(self._sizes.groups.longest_table)
        return token_slots, jnp.where(past_newest > 0, drafted, known), batch

    def _logits_body(self, params: Any, last: Array, slots: Int[Array, " rows"]) -> Float[Array, "rows vocab"]:
        ends, target = self._merged(params)
        return ends.logits(last[slots], target)

    def _allocate_body(self) -> Memory:
        pool, dtype = self._engine_config.pool_shape_of(self._model), self._engine_config.kernels.activation_dtype
        last = jnp.zeros((self._sizes.max_num_seqs + 1, self._model.config.hidden_size), dtype)
        return Memory(tuple(jnp.zeros(pool.shape, pool.dtype) for _ in self._model.layers), last)


def _keep_last(last: Array, x: Array, slots: Int[Array, " seqs"], rows: Int[Array, " seqs"]) -> Array:
    return last.at[slots].set(x[rows])  # slot -1 is the spare
