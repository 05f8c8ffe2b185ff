"""Converted folders pass between the oldest Orbax and TensorStore that pyproject.toml allows and the installed ones."""

import os
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from jaxinfer.models.convert import convert
from tests.models.params import assert_same_params
from tests.reference import tiny_quantized
from tests.test_extras import PROJECT

pytestmark = pytest.mark.slow

CONVERT_AGAIN = """
import sys, orbax.checkpoint, tensorstore
from jaxinfer.models.convert import convert
libraries, source, out = sys.argv[1:]
assert all(module.__file__.startswith(libraries) for module in (orbax.checkpoint, tensorstore))
convert(source, out)
"""


def oldest(name):
    (requirement,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == name)
    (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return f"{name}=={floor}"


def test_the_oldest_libraries_read_what_these_write_and_write_what_these_read(tmp_path):
    libraries, source = tmp_path / "libraries", tiny_quantized.checkpoint("gptq")
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", libraries]
    subprocess.run(
        [sys.executable, "-m", "uv", *install, *map(oldest, ["orbax-checkpoint", "tensorstore"])], check=True
    )
    convert(source, tmp_path / "new")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(libraries), os.environ.get("PYTHONPATH", "")])}
    line = [sys.executable, "-c", CONVERT_AGAIN, libraries, tmp_path / "new", tmp_path / "old"]
    subprocess.run(line, env=environment, check=True)
    assert_same_params(tmp_path / "old", source)
