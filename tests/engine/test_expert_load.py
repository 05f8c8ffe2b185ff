"""The counts of each expert's tokens. `tests/models/test_dp_attention.py` has them through the engine."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.expert_load import READING_PERIOD, ExpertLoad, LoadReader, count
from jaxinfer.engine.options import EngineOptions
from jaxinfer.models import abstract_weights, read_config
from tests.reference import tiny


def resolve(**mesh):
    """Its first layer is dense, and its second has 4 experts."""
    config = read_config(tiny.checkpoint("llama4"))
    return EngineConfig.resolve(config, abstract_weights(config), EngineOptions(**mesh), jax.devices())


@pytest.mark.parametrize("scatter", [False, True])
def test_padding_is_not_counted(scatter):
    chosen = np.int32([[[0, 3], [3, 1], [-1, -1]], [[2, 1], [1, 2], [-1, -1]]])
    counts = jax.jit(count, static_argnums=2)(np.ones((2, 4), np.uint32), list(chosen), scatter)
    assert counts.tolist() == [[2, 2, 1, 3], [1, 3, 3, 1]]


@pytest.mark.parametrize(
    ("mesh", "devices"),
    [
        ({"ep": 2, "dp_attention": False}, [3, 7, 30, 70]),
        ({"ep": 2, "dp_attention": True}, [11, 22, 33, 44]),
        ({"tp": 2, "dp_attention": True}, [33, 33, 77, 77]),
    ],
)
def test_a_device_is_charged_for_the_experts_that_it_holds(mesh, devices):
    load = ExpertLoad.of(np.array([[[1, 2, 3, 4]], [[10, 20, 30, 40]]]), resolve(dp=2, **mesh))
    assert jax.tree.map(np.ndarray.tolist, load) == ({1: [11, 22, 33, 44]}, {1: devices})


def test_a_busy_engine_is_read_now_and_then_and_its_counters_may_wrap_around():
    on_device, readings = np.zeros((1, 4), np.uint32), []

    def expert_counts():
        readings.append(on_device.copy())
        return readings[-1]

    programs = SimpleNamespace(engine_config=resolve(tp=1))
    reader, steps = LoadReader(SimpleNamespace(programs=programs, expert_counts=expert_counts)), 5 * READING_PERIOD + 3
    for step in range(1, steps + 1):
        on_device[:, 2] += 2**26
        reader.before_collection(last=step == steps)
        assert reader.load.experts[1][2] >= (step - READING_PERIOD) * 2**26
    assert reader.load.experts[1].tolist() == [0, 0, steps * 2**26, 0] and len(readings) == 6
