"""The server's scripts in `benchmarks/`, cut short. Each checks its own results, and exits non-zero if one is wrong."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.reference.tiny import checkpoint
from tests.serving.servers import ROOT
from tests.text.tiny_tokenizer import THINKING_TEMPLATE, write_tokenizer

pytestmark = pytest.mark.slow


def run(script, *arguments):
    command = [sys.executable, "-m", "benchmarks", script, *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_server_survives_hard_use():
    assert run("stress", "--scale", 0.1).splitlines()[-1].startswith("sigterm: exited")


def test_many_streams_over_a_simulated_device_each_get_their_text(tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    write_tokenizer(model, THINKING_TEMPLATE)
    assert "all correct" in run("host", model, "--streams", 32, "--seconds", 1)
