"""`jaxinfer doctor`, run as a user runs it."""

import json
import os
import shutil
import subprocess

import pytest

from benchmarks.support.shapes import write_config
from jaxinfer.doctor.examination import Examination, examine
from jaxinfer.doctor.findings import Kernel, Problem
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels.probes.matmuls import ExpertsProbe
from jaxinfer.models import read_config
from tests.kernels import faults
from tests.models.engines import load
from tests.reference import tiny
from tests.serving.servers import ROOT, command

SMALL = {"tp": 1, "max_num_seqs": 1, "max_step_tokens": 1}


def doctor(tmp_path, *arguments, **settings):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"} | settings
    return subprocess.run(command("doctor", *arguments), cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def config_only(tmp_path):
    shutil.copy(tiny.checkpoint("qwen3_moe") / "config.json", tmp_path)
    return tmp_path


@pytest.mark.slow
def test_on_a_cpu_it_checks_and_times_each_kernel_and_whole_steps(config_only):
    result = doctor(config_only, config_only, "--json", "--max-step-tokens", 8)
    report = json.loads(result.stdout)
    assert (result.returncode, report["version"], report["problems"]) == (0, 1, []), result.stderr
    assert report["machine"]["devices"][0]["free_bytes"] > 0 and report["ceilings"]["flops"] > 0
    checked = {(kernel["operation"], kernel["tokens"]) for kernel in report["kernels"] if kernel["ok"]}
    assert checked == {(operation, tokens) for operation in ("attention", "experts", "matmul") for tokens in (1, 8)}
    steps = [(step["workload"], step["tokens"]) for step in report["steps"]]
    assert steps == [("decode", 1), ("decode", 8), ("prefill", 8)]
    assert all(each["speed"]["share_of_bandwidth"] > 0 for each in report["kernels"] + report["steps"])


@pytest.mark.slow
def test_a_later_start_uses_the_tiles_that_it_saved(config_only, monkeypatch):
    flags = "--kernels tpu --dtype float32 --max-step-tokens 1 --max-model-len 64 --tune"
    result = doctor(config_only, config_only, *flags.split())
    assert result.returncode == 0 and "say nothing about any accelerator" in result.stdout, result.stderr
    table = config_only / "jaxinfer" / "tiles" / "tpu-interpreter.json"
    saved = json.loads(table.read_text())["tiles"]
    assert str(table) in result.stdout and {key.split()[0] for key in saved} == {"ragged_attention", "grouped_matmul"}

    # An entry that the kernel does not offer draws a warning, which shows that the engine looks up the very same keys.
    table.write_text(json.dumps({"version": 1, "tiles": {key: {"marked": True} for key in saved}}))
    monkeypatch.setenv("XDG_CACHE_HOME", str(config_only))
    warnings = []
    monkeypatch.setattr("jaxinfer.kernels.tiles.log.warning", warnings.append)
    with load(tiny.checkpoint("qwen3_moe"), step=1, kernels="tpu") as engine:
        engine.logits([1, 2])
    assert all(any(key in warning for warning in warnings) for key in saved)


@pytest.mark.slow
def test_when_jax_does_not_start_it_gives_the_remedy(machine, tmp_path):
    machine.cards("23034 MiB, 12000 MiB", driver="470.82")
    result = doctor(tmp_path, JAX_PLATFORMS="absent")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    for text in ("NVIDIA 470.82", "JAX does not start", "is too old for JAX", "Other programs hold 48%"):
        assert text in result.stdout


def test_a_failing_kernel_is_a_problem_and_is_not_timed(monkeypatch):
    faults.experts_do_not_compile(monkeypatch.setattr)
    examination = Examination(read_config(tiny.checkpoint("qwen3_moe")), EngineOptions(kernels="gpu", **SMALL))
    only_experts = [probe for probe in examination._probes([1]) if isinstance(probe, ExpertsProbe)]
    monkeypatch.setattr(examination, "_probes", lambda buckets: only_experts)
    kernel, problem = examination.check_kernels()
    assert kernel == Kernel("experts", "gpu", "3 of 8, 8 × 50 × 64", 1, False, None, None)
    assert isinstance(problem, Problem) and "Unimplemented primitive. An engine will use XLA" in problem.text
    assert examination.engine_config.choices["experts"].backend == "xla"


def test_a_model_too_large_loses_layers_and_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.doctor.examination.memory_budget", lambda options: 10e9)
    examination = Examination(read_config(write_config(tmp_path, "llama-3.1-8b")), EngineOptions(**SMALL))
    model, problem = examination.describe("Llama")
    assert "6 of 32 layers" in str(model) and "does not fit; try --quantize" in problem.text


def test_options_that_do_not_suit_the_machine_are_a_problem_in_the_report():
    *_, last = examine(None, EngineOptions(tp=64))
    assert isinstance(last, Problem) and "64 devices, but there are 4" in last.text


def test_a_revision_without_a_model_is_refused():
    with pytest.raises(InvalidOption, match="needs a model"):
        next(examine(None, EngineOptions(revision="main")))
