"""The command for a borrowed GPU. `.ci/run` rehearses jaxinfer's stages; these are its bookkeeping."""

import json
import os
import subprocess
import sys

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.workspace import ROOT, Workspace
from jaxinfer.kernels.tiles import save_entries


def run(*arguments, **settings):
    line = [sys.executable, "-m", "benchmarks", "gpu", *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)


def step(workspace, stage, tokens, speed, /, **rest):
    workspace.record(stage, "StepSpeed", workload="decode", tokens=tokens, tokens_per_second=speed, **rest)


def test_it_refuses_to_time_a_cpu(tmp_path):
    result = run("--work", tmp_path, PATH=str(tmp_path))
    assert result.returncode == 1 and "no NVIDIA GPU" in result.stderr and not result.stdout


def test_a_second_run_skips_what_has_finished_and_sets_the_latest_figures_side_by_side(tmp_path):
    workspace = Workspace(tmp_path, rehearsal=True, tune_seconds=0)
    for speed in (100, 300):
        workspace.record("llama.ours", "started")
        step(workspace, "llama.ours", 1, speed, speed={"share_of_bandwidth": 0.5})
    for tokens, speed in ((1, 150), (64, 9000)):
        step(workspace, "llama.transformers", tokens, speed, mode="compiled")
    for stage in command.STAGES:
        workspace.record(stage, "ended", status=0)
    result = run("--work", tmp_path, "--rehearse")
    assert result.returncode == 0
    warning, line = result.stdout.strip().splitlines()
    assert "measure nothing" in warning
    assert " ".join(line.split()) == "llama decode 1 300.0 tokens/s 50% of bandwidth 2.00× transformers (compiled)"


def test_a_fresh_machine_goes_on_from_what_was_copied_out(tmp_path):
    first, second = (Workspace(tmp_path / name, rehearsal=True, tune_seconds=0) for name in ("first", "second"))
    for stage in ("llama.reference", "llama.numbers", "qwen.reference"):
        first.record(stage, "ended", status=0)
    table = save_entries("H100", {"route": {"warps": 2}}, first.folder / "cache" / "jaxinfer" / "tiles")
    first.copy_to(tmp_path / "out")
    second.restore(tmp_path / "out")
    assert [stage for stage in command.STAGES if second.finished(stage)] == ["llama.reference", "llama.numbers"]
    assert (second.folder / table.relative_to(first.folder)).read_text() == table.read_text()


def test_a_stage_out_of_time_is_ended_and_leaves_its_record(tmp_path):
    workspace = Workspace(tmp_path / "work", rehearsal=True, tune_seconds=0)
    command.run_stage("llama.ours", workspace, 0.05, tmp_path / "out")
    last = json.loads((tmp_path / "out" / "results.jsonl").read_text().splitlines()[-1])
    assert (last["kind"], last["status"]) == ("ended", None) and not workspace.finished("llama.ours")
