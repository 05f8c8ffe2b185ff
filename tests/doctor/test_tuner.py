"""The search, on a made-up kernel whose times are known."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from jaxinfer.doctor import tuner
from jaxinfer.doctor.stopwatch import Stopwatch
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.probes.base import Cost, Probe, Trial
from jaxinfer.kernels.probes.noise import noise


class Block(NamedTuple):
    rows: int
    warps: int


class Inner(NamedTuple):
    depth: int


ROW_SECONDS = {16: 8, 32: 4, 64: 1, 128: 0}  # 64 gives wrong results, and 128 does not compile


@dataclass(frozen=True)
class Doubling(Probe):
    """Its state is the time that it claims to have taken."""

    operation, tokens, label = "matmul", 1, "doubling"

    def cost(self, kernels):
        return Cost(1, 1)

    def make(self, kernels, key, given):
        return jnp.float32(0), noise(key, (1, 8), jnp.float32)

    def run(self, kernels, state, x):
        block = kernels.hardware.tiling("outer", {}, Block(16, 4), rows=tuple(ROW_SECONDS), warps=(2, 4, 8))
        assert block.rows != 128, "out of shared memory"
        depth = kernels.hardware.tiling("inner", {}, Inner(3), depth=(1, 3)).depth if block.warps == 8 else 3
        return x * (3 if block.rows == 64 else 2), jnp.float32(ROW_SECONDS[block.rows] + 8 / block.warps + depth)

    def reference(self, x, token):
        return x[token] + x[token]


@pytest.fixture
def trial(monkeypatch):
    def claimed(stopwatch, program):
        _, stopwatch._states = program(stopwatch._states, stopwatch._inputs)
        return float(stopwatch._states[0])

    monkeypatch.setattr(Stopwatch, "seconds", claimed)
    return Trial(Doubling(), Kernels(Hardware("gpu", interpret=True), "float32", "gpu"), jax.devices()[0])


def test_it_finds_the_fastest_tiles_that_compile_and_are_right(trial):
    tuned = tuner.tune(trial, None)
    assert tuned.tiles == {"outer": {"rows": 32, "warps": 8}, "inner": {"depth": 1}}
    assert (tuned.earlier_seconds, tuned.seconds) == (13, 6)


def test_it_starts_from_the_table_and_replaces_an_entry_that_no_longer_suits(trial):
    def tune(entry):
        return tuner.tune(Trial(trial.probe, trial.kernels.with_tiles({"outer": entry}), trial.device), None, (), 0)

    assert (tune({"rows": 32}).tiles, tune({"rows": 32}).seconds) == ({"outer": {"rows": 32}}, 9)
    assert tune({"rows": 7}).tiles == {"outer": {}}


def test_a_cpu_keeps_its_form_unless_another_also_wins_in_turns(trial, monkeypatch):
    on_cpu, claimed = Trial(trial.probe, Kernels(Hardware("cpu"), "float32"), trial.device), Stopwatch.seconds
    assert tuner.tune(on_cpu, None).tiles["outer"] == {"rows": 32, "warps": 8}

    drift = iter([2.0])  # every form is as fast as any other, but the machine was slow while the first was timed
    monkeypatch.setattr(Stopwatch, "seconds", lambda *args: bool(claimed(*args)) * next(drift, 1.0))
    assert tuner.tune(on_cpu, None).tiles == {"outer": {}}


def test_what_is_settled_is_left_alone(trial):
    assert tuner.tune(trial, None, settled={"outer"}) is None
