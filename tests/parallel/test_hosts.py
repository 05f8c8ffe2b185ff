"""Two processes with two CPU devices each, against one process with one."""

import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import log_softmax

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.convert.mock_hub import files_of, mock_hub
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
        {"prompt": "Again", "logit_bias": {"97": 100}, "max_tokens": 50},  # which n-grams foresee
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


def assert_pools_as_transformers(client):
    """The head is linear, so an embedding leads to logits that are a multiple of transformers'."""
    prompts, logits = [REFERENCE.prompt[:end] for end in (3, 20, 41)], REFERENCE.logits[[2, 19, 40]]
    scores = client.post("/v1/score", query=[], items=prompts, label_token_ids=[5, 300])["scores"]
    np.testing.assert_allclose(np.log(scores), log_softmax(logits, axis=1)[:, [5, 300]], atol=2e-3)
    weights = tiny.tensors("granitemoe")
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).astype(np.float32)
    for entry, wanted in zip(client.post("/v1/embeddings", input=prompts)["data"], logits, strict=True):
        ours = head @ entry["embedding"]
        np.testing.assert_allclose(ours * np.linalg.norm(wanted) / np.linalg.norm(ours), wanted, atol=2e-3)


def serve(model, folder, *flags, **shape):
    return cluster(
        folder, "serve", model, "--port", 0, "--file-storage-path", folder / "files", *SMALL, *flags, **shape
    )


def batch(model, folder, *flags, **shape):
    folder.mkdir(exist_ok=True)
    (folder / "in.jsonl").write_text("".join(json.dumps(body) + "\n" for body in BODIES))
    return cluster(
        folder, "batch", model, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl", *SMALL, *flags, **shape
    )


def assert_batch_answered(hosts, expected):
    assert hosts.exits() == [0, 0], hosts.log(0) + hosts.log(1)
    lines = (hosts.folder / "out.jsonl").read_text().splitlines()
    results = sorted(map(json.loads, lines), key=lambda result: result["line"])
    assert_same([result["response"]["body"] for result in results], expected)


def retrained(model, folder):
    """A copy of `model` with the same config and other weights."""
    shutil.copytree(model, folder)
    weights = {name: value + value for name, value in tiny.tensors("granitemoe").items()}
    save_file(weights, folder / "model.safetensors")
    return folder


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
        assert_pools_as_transformers(client)
        hosts.processes[0].send_signal(signal.SIGTERM)
        assert hosts.exits(60) == [0, 0]


@pytest.mark.parametrize("axis", MESHES)
def test_two_hosts_run_a_batch_with_speculation_as_one_does_without(model, expected, tmp_path, axis):
    with batch(model, tmp_path, *MESHES[axis], "--speculate", "ngram" if axis == "ep" else model) as hosts:
        assert_batch_answered(hosts, expected)
        assert "accepted_prediction_tokens" in (tmp_path / "out.jsonl").read_text()


def test_sequences_that_two_hosts_preempt_go_on_as_they_would_have(model, tmp_path):
    """Each data rank starts three choices, and its cache cannot hold two to their end."""
    body = BODIES[0] | {"prompt": "Twice", "n": 6, "max_tokens": 24, "temperature": 1, "mirostat": 2}
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=8, max_step_tokens=8)
    with serving(Pipeline.load(model, options), tmp_path / "roomy") as client:
        undisturbed = client.post(COMPLETIONS, **body)
    with serve(model, tmp_path, "--dp", 2, "--page-size", 4, "--kv-cache-tokens", 32, devices=1) as hosts:
        assert_same([hosts.client().post(COMPLETIONS, **body)], [undisturbed])


def test_the_coordinators_host_leads_however_jax_numbers_the_processes(model, expected, tmp_path):
    with batch(model, tmp_path, *MESHES["dp"], behaviour="tpu_numbering") as hosts:
        assert_batch_answered(hosts, expected)
        assert "lines answered" in hosts.log(0) and "Process 1 is ready" in hosts.log(1)


def test_a_kernel_that_is_wrong_on_one_host_is_used_on_none(model, expected, tmp_path):
    flags = "--ep", 2, "--kernels", "gpu"
    with batch(model, tmp_path, *flags, devices=1, behaviour="faulty_follower") as hosts:
        assert_batch_answered(hosts, expected)
        assert all("takes over the attention" in hosts.log(index) for index in (0, 1))
        assert "attention: xla, experts: gpu" in hosts.log(0)


@pytest.mark.parametrize(("behaviour", "caches"), [(None, "aa"), (None, "ab"), ("gpu_tuning", "ab")])
def test_a_second_start_works_with_shared_and_separate_compilation_caches(model, expected, tmp_path, behaviour, caches):
    def settings(index):
        return {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / caches[index])}

    for start in ("first", "second"):
        with batch(model, tmp_path / start, "--ep", 2, devices=1, settings=settings, behaviour=behaviour) as hosts:
            assert_batch_answered(hosts, expected)
    assert bool(list(tmp_path.glob("a/*"))) == (behaviour is None)


def test_hosts_download_one_commit_at_the_same_time_though_the_branch_moves(model, expected, tmp_path):
    both_downloading = threading.Barrier(2, timeout=120)

    def before_download(name):
        if name == "config.json":  # process 0 has chosen its commit, and no follower has asked yet
            hub.publish("test/model", newer)
        if name == "model.safetensors":
            both_downloading.wait()

    def settings(index):
        return hub.environment(tmp_path / f"cache-{index}")

    newer = files_of(retrained(model, tmp_path / "newer"))
    with mock_hub() as hub:
        commit, hub.before_download = hub.publish("test/model", files_of(model)), before_download
        with batch("test/model", tmp_path, "--ep", 2, devices=1, settings=settings) as hosts:
            assert_batch_answered(hosts, expected)
            assert all(f"test/model is at commit {commit}" in hosts.log(index) for index in range(2))
    assert hub.downloads.count("model.safetensors") == 2 and not both_downloading.broken


def test_no_host_downloads_weights_if_one_cannot_have_the_model(model, tmp_path):
    def settings(index):
        return hub.environment(tmp_path / f"cache-{index}") | {"HF_HUB_OFFLINE": str(index)}

    with mock_hub() as hub:
        hub.publish("test/model", files_of(model))
        with batch("test/model", tmp_path, settings=settings) as hosts:
            assert hosts.exits() == [1, 1]
            assert "process 1 could not load: test/model is not a folder" in hosts.log(0)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_host_lets_running_requests_finish(model, tmp_path, number):
    flags = ["--ep", 2, "--max-num-seqs", 1, "--max-step-tokens", 1, "--drain-seconds", 300]
    with serve(model, tmp_path, *flags, devices=1) as hosts, ThreadPoolExecutor() as pool:
        client = hosts.client()
        reply = pool.submit(client.post, COMPLETIONS, prompt="a", n=4, max_tokens=200, ignore_eos=True)
        until(lambda: client.metric("requests_processing"))
        for process in reversed(hosts.processes):
            process.send_signal(number)
        assert not reply.done()
        assert reply.result()["usage"]["completion_tokens"] == 4 * 200
        assert hosts.exits() == [0, 0]


def test_a_signal_to_every_host_in_the_warm_up_ends_them_all(model, tmp_path):
    uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with serve(model, tmp_path, "--ep", 2, devices=1, settings=lambda _: uncached) as hosts:
        until(lambda: "is ready" in hosts.log(1) and "a cache of" in hosts.log(0))
        for process in hosts.processes:
            process.terminate()
        assert hosts.exits() == [0, 0], hosts.log(0) + hosts.log(1)
        assert "Ready" not in hosts.log(0)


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


def test_hosts_with_different_weights_are_told_so(model, tmp_path):
    folders = [shutil.copytree(model, tmp_path / "a" / "moe").parent, retrained(model, tmp_path / "b" / "moe").parent]
    with serve("moe", tmp_path, folders=folders) as hosts:
        assert hosts.exits() == [1, 1]
        assert all("process 1 has another model" in hosts.log(index) for index in range(2))


def test_a_dp_that_does_not_divide_the_hosts_devices_is_refused(model, tmp_path):
    with serve(model, tmp_path, "--dp", 3) as hosts:
        assert hosts.exits() == [1, 1]
        assert all("dp=3 does not divide the 4 devices" in hosts.log(index) for index in range(2))


def test_a_port_in_use_on_the_leader_ends_every_host(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with serve(model, tmp_path, "--port", taken.getsockname()[1]) as hosts:
            assert hosts.exits() == [1, 1]
        assert "is in use" in hosts.log(1)
