"""Two processes with two CPU devices each, against one process with one."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.parallel.cluster import cluster
from tests.reference import tiny
from tests.serving.servers import COMPLETIONS, serving, until
from tests.text.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow

SMALL = ["--dtype", "float32", "--max-num-seqs", 8, "--max-step-tokens", 8]
MESHES = {"ep": ["--ep", 2, "--tp", 2], "dp": ["--dp", 2, "--ep", 2]}  # the first axis is the one across hosts
REFERENCE = tiny.expected("granitemoe")
BODIES = [
    {"max_tokens": 12, "logprobs": 2, "seed": 5, "ignore_eos": True} | body
    for body in (
        {"prompt": REFERENCE.prompt, "temperature": 0},
        {"prompt": REFERENCE.prompt, "temperature": 0, "echo": True},
        {"prompt": "Once", "n": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repeat_penalty": 1.3},
        {"prompt": "ab ab ab ab", "dry_multiplier": 2.0, "xtc_probability": 0.5, "logit_bias": {"97": 3}},
        {"prompt": "Twice", "mirostat": 2},
        {"prompt": "Digits", "regex": "[0-9]{20}"},
    )
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(tiny.checkpoint("granitemoe"), tmp_path_factory.mktemp("model") / "moe")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=8, max_step_tokens=8)
    with serving(Pipeline.load(model, options), tmp_path_factory.mktemp("storage")) as client:
        return [client.post(COMPLETIONS, **body) for body in BODIES]


def assert_same(replies, expected):
    for reply, wanted in zip(replies, expected, strict=True):
        for ours, theirs in zip(reply["choices"], wanted["choices"], strict=True):
            assert (ours["text"], ours["logprobs"]["tokens"]) == (theirs["text"], theirs["logprobs"]["tokens"])
            assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=2e-3)


def serve(model, folder, *flags, **shape):
    return cluster(
        folder, "serve", model, "--port", 0, "--file-storage-path", folder / "files", *SMALL, *flags, **shape
    )


@pytest.mark.parametrize("axis", MESHES)
def test_two_hosts_serve_as_one_does_and_sigterm_ends_both(model, expected, tmp_path, axis):
    with serve(model, tmp_path, *MESHES[axis]) as hosts:
        client = hosts.client()
        with client.connect(COMPLETIONS, {"prompt": "a", "n": 64, "max_tokens": 200, "ignore_eos": True}):
            until(lambda: client.metric("requests_processing"))
        until(lambda: not client.metric("requests_processing") + client.metric("requests_deferred"))
        assert client.metric("tokens_predicted_total") < 64 * 200

        with ThreadPoolExecutor(len(BODIES)) as pool:
            assert_same(pool.map(lambda body: client.post(COMPLETIONS, **body), BODIES), expected)
        hosts.processes[0].send_signal(signal.SIGTERM)
        assert hosts.exits(60) == [0, 0]


@pytest.mark.parametrize("axis", MESHES)
def test_two_hosts_run_a_batch_as_one_does(model, expected, tmp_path, axis):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(body) + "\n" for body in BODIES))
    with cluster(tmp_path, "batch", model, "-i", source, "-o", target, *SMALL, *MESHES[axis]) as hosts:
        assert hosts.exits() == [0, 0], hosts.log(0)
    results = sorted(map(json.loads, target.read_text().splitlines()), key=lambda result: result["line"])
    assert_same([result["response"]["body"] for result in results], expected)


def test_when_a_host_dies_the_other_exits_within_a_minute(model, tmp_path):
    """Two jobs at once, since each mostly waits: one loses its follower, and the other its leader."""
    flags = ["--ep", 2, "--max-num-seqs", 1, "--max-step-tokens", 1]
    with (
        serve(model, tmp_path / "a", *flags, devices=1) as first,
        serve(model, tmp_path / "b", *flags, devices=1) as second,
    ):
        busy, _ = first.client(), second.client()
        with busy.connect(COMPLETIONS, {"prompt": "a", "n": 64, "max_tokens": 200, "ignore_eos": True}):
            until(lambda: busy.metric("tokens_predicted_total"))
            first.processes[1].kill()
            second.processes[0].kill()
            until(lambda: None not in [each.poll() for each in first.processes + second.processes], 60)
        assert 0 not in first.exits() + second.exits()


def test_hosts_with_different_flags_are_told_so(model, tmp_path):
    with serve(model, tmp_path, last_host=["--page-size", 4]) as hosts:
        assert hosts.exits() == [1, 1]
        assert all("process 1 has another page_size" in hosts.log(index) for index in range(2))


def test_a_port_in_use_on_the_leader_ends_every_host(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with serve(model, tmp_path, "--port", taken.getsockname()[1]) as hosts:
            assert hosts.exits() == [1, 1]
        assert "is in use" in hosts.log(1)
