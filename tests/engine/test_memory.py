"""The engine is sized from the memory that is free, whoever holds the rest."""

import os

import jax
import pytest

from jaxinfer.engine import startup
from jaxinfer.engine.memory import memory_budget, size_gpu_pool
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from tests.engine.machines import GIB
from tests.models.engines import load
from tests.reference import tiny

POOL = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    ("cards", "fraction", "share"),
    [
        (["1000 MiB, 1000 MiB"], None, 0.92),
        (["1000 MiB, 990 MiB", "1000 MiB, 700 MiB"], None, 0.62),
        (["1000 MiB, 0 MiB"], None, 0.01),
        (["[N/A], [N/A]"], None, 0.92),
        (["1000 MiB, 700 MiB"], 0.5, 0.5),
    ],
)
def test_jaxs_pool_leaves_what_other_programs_hold(machine, cards, fraction, share):
    machine.cards(*cards)
    size_gpu_pool(EngineOptions(memory_fraction=fraction))
    assert float(os.environ[POOL]) == pytest.approx(share)


@pytest.mark.parametrize("variable", [POOL, "XLA_CLIENT_MEM_FRACTION"])
def test_a_pool_that_the_user_sized_stays(machine, variable):
    os.environ[variable] = "0.3"
    size_gpu_pool(EngineOptions())
    assert {name: value for name, value in os.environ.items() if "MEM_FRACTION" in name} == {variable: "0.3"}


def test_a_pool_that_cannot_reach_its_limit_is_not_counted_on(machine):
    """JAX was started first, with its default of 75%, on a card of which another program holds half."""
    machine.cards("81920 MiB, 81920 MiB", "81920 MiB, 40960 MiB")
    machine.devices("gpu", *[{"bytes_limit": 60 * GIB, "bytes_in_use": 0, "pool_bytes": 0}] * 2)
    assert memory_budget(EngineOptions()) == 39.5 * GIB
    assert memory_budget(EngineOptions(memory_fraction=0.25)) == 20 * GIB
    with pytest.raises(InvalidOption, match=r"memory_fraction=0.6 asks for 51.5 GB .* 42.4 GB are free"):
        memory_budget(EngineOptions(memory_fraction=0.6))


def test_our_own_pool_is_free_to_us_though_the_driver_counts_it_as_used(machine):
    machine.cards("81920 MiB, 4096 MiB")
    machine.devices("gpu", {"bytes_limit": 72 * GIB, "bytes_in_use": 2 * GIB, "pool_bytes": 72 * GIB})
    assert memory_budget(EngineOptions()) == 70 * GIB


def test_a_share_is_taken_once_where_the_driver_gives_no_sizes(machine):
    size_gpu_pool(EngineOptions(memory_fraction=0.5))
    machine.devices("gpu", {"bytes_limit": 20 * GIB, "bytes_in_use": 0})
    assert memory_budget(EngineOptions(memory_fraction=0.5)) == 20 * GIB


@pytest.mark.parametrize("fraction", [0.6, 0.9])
def test_a_share_is_of_cudas_total_which_is_below_the_drivers(machine, fraction):
    machine.cards("24564 MiB, 24100 MiB")
    size_gpu_pool(options := EngineOptions(memory_fraction=fraction))
    machine.devices("gpu", {"bytes_limit": int(23.5 * GIB * fraction), "bytes_in_use": 0, "pool_bytes": 0})
    assert memory_budget(options) == pytest.approx(23.5 * GIB * fraction)


@pytest.mark.parametrize(("mesh", "share"), [({"tp": 1}, 0.92), ({"tp": 2}, 0.02), ({}, 0.02)])
def test_a_busy_card_counts_only_if_the_mesh_has_it(machine, caplog, mesh, share):
    machine.cards("81920 MiB, 81920 MiB", "81920 MiB, 8192 MiB")
    size_gpu_pool(options := EngineOptions(**mesh))
    machine.devices("gpu", *[{"bytes_limit": int(80 * GIB * share), "bytes_in_use": 0, "pool_bytes": 0}] * 2)
    assert memory_budget(options) == pytest.approx(80 * GIB * share) and float(os.environ[POOL]) == share
    assert ("hold 90% of NVIDIA L4, GPU-1abc" in caplog.text) == (share < 0.5)


def test_a_tpu_gives_a_share_of_its_own_figure(machine):
    machine.devices("tpu", {"bytes_limit": 32 * GIB, "bytes_in_use": 1000})
    assert [memory_budget(EngineOptions(memory_fraction=fraction)) for fraction in (None, 1, 0.5)] == [
        32 * GIB - 1000,
        32 * GIB - 1000,
        16 * GIB,
    ]


def test_a_share_of_an_unknown_size_is_refused(machine):
    machine.devices("gpu", None)
    assert memory_budget(EngineOptions()) is None
    with pytest.raises(InvalidOption, match="report their memory"):
        memory_budget(EngineOptions(memory_fraction=0.5))


@pytest.mark.parametrize("fraction", [0, -0.5, 1.5, float("nan"), True, "0.5"])
def test_a_fraction_must_be_a_share(fraction):
    with pytest.raises(InvalidOption, match="above 0 and at most 1"):
        EngineOptions(memory_fraction=fraction)


def test_the_engine_keeps_within_its_share():
    with pytest.raises(InvalidOption, match="leaves no room"):
        load(tiny.checkpoint("llama_tied"), memory_fraction=1e-7)


@pytest.mark.parametrize(
    ("message", "explained"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00GiB.", True),
        ("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 1.00G.", True),
        ("INTERNAL: Failed to instantiate CUDA graph: CUDA_ERROR_OUT_OF_MEMORY", True),
        ("RESOURCE_EXHAUSTED: Shared memory size limit exceeded", False),
        ("RESOURCE_EXHAUSTED: Allocation (size=268435456) would exceed memory :: shape=u8[1], space=vmem", False),
    ],
)
def test_running_out_of_memory_names_the_options_that_help(monkeypatch, message, explained):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(startup, "load_params", fail)
    with pytest.raises(InvalidOption if explained else jax.errors.JaxRuntimeError) as raised:
        load(tiny.checkpoint("llama_tied"))
    assert message in str(raised.value) and ("memory_fraction, kv_cache_tokens" in str(raised.value)) == explained
