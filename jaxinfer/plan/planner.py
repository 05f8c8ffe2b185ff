"""Lay out an engine for absent hardware, compile its step from abstract weights, and sum up the result."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from jaxinfer_convert import resolve

from jaxinfer.engine.config import DoesNotFit, EngineConfig, drafter_builder, select_kernels, weight_bytes
from jaxinfer.engine.mesh_choice import WeightBytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.roofline import token_bytes
from jaxinfer.errors import InvalidOption
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import Parallelism, candidate_meshes
from jaxinfer.plan import targets
from jaxinfer.plan.report import Plan
from jaxinfer.plan.steps import CompiledStep, compile_steps, lower_steps, on_mesh
from jaxinfer.plan.targets import Target
from jaxinfer.plan.traffic import Collective
from jaxinfer.weight_options import QUANTIZATIONS


def plan(model: str | os.PathLike[str], target: str, options: EngineOptions | None = None) -> Plan:
    """Reads only `config.json`. This loads the target's compiler, so call it in a process that runs no model."""
    options = options or EngineOptions()
    chosen = replace(targets.parse(target), memory_fraction=options.memory_fraction)
    config = read_config(resolve(model, weights=False, revision=options.revision, base_model=options.base_model))
    try:
        engine_config = resolve_config(config, chosen, options)
    except DoesNotFit as error:
        return _refusal(config, chosen, options, str(error))
    if chosen.has_compiler:
        found = summarise(engine_config, chosen, compile_steps(engine_config))
    else:
        found = _fitting(engine_config, chosen, lower_steps(engine_config))
    return replace(found, command=_command(model, engine_config, chosen, options)) if found.fits else found


def resolve_config(config: ModelConfig, target: Target, options: EngineOptions) -> EngineConfig:
    return EngineConfig.resolve(config, abstract_weights(config), options, target.devices(), target.memory)


def summarise(engine_config: EngineConfig, target: Target, compiled: CompiledStep) -> Plan:
    plan = replace(
        _fitting(engine_config, target, compiled.collectives),
        compiled=True,
        temp_bytes_per_device=max(compiled.forward.temp_bytes, compiled.head.temp_bytes),
        prefill_temp_bytes_per_device=compiled.prefill.temp_bytes,
        weight_copies=(*compiled.forward.copies_of("params"), *compiled.head.copies_of("params")),
    )
    # The engine sizes its cache from an estimate of the temporaries, which the compiler has now replaced.
    spare = target.memory - plan.weights_bytes_per_device - plan.cache_bytes_per_device - plan.state_bytes_per_device
    if (temp := max(plan.temp_bytes_per_device, plan.prefill_temp_bytes_per_device)) > spare:
        reason = f"a step needs {temp / 1e9:.2f} GB of temporaries, and the cache leaves {spare / 1e9:.2f} GB"
        return replace(plan, fits=False, reason=reason, alternatives=("a lower --kv-cache-tokens",))
    return plan


def _fitting(engine_config: EngineConfig, target: Target, collectives: list[Collective]) -> Plan:
    """All that a plan can say without the compiler."""
    sizes, outline = engine_config.sizes, _outline(engine_config, target)
    sent: Counter[str] = Counter()
    for collective in collectives:
        sent[collective.kind] += collective.sent
    communication_ms = 1e3 * sum(collective.seconds(target) for collective in collectives)
    return replace(
        outline,
        fits=True,
        cache_bytes_per_device=engine_config.cache_bytes,
        state_bytes_per_device=engine_config.state_bytes,
        max_num_seqs=sizes.max_num_seqs,
        snapshots=sizes.snapshots,
        kv_cache_tokens=sizes.kv_cache_tokens,
        max_model_len=sizes.max_model_len,
        full_length_sequences=sizes.sequences_that_fit(sizes.max_model_len),
        collectives=dict(Counter(collective.kind for collective in collectives)),
        collective_bytes=dict(sent),
        communication_ms=communication_ms,
        decode_floor_ms=outline.decode_floor_ms + communication_ms,
    )


def _outline(engine_config: EngineConfig, target: Target) -> Plan:
    """The part of a plan that holds even if the model does not fit."""
    choices = {**engine_config.choices, "experts": engine_config.kernels.choice("experts")}
    return Plan(
        target=target.name,
        fits=False,
        mesh={str(axis): size for axis, size in engine_config.mesh.shape.items()},
        dp_attention=engine_config.dp_attention,
        kernels={operation: choices[operation].backend for operation in ("attention", "experts")},
        fallbacks=tuple(engine_config.fallbacks),
        memory_bytes_per_device=target.memory,
        weights_bytes_per_device=engine_config.slot_bytes
        + sum(weight_bytes(model, engine_config.mesh) for model in engine_config.models),
        decode_floor_ms=1e3 * token_bytes(engine_config) / target.chip.bandwidth,
        collectives={},
    )


def _command(model: str | os.PathLike[str], engine_config: EngineConfig, target: Target, options: EngineOptions) -> str:
    """What serves the model as planned. On several hosts, each runs it."""
    if target.count > 1:
        options = replace(options, **Parallelism(engine_config.mesh, engine_config.dp_attention).as_options())
    words = ["jaxinfer", "serve", os.fspath(model)]
    for option in fields(options):
        name, value = option.name.replace("_", "-"), getattr(options, option.name)
        if value == option.default:
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join([*words, "--distributed"] if target.several_hosts else words)


def _refusal(config: ModelConfig, target: Target, options: EngineOptions, reason: str) -> Plan:
    """Describes the widest mesh, the one that comes closest to fitting."""
    devices = target.devices()
    unlimited = EngineConfig.resolve(config, abstract_weights(config), replace(options, kv_cache_tokens=None), devices)
    widest = on_mesh(unlimited, *candidate_meshes(devices, options, config.num_experts, config.cache_heads)[-1])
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
        "the default --tp, --ep and --dp": {"tp": None, "ep": None, "dp": None, "dp_attention": None},
        "--max-num-seqs 8 --max-step-tokens 256": {"max_num_seqs": 8, "max_step_tokens": 256},
        "no --speculate": {"speculate": None, "speculate_tokens": None},
    }
    for flags, change in changes.items():
        if (changed := replace(options, **change)) != options and _fits(config, target, changed):
            yield flags
    rounded = with_quantizer(config, options.quantize, skip=())
    least = WeightBytes.of(rounded, select_kernels(options, target.devices()[0])).total
    for chip in targets.CHIPS:
        others = [replace(other, memory_fraction=target.memory_fraction) for other in targets.sizes(chip)]
        others = [other for other in others if type(chip) is type(target.chip) and other != target]
        others = [other for other in others if other.count * other.memory > least]  # laying out a large model is slow
        if found := next((other for other in others if _fits(config, other, options)), None):
            yield f"--target {found.name}"


def _fits(config: ModelConfig, target: Target, options: EngineOptions) -> bool:
    try:
        resolve_config(config, target, options)
    except InvalidOption:
        return False
    return True
