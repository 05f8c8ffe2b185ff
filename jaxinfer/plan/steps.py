"""The engine's own steps, traced from abstract weights, and then compiled or only lowered."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.params import head_params
from jaxinfer.engine.programs import RANK, Programs
from jaxinfer.models import Decoder, abstract_weights
from jaxinfer.parallel.mesh import DATA
from jaxinfer.plan.executable import Executable
from jaxinfer.plan.traffic import Collective, collectives_of


@dataclass(frozen=True)
class CompiledStep:
    forward: Executable  # for one token
    head: Executable  # for one row
    prefill: Executable  # for the longest step, but only as many layers as it takes to have one of each kind
    collectives: list[Collective]  # of the first two


class _Traced(NamedTuple):
    forward: jax.stages.Traced
    head: jax.stages.Traced
    prefill: jax.stages.Traced

    def collectives(self, mesh: AbstractMesh) -> list[Collective]:
        return [each for step in (self.forward, self.head) for each in collectives_of(step.jaxpr.jaxpr, mesh.shape)]


def compile_steps(engine_config: EngineConfig) -> CompiledStep:
    mesh = engine_config.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):  # where Pallas learns which chip it is lowering for
        traced = _trace(engine_config, engine_config.mesh)
        forward, head, prefill = (Executable.of(step.lower().compile()) for step in traced)
    return CompiledStep(forward, head, prefill, traced.collectives(mesh))


def lower_steps(engine_config: EngineConfig) -> list[Collective]:
    """For TPUs, without their compiler. It raises if a kernel does not lower, and gives a decode step's collectives."""
    mesh = engine_config.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        traced = _trace(engine_config, mesh)
        for step in traced:
            step.lower(lowering_platforms=("tpu",))
    return traced.collectives(mesh)


def on_mesh(engine_config: EngineConfig, mesh: Mesh, dp_attention: bool) -> EngineConfig:
    """With the same sizes, and no drafter."""
    config = engine_config.model_config
    model = Decoder(config, abstract_weights(config), mesh, engine_config.kernels, dp_attention)
    return replace(engine_config.without_drafter(), mesh=mesh, model=model)


def _trace(engine_config: EngineConfig, mesh: Any) -> _Traced:
    """`mesh` is that of `engine_config`, or its abstract twin."""
    programs = Programs(replace(engine_config, mesh=mesh))
    params, cache, *rest = programs.abstract_inputs(1)
    rows = jax.ShapeDtypeStruct((mesh.shape[DATA],), jnp.int32, sharding=NamedSharding(mesh, RANK))
    short = Programs(replace(_first_layers(engine_config), mesh=mesh))  # layers take turns with the same temporaries
    return _Traced(
        forward=programs.forward.trace(params, cache, *rest),
        head=programs.head.trace(head_params(params), cache.hidden, rows),
        prefill=short.forward.trace(*short.abstract_inputs(engine_config.sizes.max_step_tokens)),
    )


def _first_layers(engine_config: EngineConfig) -> EngineConfig:
    config = engine_config.model_config
    kinds = [nnx.graphdef(layer) for layer in engine_config.model.layers]
    quantizer = config.quantizer and replace(config.quantizer, skip=())  # it may name later layers
    config = replace(config, layers=1 + max(map(kinds.index, kinds)), quantizer=quantizer)
    short = on_mesh(replace(engine_config, model_config=config), engine_config.mesh, engine_config.dp_attention)
    return replace(short, sizes=replace(short.sizes, groups=short.model.cache_groups))
