"""The entry point of `benchmarks/`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import main, sources

ROOT = Path(__file__).parent.parent


def run_without_packages(*arguments):
    """With `-S`, Python sees its standard library and the clone, and nothing that was installed."""
    line = [sys.executable, "-S", "-E", "-m", "benchmarks", *arguments]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


def test_the_list_describes_exactly_the_benchmarks_that_the_docs_cite():
    listed = re.findall(r"(?m)^  (\w+) +\w.*[.?]$", run_without_packages().stdout)
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert listed == sorted(set(re.findall(r"python -m benchmarks ([a-z]\w+)", docs)))


def test_one_benchmark_runs_without_the_libraries_of_the_others():
    result = run_without_packages("gpu", "--help")
    assert result.returncode == 0 and "--rehearse" in result.stdout


def test_the_gpu_command_also_runs_as_a_module():
    line = [sys.executable, "-S", "-m", "benchmarks.gpu", "--help"]
    assert "--rehearse" in subprocess.check_output(line, cwd=ROOT, text=True)


def test_an_unknown_name_is_refused_with_the_known_ones():
    result = run_without_packages("support")
    assert result.returncode == 1 and "no benchmark is called support; use checkpoints, " in result.stderr


@pytest.mark.parametrize("name", sorted(sources().keys() - {"harness"}))  # that one imports lm-eval, and so torch
def test_every_benchmark_imports_and_explains_its_arguments(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", name, "--help"])
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0 and f"python -m benchmarks {name}" in capsys.readouterr().out
