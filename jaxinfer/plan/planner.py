"""Lay out an engine for absent hardware, compile its step from abstract weights, and sum up the result."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxinfer_convert import resolve

from jaxinfer.engine.config import DoesNotFit, EngineConfig, drafter_builder, weight_bytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import RANK, Programs
from jaxinfer.engine.roofline import token_bytes
from jaxinfer.errors import InvalidOption
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models import Decoder, abstract_weights, read_config
from jaxinfer.parallel.mesh import DATA, candidate_meshes
from jaxinfer.plan import targets
from jaxinfer.plan.executable import Executable
from jaxinfer.plan.report import Plan
from jaxinfer.plan.targets import Target
from jaxinfer.weight_options import QUANTIZATIONS


@dataclass(frozen=True)
class CompiledStep:
    forward: Executable  # for one token
    head: Executable  # for one row
    prefill: Executable  # for the longest step, but only as many layers as it takes to have one of each kind


def plan(model: str | os.PathLike[str], target: str, options: EngineOptions | None = None) -> Plan:
    """Reads only `config.json`. This loads the target's compiler, so call it in a process that runs no model."""
    options = options or EngineOptions()
    chosen = replace(targets.parse(target), memory_fraction=options.memory_fraction)
    config = read_config(resolve(model, weights=False, revision=options.revision))
    try:
        engine_config = resolve_config(config, chosen, options)
    except DoesNotFit as error:
        return _refusal(config, chosen, options, str(error))
    return summarise(engine_config, chosen, compile_steps(engine_config))


def resolve_config(config: ModelConfig, target: Target, options: EngineOptions) -> EngineConfig:
    return EngineConfig.resolve(config, abstract_weights(config), options, target.devices(), target.memory)


def compile_steps(engine_config: EngineConfig) -> CompiledStep:
    programs, mesh = Programs(engine_config), engine_config.mesh
    params, cache, *rest = programs.abstract_inputs(1)
    ends = {name: params[name] for name in ("embed", "head")}
    rows = jax.ShapeDtypeStruct((mesh.shape[DATA],), jnp.int32, sharding=NamedSharding(mesh, RANK))
    short = Programs(_first_layers(engine_config))  # layers take turns with the same temporaries
    return CompiledStep(
        forward=_compile(mesh, programs.forward, params, cache, *rest),
        head=_compile(mesh, programs.head, ends, cache.hidden, rows),
        prefill=_compile(mesh, short.forward, *short.abstract_inputs(engine_config.sizes.max_step_tokens)),
    )


def summarise(engine_config: EngineConfig, target: Target, compiled: CompiledStep) -> Plan:
    sizes = engine_config.sizes
    plan = replace(
        _outline(engine_config, target),
        fits=True,
        temp_bytes_per_device=max(compiled.forward.temp_bytes, compiled.head.temp_bytes),
        prefill_temp_bytes_per_device=compiled.prefill.temp_bytes,
        cache_bytes_per_device=engine_config.cache_bytes,
        state_bytes_per_device=engine_config.state_bytes,
        max_num_seqs=sizes.max_num_seqs,
        snapshots=sizes.snapshots,
        kv_cache_tokens=sizes.kv_cache_tokens,
        max_model_len=sizes.max_model_len,
        full_length_sequences=sizes.sequences_that_fit(sizes.max_model_len),
        collectives=dict(compiled.forward.collectives + compiled.head.collectives),
    )
    # The engine sizes its cache from an estimate of the temporaries, which the compiler has now replaced.
    spare = target.memory - plan.weights_bytes_per_device - plan.cache_bytes_per_device - plan.state_bytes_per_device
    if (temp := max(plan.temp_bytes_per_device, plan.prefill_temp_bytes_per_device)) > spare:
        reason = f"a step needs {temp / 1e9:.2f} GB of temporaries, and the cache leaves {spare / 1e9:.2f} GB"
        return replace(plan, fits=False, reason=reason, alternatives=("a lower --kv-cache-tokens",))
    return plan


def _compile(mesh: Mesh, function: Any, *args: Any) -> Executable:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # where Pallas learns which chip it is lowering for
        return Executable.of(function.lower(*args).compile())


def _first_layers(engine_config: EngineConfig) -> EngineConfig:
    config = engine_config.model_config
    kinds = [nnx.graphdef(layer) for layer in engine_config.model.layers]
    quantizer = config.quantizer and replace(config.quantizer, skip=())  # it may name later layers
    config = replace(config, layers=1 + max(map(kinds.index, kinds)), quantizer=quantizer)
    short = _on_mesh(replace(engine_config, model_config=config), engine_config.mesh)
    return replace(short, sizes=replace(short.sizes, groups=short.model.cache_groups))


def _on_mesh(engine_config: EngineConfig, mesh: Mesh) -> EngineConfig:
    config = engine_config.model_config
    model = Decoder(config, abstract_weights(config), mesh, engine_config.kernels, engine_config.dp_attention)
    return replace(engine_config.without_drafter(), mesh=mesh, model=model)


def _outline(engine_config: EngineConfig, target: Target) -> Plan:
    """The part of a plan that needs no compiler."""
    choices = {**engine_config.choices, "experts": engine_config.kernels.choice("experts")}
    return Plan(
        target=target.name,
        fits=False,
        mesh={str(axis): size for axis, size in engine_config.mesh.shape.items()},
        kernels={operation: choices[operation].backend for operation in ("attention", "experts")},
        memory_bytes_per_device=target.memory,
        weights_bytes_per_device=sum(weight_bytes(model, engine_config.mesh) for model in engine_config.models),
        decode_floor_ms=1e3 * token_bytes(engine_config) / target.chip.bandwidth,
        collectives={},
    )


def _refusal(config: ModelConfig, target: Target, options: EngineOptions, reason: str) -> Plan:
    """Describes the widest mesh, the one that comes closest to fitting."""
    devices = target.devices()
    unlimited = EngineConfig.resolve(config, abstract_weights(config), replace(options, kv_cache_tokens=None), devices)
    widest = _on_mesh(unlimited, candidate_meshes(devices, options, config.num_experts, config.kv_heads)[-1])
    if build_drafter := drafter_builder(config, options):
        drafter = build_drafter(widest.mesh, widest.kernels, widest.dp_attention)
        widest = widest.with_drafter(drafter, unlimited.sizes.draft_lengths)
    return replace(_outline(widest, target), reason=reason, alternatives=tuple(_alternatives(config, target, options)))


def _alternatives(config: ModelConfig, target: Target, options: EngineOptions) -> Iterator[str]:
    """Single changes that make it fit: to an option, or to the smallest target of each chip of the same maker."""
    changes: dict[str, dict[str, Any]] = {
        "--dtype bfloat16": {"dtype": "bfloat16"},
        **{f"--quantize {kind}": {"quantize": kind} for kind in QUANTIZATIONS},
        "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
        "the default --kv-cache-tokens and --max-model-len": {"kv_cache_tokens": None, "max_model_len": None},
        "the default --tp, --ep and --dp": {"tp": None, "ep": None, "dp": None},
        "--max-num-seqs 8 --max-step-tokens 256": {"max_num_seqs": 8, "max_step_tokens": 256},
        "no --speculate": {"speculate": None, "speculate_tokens": None},
    }
    for flags, change in changes.items():
        if (changed := replace(options, **change)) != options and _fits(config, target, changed):
            yield flags
    for chip in targets.CHIPS:
        others = [replace(other, memory_fraction=target.memory_fraction) for other in targets.sizes(chip)]
        others = [other for other in others if type(chip) is type(target.chip) and other != target]
        if found := next((other for other in others if _fits(config, other, options)), None):
            yield f"--target {found.name}"


def _fits(config: ModelConfig, target: Target, options: EngineOptions) -> bool:
    try:
        resolve_config(config, target, options)
    except InvalidOption:
        return False
    return True
