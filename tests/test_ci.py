"""CI may go on without libtpu, but after no other failure to install."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "install-tpu"


@pytest.mark.parametrize(
    ("complaint", "goes_on"),
    [
        ("No solution found: Because libtpu was not\n      found in the package registry and ...", True),
        ("Failed to download `libtpu==0.0.50`\n  HTTP status client error (403 Forbidden)", True),
        ("Failed to download `libtpu==0.0.50`\n  connection reset", False),
        ("No solution found: Because requests was not found in the package registry and ...", False),
    ],
)
def test_only_a_refusal_of_libtpu_is_passed_over(complaint, goes_on, tmp_path):
    uv = tmp_path / "uv"
    uv.write_text(f"#!/bin/sh\necho '{complaint}' >&2\nexit 1\n")
    uv.chmod(0o755)
    result = subprocess.run([SCRIPT, uv, tmp_path], capture_output=True, text=True)
    assert (result.returncode == 0) == goes_on
    assert "refuses libtpu" in result.stdout if goes_on else complaint in result.stderr
