"""`revision`, through each command that takes it."""

import json
import os
import subprocess

import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer import LLM
from jaxinfer.errors import InvalidOption
from jaxinfer.models.convert import convert
from tests.convert.mock_hub import files_of, mock_hub
from tests.reference import tiny
from tests.serving.servers import ROOT, command


@pytest.fixture
def run(tmp_path):
    """Runs a command on `test/model`, whose main branch is of no known family and whose branch `llama` is."""

    def run(name, *arguments):
        environment = os.environ | hub.environment(tmp_path / "cache")
        line = command(name, "test/model", *arguments)
        return subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)

    with mock_hub() as hub:
        hub.publish("test/model", {"config.json": '{"model_type": "unheard-of"}'})
        files = files_of(tiny.checkpoint("llama")) | {"tekken.json": "{}"}
        run.commit = hub.publish("test/model", files, "llama")
        run.refused = hub.publish("test/model", {"config.json": '{"model_type": "mamba"}'}, "mamba")
        yield run


@pytest.mark.slow
def test_convert_takes_the_revision_and_logs_its_commit(run, tmp_path):
    child = run("convert", tmp_path / "out", "--revision", "llama")
    assert child.returncode == 0 and f"test/model is at commit {run.commit}" in child.stderr
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "llama"
    assert (tmp_path / "out" / "tekken.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("line", ["generate Hello", "bench", "plan --target h100"])
def test_a_command_reads_the_revision_that_it_is_given(run, line):
    child = run(*line.split(), "--revision", "mamba")
    assert f"test/model is at commit {run.refused}" in child.stderr
    assert child.returncode == 1 and "mamba" in child.stderr.splitlines()[-1]


def test_a_revision_of_a_folder_or_a_bucket_is_refused(store, tmp_path):
    folder = tiny.checkpoint("llama")
    for model, kind in ((folder, "a folder"), (store.upload("bucket/model", files_of(folder)), "in a bucket")):
        with pytest.raises(CheckpointError, match=f"revision=v2 is for a model on the hub, but .* is {kind}"):
            LLM(model, revision="v2")
        with pytest.raises(CheckpointError, match="revision=v2"):
            convert(model, tmp_path / "out", revision="v2")
    assert not store.downloads


@pytest.mark.parametrize("revision", ["", 2])
def test_a_revision_that_names_nothing_is_refused(revision):
    with pytest.raises(InvalidOption, match="a branch, a tag or a commit"):
        LLM(tiny.checkpoint("llama"), revision=revision)
