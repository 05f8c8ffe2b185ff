"""/update_weights_from_disk, over a real engine whose weights write a fixed script."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from jaxinfer.engine.options import EngineOptions
from jaxinfer.models.convert import convert
from jaxinfer.text.pipeline import Pipeline
from tests.engine.driver import compilations, greedy
from tests.serving.servers import serving, until
from tests.text.scripted import write_scripted

ROUTE = "/update_weights_from_disk"
PROMPT = "A prompt that is longer than a page. " * 2


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`new` has the shapes of `old`, and a last norm of zeros, so it always gives token 0."""
    root = tmp_path_factory.mktemp("weights") / "root"
    old = write_scripted(root / "old")
    weights = load_file(old / "model.safetensors")
    weights["model.norm.weight"] = 0 * weights["model.norm.weight"]
    save_file(weights, shutil.copytree(old, root / "new") / "model.safetensors")
    shutil.copytree(root / "new", root.parent / "outside")
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    pipeline = Pipeline.load(root / "old", EngineOptions(dtype="float32", tp=1, max_num_seqs=1, max_step_tokens=1))
    with serving(pipeline, tmp_path_factory.mktemp("storage"), weights_root=str(root), api_key="key") as client:
        client.http.headers["x-api-key"] = "key"
        yield client


def complete(client):
    reply = client.post("/generate", text=PROMPT, sampling_params={"temperature": 0, "max_new_tokens": 3})
    return reply["output_ids"], reply["meta_info"]["cached_tokens"]


def test_a_running_request_ends_on_the_old_weights_and_a_new_one_waits_for_the_new(server, root):
    (old, _), engine = complete(server), server.engine
    assert old != [0] * 3 and complete(server)[1] > 0
    started, resume, updates = threading.Event(), threading.Event(), []

    def sink(update):
        started.set()
        resume.wait()
        updates.append(update.token)

    with ThreadPoolExecutor(2) as threads, compilations() as seen:
        try:
            engine.submit([greedy(server.service.pipeline.tokenize(PROMPT, add_special=True), 3)], sink)
            until(started.is_set)
            update = threads.submit(server.post, ROUTE, model_path="new")
            until(lambda: not engine._inbox.empty())
            held = threads.submit(complete, server)
            until(lambda: engine.stats().waiting)
        finally:
            resume.set()
        assert (update.result()["success"], update.result()["num_paused_requests"]) == (True, 1)
        assert (updates, held.result()) == (old, ([0] * 3, 0))
    assert seen == []
    server.post(ROUTE, model_path=str(root / "old"))
    assert complete(server) == (old, 0)


def damaged(folder, root):
    convert(root / "new", folder)
    for chunk in (folder / "weights" / "layers.0.mlp.up.weight").glob("0*"):
        chunk.unlink()


def another_model(folder, root):
    config = shutil.copytree(root / "new", folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))


def with_a_link_out(folder, root):
    shutil.copytree(root / "new", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors").symlink_to(root.parent / "outside" / "model.safetensors")


@pytest.mark.parametrize(
    ("path", "make", "cause"),
    [
        ("../outside", None, "inside --weights-root"),
        ("missing", None, "inside --weights-root"),
        ("a\0", None, "null|inside --weights-root"),
        ("link", lambda folder, root: folder.symlink_to(root.parent / "outside"), "inside --weights-root"),
        ("linked", with_a_link_out, "model.safetensors, a link that leads out"),
        ("empty", lambda folder, root: folder.mkdir(), "config.json is missing"),
        ("damaged", damaged, "layers.0.mlp.up.weight .* is missing or truncated"),
        ("another", another_model, "norm_eps=0.5"),
        ("rounded", lambda folder, root: convert(root / "new", folder, quantize="int8"), "shape or quantisation"),
    ],
)
def test_after_a_refusal_the_old_weights_still_serve(server, root, path, make, cause):
    if make:
        make(root / path, root)
    response = server.http.post(ROUTE, json={"model_path": path})
    assert (response.status_code, response.json()["success"]) == (400, False)
    assert re.search(cause, response.json()["message"])
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert complete(server)[0] != [0] * 3


def test_the_route_is_off_by_default_and_otherwise_documented_and_behind_the_key(server, client):
    assert client.http.post(ROUTE, json={"model_path": "new"}).status_code == 404
    assert server.http.post(ROUTE, json={"model_path": "new"}, headers={"x-api-key": "no"}).status_code == 401
    assert [ROUTE in each.http.get("/openapi.json").json()["paths"] for each in (server, client)] == [True, False]
