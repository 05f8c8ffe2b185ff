"""TPUs as far as jaxlib alone knows them: enough to lower a program to Mosaic and StableHLO, but not to compile it."""

from dataclasses import replace
from importlib.util import find_spec

import jax
import pytest

from jaxinfer.engine.config import EngineConfig
from jaxinfer.models import abstract_weights
from jaxinfer.plan import targets

needs_libtpu = pytest.mark.skipif(find_spec("libtpu") is None, reason="libtpu, the TPU compiler, is not installed")


def devices(name):
    return targets.parse(name).absent_tpus()


def resolve_config(config, name, options):
    engine_config = EngineConfig.resolve(
        config, abstract_weights(config), options, devices(name), targets.parse(name).memory
    )
    return replace(engine_config, mesh=engine_config.mesh.abstract_mesh)


def lower(mesh, function, *args):
    with jax.sharding.use_abstract_mesh(mesh):  # where Pallas learns which chip it is lowering for
        return function.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
