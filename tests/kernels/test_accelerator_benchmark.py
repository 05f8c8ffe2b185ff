"""The benchmark for accelerators, run as its user runs it, but at toy sizes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "accelerator.py"
# All of our dependencies that neither JAX nor Flax brings along.
ABSENT = (
    "huggingface_hub jaxtyping jinja2 llguidance PIL prometheus_client pydantic sentencepiece starlette tokenizers zmq"
)


def run(folder, *flags):
    bare = f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT.split()})); "
    command = [sys.executable, "-c", f"{bare}runpy.run_path({str(SCRIPT)!r}, run_name='__main__')", *flags]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3000)


@pytest.mark.slow
def test_tiny_mode_needs_only_jax_and_flax_and_says_that_it_measures_nothing(tmp_path):
    result = run(tmp_path, "--tiny")
    assert result.returncode == 0, result.stderr
    assert "no measurement of any hardware" in result.stdout
    counts = [result.stdout.count(text) for text in ("  ok\n", "% of bandwidth", "% of the matmul rate")]
    assert counts == [3, 4, 2]


@pytest.mark.slow
def test_it_refuses_to_time_a_cpu(tmp_path):
    result = run(tmp_path)
    assert result.returncode == 1 and "no GPU or TPU" in result.stderr and not result.stdout
