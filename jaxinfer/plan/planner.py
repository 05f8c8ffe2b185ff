"""Draw an engine for absent hardware, compile its step from abstract weights, and sum up the result."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxinfer_convert import resolve

from jaxinfer.engine.blueprint import Blueprint, DoesNotFit, weight_bytes
from jaxinfer.engine.options import QUANTIZATIONS, EngineOptions
from jaxinfer.engine.roofline import token_bytes
from jaxinfer.engine.step import RANK, Step
from jaxinfer.errors import InvalidOption
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models import Decoder, abstract_weights, read_config
from jaxinfer.parallel.mesh import DATA, candidate_meshes
from jaxinfer.plan import targets
from jaxinfer.plan.executable import Executable
from jaxinfer.plan.report import Plan
from jaxinfer.plan.targets import Target


@dataclass(frozen=True)
class Compilation:
    forward: Executable  # for one token
    head: Executable  # for one row
    prefill: Executable  # for the longest step, but only as many layers as it takes to have one of each kind


def plan(model: str | os.PathLike[str], target: str, options: EngineOptions | None = None) -> Plan:
    """Reads only `config.json`. This loads the target's compiler, so call it in a process that runs no model."""
    chosen, options = targets.parse(target), options or EngineOptions()
    config = read_config(resolve(model, weights=False))
    try:
        blueprint = draw(config, chosen, options)
    except DoesNotFit as error:
        return _refusal(config, chosen, options, str(error))
    return summarise(blueprint, chosen, compile_steps(blueprint))


def draw(config: ModelConfig, target: Target, options: EngineOptions) -> Blueprint:
    return Blueprint.draw(config, abstract_weights(config), options, target.devices(), target.memory)


def compile_steps(blueprint: Blueprint) -> Compilation:
    step, mesh = Step(blueprint), blueprint.mesh
    params, cache, *rest = step.abstract_inputs(1)
    ends = {name: params[name] for name in ("embed", "head")}
    rows = jax.ShapeDtypeStruct((mesh.shape[DATA],), jnp.int32, sharding=NamedSharding(mesh, RANK))
    short = Step(_first_layers(blueprint))  # layers take turns with the same temporaries
    return Compilation(
        forward=_compile(mesh, step.forward, params, cache, *rest),
        head=_compile(mesh, step.head, ends, cache.hidden, rows),
        prefill=_compile(mesh, short.forward, *short.abstract_inputs(blueprint.sizes.max_step_tokens)),
    )


def summarise(blueprint: Blueprint, target: Target, compiled: Compilation) -> Plan:
    sizes, kernels = blueprint.sizes, blueprint.kernels
    specs = [layer.attention_spec for layer in blueprint.model.layers]
    pools = [kernels.pool_shape(spec, sizes.pages + 1, sizes.page_size) for spec in specs]
    plan = replace(
        _outline(blueprint, target),
        fits=True,
        temp_bytes_per_device=max(compiled.forward.temp_bytes, compiled.head.temp_bytes),
        prefill_temp_bytes_per_device=compiled.prefill.temp_bytes,
        cache_bytes_per_device=sum(pool.size * pool.dtype.itemsize for pool in pools),
        kv_cache_tokens=sizes.kv_cache_tokens,
        max_model_len=sizes.max_model_len,
        collectives=dict(compiled.forward.collectives + compiled.head.collectives),
    )
    # The engine sizes its cache from an estimate of the temporaries, which the compiler has now replaced.
    spare = target.memory - plan.weights_bytes_per_device - plan.cache_bytes_per_device
    if (temp := max(plan.temp_bytes_per_device, plan.prefill_temp_bytes_per_device)) > spare:
        reason = f"a step needs {temp / 1e9:.2f} GB of temporaries, and the cache leaves {spare / 1e9:.2f} GB"
        return replace(plan, fits=False, reason=reason, alternatives=("a lower --kv-cache-tokens",))
    return plan


def _compile(mesh: Mesh, function: Any, *args: Any) -> Executable:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # where Pallas learns which chip it is lowering for
        return Executable.of(function.lower(*args).compile())


def _first_layers(blueprint: Blueprint) -> Blueprint:
    kinds = [(layer.attention_spec, type(layer.mlp)) for layer in blueprint.model.layers]
    quantizer = blueprint.config.quantizer and replace(blueprint.config.quantizer, skip=())  # it may name later layers
    config = replace(blueprint.config, layers=1 + max(map(kinds.index, kinds)), quantizer=quantizer)
    return _redraw(replace(blueprint, config=config), blueprint.mesh)


def _redraw(blueprint: Blueprint, mesh: Mesh) -> Blueprint:
    model = Decoder(blueprint.config, abstract_weights(blueprint.config), mesh, blueprint.kernels)
    return replace(blueprint, mesh=mesh, model=model)


def _outline(blueprint: Blueprint, target: Target) -> Plan:
    """The part of a plan that needs no compiler."""
    kernels = blueprint.kernels
    tuned = all(
        kernels.attention_backend(layer.attention_spec).__name__.endswith(kernels.platform)
        for layer in blueprint.model.layers
    )
    return Plan(
        target=target.name,
        fits=False,
        mesh={str(axis): size for axis, size in blueprint.mesh.shape.items()},
        kernels={"attention": kernels.platform if tuned else "xla", "experts": kernels.platform},
        memory_bytes_per_device=target.memory,
        weights_bytes_per_device=weight_bytes(blueprint.model, blueprint.mesh),
        decode_floor_ms=1e3 * token_bytes(blueprint) / target.chip.bandwidth,
        collectives={},
    )


def _refusal(config: ModelConfig, target: Target, options: EngineOptions, reason: str) -> Plan:
    """Describes the widest mesh, the one that comes closest to fitting."""
    devices = target.devices()
    unlimited = Blueprint.draw(config, abstract_weights(config), replace(options, kv_cache_tokens=None), devices)
    widest = _redraw(unlimited, candidate_meshes(devices, options, config.num_experts, config.kv_heads)[-1])
    return replace(_outline(widest, target), reason=reason, alternatives=tuple(_alternatives(config, target, options)))


def _alternatives(config: ModelConfig, target: Target, options: EngineOptions) -> Iterator[str]:
    """Single changes that make it fit: to an option, or to the smallest target of each chip of the same maker."""
    changes: dict[str, dict[str, Any]] = {
        "--dtype bfloat16": {"dtype": "bfloat16"},
        **{f"--quantize {kind}": {"quantize": kind} for kind in QUANTIZATIONS},
        "the default --kv-cache-tokens and --max-model-len": {"kv_cache_tokens": None, "max_model_len": None},
        "the default --tp, --ep and --dp": {"tp": None, "ep": None, "dp": None},
        "--max-num-seqs 8 --max-step-tokens 256": {"max_num_seqs": 8, "max_step_tokens": 256},
    }
    for flags, change in changes.items():
        if (changed := replace(options, **change)) != options and _fits(config, target, changed):
            yield flags
    for chip in targets.CHIPS:
        others = [other for other in targets.sizes(chip) if type(chip) is type(target.chip) and other != target]
        if found := next((other for other in others if _fits(config, other, options)), None):
            yield f"--target {found.name}"


def _fits(config: ModelConfig, target: Target, options: EngineOptions) -> bool:
    try:
        draw(config, target, options)
    except InvalidOption:
        return False
    return True
