"""`resolve` against a mock hub on loopback. The client reads its address at import, so it runs in a child."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jaxinfer_convert import CheckpointError, resolve

COMMIT = "1" * 40


def index(*shards):
    return json.dumps({"weight_map": {str(number): shard for number, shard in enumerate(shards)}})


NEEDED = {
    "test/single": {"config.json": "{}", "tokenizer.json": "{}", "model.safetensors": "single"},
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
    "test/converted": {"config.json": "{}", "jaxinfer.json": "{}", "weights/embed.weight/.zarray": "array"},
}
CLUTTER = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "modeling.py"], "clutter")
REPOS = {name: files | CLUTTER for name, files in NEEDED.items()} | {
    "test/gated": {"config.json": "{}"},
    "test/model-GGUF": {"model-Q4_K_M.gguf": "GGUF"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, rest = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)([^?]*)", self.path).groups()
        file = rest.partition(f"/resolve/{COMMIT}/")[2]
        if repo not in REPOS:
            return self.reply(401, "", {"X-Error-Code": "RepoNotFound"})
        if file and repo == "test/gated":
            return self.reply(403, "", {"X-Error-Code": "GatedRepo"})
        if file:
            return self.reply(200, REPOS[repo][file], {"X-Repo-Commit": COMMIT, "ETag": digest(REPOS[repo][file])})
        tree = [{"type": "file", "path": n, "size": len(text), "oid": digest(text)} for n, text in REPOS[repo].items()]
        info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in REPOS[repo]]}
        self.reply(200, json.dumps(tree if rest.startswith("/tree") else info), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


CHILD = """
import json, sys
from jaxinfer_convert import CheckpointError, resolve
def outcome(name):
    try:
        folder = resolve(name.removesuffix("?"), weights=not name.endswith("?"))
    except CheckpointError as error:
        return str(error)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each name, its files or its error: with the hub, then offline. A final "?" asks for no weights."""
    home = tmp_path_factory.mktemp("hub")

    def run(names, **settings):
        inherited = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        local = {"HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        env = inherited | local | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"} | settings
        child = subprocess.run([sys.executable, "-c", CHILD, *names], env=env, capture_output=True, text=True)
        assert (child.returncode, child.stderr) == (0, "")
        return json.loads(child.stdout)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = run(["test/single?", *REPOS, "test/mispelt", "not a name"])
        offline = run([*NEEDED, "test/uncached"], HF_HUB_OFFLINE="1")
        server.shutdown()
    return online, offline


@pytest.mark.parametrize("repo", NEEDED)
def test_only_the_needed_files_are_downloaded_and_they_serve_offline(repo, outcomes):
    online, offline = outcomes
    assert online[repo] == offline[repo] == NEEDED[repo]


def test_weights_can_be_left_out(outcomes):
    assert outcomes[0]["test/single?"].keys() == {"config.json", "tokenizer.json"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test/gated", "is gated; accept its licence"),
        ("test/mispelt", "is neither a folder nor a model on the hub"),
        ("not a name", "is neither a folder nor a model on the hub"),
        ("test/model-GGUF", "is in GGUF format"),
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
