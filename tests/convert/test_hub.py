"""`resolve` against a mock hub on loopback."""

import json
import os
import subprocess
import sys

import pytest
from jaxinfer_convert import CheckpointError, resolve

from tests.convert.mock_hub import mock_hub


def index(*shards):
    return json.dumps({"weight_map": {str(number): shard for number, shard in enumerate(shards)}})


NEEDED = {
    "test/single": {"config.json": "{}", "tokenizer.json": "{}", "tekken.json": "{}", "model.safetensors": "single"},
    "test/sharded": {
        "config.json": "{}",
        "additional_chat_templates/tool_use.jinja": "template",
        "model.safetensors.index.json": index("a.safetensors", "b.safetensors"),
        "a.safetensors": "a",
        "b.safetensors": "b",
    },
    "test/tower": {
        "config.json": '{"mm_vision_tower": "./vit/clip"}',
        "pytorch_model.bin.index.json": index("a.bin"),
        "a.bin": "a",
        "vit/clip/config.json": "{}",
        "vit/clip/pytorch_model.bin": "tower",
    },
    "test/converted": {
        "config.json": "{}",
        "jaxinfer.json": '{"format_version": 1}',
        "weights/embed.weight/.zarray": "array",
    },
}
CLUTTER = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "modeling.py"], "clutter")
REPOS = {name: files | CLUTTER for name, files in NEEDED.items()} | {
    "test/gated": {"config.json": "{}"},
    "test/unlisted": {"config.json": "{}"},
    "test/model-GGUF": {"model-Q4_K_M.gguf": "GGUF"},
}


CHILD = """
import json, sys
from jaxinfer_convert import CheckpointError, resolve
def outcome(request):
    name, _, revision = request.removesuffix("?").partition("@")
    try:
        folder = resolve(name, weights=not request.endswith("?"), revision=revision or None)
    except CheckpointError as error:
        return str(error)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
print(json.dumps({request: outcome(request) for request in sys.argv[1:]}))
"""


def resolved(hub, home, requests, **settings):
    """For each `NAME` or `NAME@REVISION`, its files or its error. A final "?" asks for no weights."""
    inherited = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
    env = inherited | {"HOME": str(home)} | hub.environment(home) | settings
    child = subprocess.run([sys.executable, "-c", CHILD, *requests], env=env, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    return json.loads(child.stdout)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """With the hub, then offline."""
    home = tmp_path_factory.mktemp("hub")
    with mock_hub() as hub:
        for repo, files in REPOS.items():
            hub.publish(repo, files)
        hub.publish("test/half", NEEDED["test/single"])
        online = resolved(hub, home, ["test/single?", "test/half?", *REPOS, "test/mispelt", "not a name"])
        offline = resolved(hub, home, [*NEEDED, "test/uncached", "test/half"], HF_HUB_OFFLINE="1")
    return online, offline


@pytest.mark.parametrize("repo", NEEDED)
def test_only_the_needed_files_are_downloaded_and_they_serve_offline(repo, outcomes):
    online, offline = outcomes
    assert online[repo] == offline[repo] == NEEDED[repo]


def test_weights_can_be_left_out(outcomes):
    assert outcomes[0]["test/single?"].keys() == {"config.json", "tokenizer.json", "tekken.json"}


def test_a_revision_is_a_branch_or_a_commit_and_serves_offline(tmp_path):
    old, new = ({"config.json": "{}", "model.safetensors": text} for text in ("old", "new"))
    with mock_hub() as hub:
        commit = hub.publish("test/model", old, "v1")
        hub.publish("test/model", new)
        wanted = {"test/model": new, "test/model@v1": old, f"test/model@{commit}": old}
        online = resolved(hub, tmp_path, [*wanted, "test/model@v2"])
        offline = resolved(hub, tmp_path, [*wanted, "test/model@v2"], HF_HUB_OFFLINE="1")
    assert online.pop("test/model@v2").startswith("test/model has no revision v2; give one of")
    assert "not wholly in the local cache at revision v2" in offline.pop("test/model@v2")
    assert online == offline == wanted


def test_the_disk_must_hold_the_weights_unless_another_commit_has_brought_them(tmp_path):
    model = {"config.json": "{}", "model.safetensors": "weights"}
    with mock_hub() as hub:
        hub.publish("test/model", model)
        resolved(hub, tmp_path, ["test/model"])
        hub.claimed_sizes["model.safetensors"] = 10**18
        hub.publish("test/model", model | {"README.md": "only this is new"})
        hub.publish("test/model", model | {"model.safetensors": "retrained"}, "retrained")
        found = resolved(hub, tmp_path, ["test/model", "test/model@retrained"])
    assert found["test/model"] == model
    assert "make room, or set HF_HUB_CACHE" in found["test/model@retrained"]
    assert hub.downloads.count("model.safetensors") == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test/gated", "is gated; accept its licence"),
        ("test/mispelt", "is neither a folder nor a model on the hub"),
        ("not a name", "is neither a folder nor a model on the hub"),
        ("test/model-GGUF", "is in GGUF format"),
        ("test/unlisted", "is not a folder, is not wholly in the local cache, and the hub answered 404 to http"),
        ("test/half", "is not a folder, is not wholly in the local cache"),
        ("test/uncached", "is not a folder, is not wholly in the local cache"),
    ],
)
def test_model_that_cannot_be_had_gets_one_line_naming_the_cause(name, cause, outcomes):
    message = (outcomes[0] | outcomes[1])[name]
    assert message.startswith(f"{name} {cause}") and "\n" not in message


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "is in GGUF format"),
        ("model.gguf", "is in GGUF format"),
        ("model.safetensors", "is a file; give the folder"),
        ("empty", "has no config.json"),
        ("absent", "there is no folder"),
    ],
)
def test_local_path_that_is_no_model_is_refused(name, message, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=message):
        resolve(str(tmp_path / name))
