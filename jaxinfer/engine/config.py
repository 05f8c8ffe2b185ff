"""Everything about an engine that can be settled without touching a device or reading a weight."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxinfer_convert.peft import Peft
from jaxinfer_convert.tensor import Tensor

from jaxinfer.cache.groups import ceil_div
from jaxinfer.engine.adapters.layout import AdapterLayout
from jaxinfer.engine.mesh_choice import best_mesh
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.params import shard_of
from jaxinfer.engine.sizes import Sizes, adaptive_draft_lengths
from jaxinfer.engine.states import share_out_states
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Choice, Kernels, triton
from jaxinfer.layers.dispatch import rows_at_once
from jaxinfer.layers.vision.attention import MOST_SCORES
from jaxinfer.models import Decoder, ModelConfig
from jaxinfer.models.drafters import Builder, open_drafter
from jaxinfer.models.drafters.base import DraftModel
from jaxinfer.models.loading import Folder
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import candidate_meshes
from jaxinfer.sampling import initial_state
from jaxinfer.speculation.lookup import Lookup
from jaxinfer.speculation.ngram import NgramLookup

GPU_MEMORY_SHARE = 0.92  # what JAX is allowed to take
USABLE_MEMORY = 0.95  # the rest is left to fragmentation, the page tables and the compiled programs
DEFAULT_DRAFTS = 7
CPU_CACHE_TOKENS, CPU_CACHE_BYTES = 32_768, 1 << 30  # a CPU's memory is shared with everything else


class DoesNotFit(InvalidOption):
    """The model and the least useful cache need more memory than the devices have."""


@dataclass(frozen=True)
class EngineConfig:
    model_config: ModelConfig
    mesh: Mesh
    kernels: Kernels
    model: Decoder  # its params are lazy
    sizes: Sizes
    tensors: Mapping[str, Tensor]  # the canonical ones, which those params are made of
    drafter: Lookup | DraftModel | None = None
    adapters: AdapterLayout | None = None
    processed_logprobs: bool = False

    @classmethod
    def resolve(
        cls,
        config: ModelConfig,
        weights: Any,
        options: EngineOptions,
        devices: Sequence[jax.Device],
        memory: int | None = None,
        kernels: Kernels | None = None,
        build_drafter: Builder | None = None,
    ) -> "EngineConfig":
        """`memory` is the free bytes of one device, if that is known.

        `kernels` are by default those of `options`, and so is a draft model, whose weights are then abstract.
        """
        build_drafter = build_drafter or drafter_builder(config, options)
        config = with_quantizer(config, options.quantize, options.quantize_skip)
        if long_rope := config.long_rope:
            config = replace(config, rope=long_rope.for_length(options.max_model_len or long_rope.context))
        kernels = kernels or select_kernels(options, devices[0])
        candidates = candidate_meshes(devices, options, config.num_experts, config.cache_heads)
        mesh, dp_attention = best_mesh(candidates, config, kernels, memory)
        model = Decoder(config, weights, mesh, kernels, dp_attention)
        if kernels.name == "gpu" and (out_of_reach := _out_of_reach(model, mesh)):
            kernels = kernels.rejecting(out_of_reach)
            model = Decoder(config, weights, mesh, kernels, dp_attention)
        draft_model = build_drafter(mesh, kernels, dp_attention) if build_drafter else None
        adapters = AdapterLayout.of(config, options, mesh, kernels) if options.enable_lora else None
        sizes = _choose_sizes(config, model, draft_model, mesh, kernels, options, memory, _slot_bytes(adapters, mesh))
        sizes = replace(sizes, adapter_slots=adapters.slots if adapters else 0)
        engine_config = cls(config, mesh, kernels, model, sizes, weights.taken, adapters=adapters)
        engine_config = replace(engine_config, processed_logprobs=options.logprobs_mode == "processed_logprobs")
        if not options.speculate:
            return engine_config
        most = _count_drafts(options, sizes)
        lengths = adaptive_draft_lengths(most, costly=draft_model is not None)
        return engine_config.with_drafter(draft_model or NgramLookup(most), lengths)

    def with_drafter(self, drafter: Lookup | DraftModel, lengths: tuple[int, ...]) -> "EngineConfig":
        kind: Any = ("head" if drafter.taps else "model") if isinstance(drafter, DraftModel) else "lookup"
        return replace(self, drafter=drafter, sizes=replace(self.sizes, draft_lengths=lengths, drafter=kind))

    def with_permanent_adapter(self, peft: Peft) -> "EngineConfig":
        """It takes the one slot, which leaves none for the scheduler to give out."""
        assert self.adapters
        return replace(
            self, adapters=replace(self.adapters, permanent=peft), sizes=replace(self.sizes, adapter_slots=0)
        )

    def without_drafter(self) -> "EngineConfig":
        return replace(self, drafter=None, sizes=replace(self.sizes, draft_lengths=(), drafter=None))

    @property
    def dp_attention(self) -> bool:
        """Whether the data ranks share one copy of the experts."""
        return self.model.shards.ranks > 1

    @property
    def models(self) -> list[Decoder | DraftModel]:
        """All that have weights and a cache."""
        return [self.model, self.drafter] if isinstance(self.drafter, DraftModel) else [self.model]

    @property
    def taps(self) -> tuple[int, ...]:
        """A drafter's head reads the hidden states after these numbers of layers."""
        return self.drafter.taps if isinstance(self.drafter, DraftModel) else ()

    @property
    def pool_shape(self) -> jax.ShapeDtypeStruct:
        """Of each of the target's pools, on one device."""
        return self.pool_shape_of(self.model)

    def pool_shape_of(self, model: Decoder | DraftModel) -> jax.ShapeDtypeStruct:
        return _pool_shape(model, self.kernels, self.sizes.blocks + 1, self.sizes.page_size)

    @property
    def state_shapes(self) -> tuple[Any, ...]:
        """Of the layers without attention, on one device."""
        return self.model.state_shapes(self.sizes.snapshot_rows.stop, self.sizes.max_drafts)

    @property
    def state_bytes(self) -> int:
        return _bytes(self.state_shapes)

    @property
    def slot_bytes(self) -> int:
        """Of the adapters' slots, on one device."""
        return _slot_bytes(self.adapters, self.mesh)

    @property
    def cache_bytes(self) -> int:
        """Of the pools, on one device."""
        return _cache_bytes(self.models, self.kernels, self.sizes.blocks + 1, self.sizes.page_size)

    @property
    def choices(self) -> dict[str, Choice]:
        """The back end of each operation that the model has. If any layer's attention falls back, this says so."""
        layers = [layer for model in self.models for layer in model.attention_layers]
        attention = [self.kernels.choice("attention", layer.attention_spec) for layer in layers]
        choices = {"attention": next((choice for choice in attention if choice.reason), attention[0])}
        if self.model_config.recurrent:
            choices["recurrence"] = self.kernels.choice("recurrence")
        if self.model_config.experts:
            choices["experts"] = self.kernels.choice("experts")
        return choices | {"matmul": self.kernels.choice("matmul")}

    @property
    def fallbacks(self) -> list[str]:
        reasons = {operation: choice.reason for operation, choice in self.choices.items() if choice.reason}
        return [f"XLA, which is slower, takes over the {name}: {why}." for name, why in reasons.items()]


def select_kernels(options: EngineOptions, device: jax.Device) -> Kernels:
    kernels = Kernels.select(options.kernels, device, jnp.float32 if options.dtype == "float32" else jnp.bfloat16)
    return kernels.with_cache(options.kv_cache_dtype)


def drafter_builder(
    config: ModelConfig, options: EngineOptions, folder: Folder | None = None, progress: bool = False
) -> Builder | None:
    """For a drafter that has weights. They are abstract, unless the target's `folder` is given."""
    if not options.speculate or options.speculate == "ngram":
        return None
    rounded = with_quantizer(config, options.quantize, options.quantize_skip)
    return open_drafter(options.speculate, rounded, folder, progress)


def weight_bytes(model: Decoder | DraftModel, mesh: Mesh) -> int:
    """What one device holds."""
    return _bytes([shard_of(lazy, mesh) for lazy in jax.tree.leaves(nnx.state(model))])


def _slot_bytes(adapters: AdapterLayout | None, mesh: Mesh) -> int:
    return _bytes([shard_of(lazy, mesh) for lazy in jax.tree.leaves(adapters.lazy_params)]) if adapters else 0


def _out_of_reach(model: Decoder, mesh: Mesh) -> dict[str, str]:
    """The operations that have a weight which the GPU kernels cannot address."""
    reason = "the GPU kernel cannot address 2 to 4 GiB of codes in one weight; split the model over more devices"
    too_large = [lazy for lazy in jax.tree.leaves(nnx.state(model)) if not triton.can_index(shard_of(lazy, mesh))]
    return {"experts" if lazy.role == "experts" else "matmul": reason for lazy in too_large}


def _choose_sizes(
    config: ModelConfig,
    model: Decoder,
    draft_model: DraftModel | None,
    mesh: Mesh,
    kernels: Kernels,
    options: EngineOptions,
    memory: int | None,
    slot_bytes: int,
) -> Sizes:
    on_cpu = kernels.hardware.runs_on_cpu
    # Ranks that share experts all wait for the longest step, and each makes room for all the others' tokens.
    short_steps = on_cpu or (model.shards.ranks >= 4 and (options.max_num_seqs or 0) <= 512)
    step_tokens = options.max_step_tokens or (512 if short_steps else 2048)
    seqs = options.max_num_seqs or min(step_tokens, 32 if on_cpu else 256)
    if seqs > step_tokens:
        raise InvalidOption(f"max_num_seqs={seqs} cannot run in steps of {step_tokens} tokens; raise max_step_tokens")
    context = options.max_model_len or (config.long_rope.context if config.long_rope else config.max_positions)
    if context > config.max_positions:
        problem = f"max_model_len={context} is more than the model's {config.max_positions} positions"
        raise InvalidOption(". ".join([problem, *config.notices]))

    specs, groups = {layer.attention_spec for layer in model.attention_layers}, model.cache_groups
    page_size = options.page_size or max(kernels.attention_backend(spec).page_size(seqs, context) for spec in specs)
    if config.chunked and config.window and not options.page_size:  # on a TPU, no page may straddle two chunks
        page_size = math.gcd(page_size, config.window)
    models: list[Decoder | DraftModel] = [model, draft_model] if draft_model else [model]
    block_bytes = _cache_bytes(models, kernels, 1, page_size)
    sizes = Sizes(context, seqs, step_tokens, page_size, groups, blocks=0, cheap_padding=not kernels.native_cpu)

    drafts = _count_drafts(options, sizes) if options.speculate else 0
    weights = slot_bytes + sum(weight_bytes(each, mesh) for each in models)
    if groups.states:
        free = None if memory is None else int(USABLE_MEMORY * memory - weights - _working_bytes(model, sizes, drafts))
        sizes = share_out_states(sizes, options, _bytes(model.state_shapes(1, drafts)), free, on_cpu)

    room = None
    if memory is not None:
        states = _bytes(model.state_shapes(sizes.snapshot_rows.stop, drafts))
        room = int(USABLE_MEMORY * memory - weights - states - _working_bytes(model, sizes, drafts)) // block_bytes - 1
        if room < _blocks_for_one(sizes, min(context, 256)):
            smaller = "max_num_seqs or speculate_tokens" if options.speculate else "max_num_seqs"
            and_states = f" and the recurrent states {states / 1e9:.1f} GB" if states else ""
            raise DoesNotFit(
                f"the weights take {weights / 1e9:.1f} GB{and_states} of the {memory / 1e9:.1f} GB free on a "
                f"device, which leaves no room to run; try quantize=int8 or int4, more devices, or a smaller {smaller}"
            )

    most_useful = sizes.max_num_seqs * groups.tables * sizes.pages_per_seq
    if tokens := options.kv_cache_tokens:
        blocks = max(_blocks_in_every_layer(sizes, tokens), _blocks_for_one(sizes, min(tokens, context)))
    elif on_cpu or room is None:
        modest = min(_blocks_in_every_layer(sizes, CPU_CACHE_TOKENS), CPU_CACHE_BYTES // block_bytes, most_useful)
        blocks = max(min(modest, room or modest), _blocks_for_one(sizes, options.max_model_len or 1))
    else:
        blocks = min(room, most_useful)
    sizes = replace(sizes, blocks=blocks)
    if room is not None and blocks > room:
        most = replace(sizes, blocks=room).kv_cache_tokens
        raise DoesNotFit(f"a cache of {sizes.kv_cache_tokens} tokens does not fit; there is room for {most}")

    longest = bisect_right(range(1, context + 1), blocks, key=partial(_blocks_for_one, sizes))
    if longest < context and options.max_model_len:
        raise DoesNotFit(
            f"max_model_len={context} is more than the cache's {longest} tokens; lower it, or raise kv_cache_tokens"
        )
    return replace(sizes, max_model_len=longest)


def _count_drafts(options: EngineOptions, sizes: Sizes) -> int:
    most = sizes.max_step_tokens // 2 - 1
    drafts = options.speculate_tokens or max(1, min(DEFAULT_DRAFTS, most))
    if drafts > most:
        raise InvalidOption(f"speculate_tokens={drafts} needs a max_step_tokens of at least {2 * (drafts + 1)}")
    return drafts


def _blocks_for_one(sizes: Sizes, length: int) -> int:
    """The most that one sequence needs. A decode may reserve for two steps, but those have few tokens."""
    return sizes.groups.blocks_for(length, sizes.page_size, sizes.max_step_tokens)


def _blocks_in_every_layer(sizes: Sizes, tokens: int) -> int:
    return ceil_div(ceil_div(tokens, sizes.page_size) * sizes.groups.layers, sizes.groups.pools)


def _working_bytes(model: Decoder, sizes: Sizes, drafts: int) -> int:
    """The sampler's state, and an estimate of what the sampler and one layer need to run."""
    config = model.config
    state = jax.eval_shape(partial(initial_state, sizes.max_num_seqs + 1, config.vocab_size, sizes.max_model_len))
    logits = (8 + 2 * drafts) * sizes.max_num_seqs  # rows. Each draft's are held whole, and again split by position
    temporaries = logits * config.vocab_size + 48 * sizes.max_step_tokens * config.hidden_size
    if config.recurrent:  # float32 copies of its channels, for the tokens and for each sequence's pending ones
        rows = sizes.max_step_tokens + sizes.max_num_seqs * (1 + drafts)
        temporaries += 8 * rows * sum(config.recurrent.channels.values())
    if config.experts and model.shards.ranks > 1:
        arriving = model.shards.ranks * sizes.max_step_tokens  # rows, and their results
        assignments = config.experts.top_k * rows_at_once(model.shards, sizes.max_step_tokens)
        temporaries += (2 * arriving + 2 * assignments) * config.hidden_size
    return _bytes(state) + max(4 * temporaries, _tower_bytes(config, sizes))


def _tower_bytes(config: ModelConfig, sizes: Sizes) -> int:
    """An estimate for the largest view, in 16 bits: one layer's activations and scores, and the embeddings."""
    if (vision := config.vision) is None:
        return 0
    tokens, streams = min(vision.most_tokens, sizes.max_model_len), 1 + len(vision.deepstack)
    patches = tokens * vision.merge**2
    activations = patches * ((5 + streams) * vision.width + 2 * vision.mlp_width)
    scores = min(vision.heads * patches**2, MOST_SCORES)
    return 2 * activations + 8 * scores + 2 * (tokens + sizes.max_step_tokens) * streams * config.hidden_size


def _cache_bytes(models: list[Decoder | DraftModel], kernels: Kernels, blocks: int, page_size: int) -> int:
    return sum(model.pools * _bytes(_pool_shape(model, kernels, blocks, page_size)) for model in models)


def _pool_shape(model: Decoder | DraftModel, kernels: Kernels, blocks: int, page_size: int) -> jax.ShapeDtypeStruct:
    """Layers share pools, so they must all lay a page out alike."""
    specs = {layer.attention_spec for layer in model.attention_layers}
    (shape,) = {kernels.pool_shape(spec, blocks, page_size) for spec in specs}
    return shape


def _bytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
