"""Two processes with two CPU devices each, against one process with one."""

import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import numpy as np
import pytest
from safetensors.numpy import save, save_file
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
ONE_SHAPE = ["--max-num-seqs", 1, "--max-step-tokens", 1]
MESHES = {"ep": ["--ep", 2, "--tp", 2], "dp": ["--dp", 2, "--ep", 2]}  # the first axis is the one across hosts
REFERENCE = tiny.expected("granitemoe")
BODIES = [
    {"max_tokens": 12, "logprobs": 2, "seed": 5, "ignore_eos": True} | body
    for body in (
        {"prompt": REFERENCE.prompt, "temperature": 0},
        {"prompt": "Digits", "regex": "[0-9]{20}", "temperature": 0},
        {"prompt": "Again", "logit_bias": {"97": 100}, "temperature": 0, "max_tokens": 20},  # which n-grams foresee
        {"prompt": "Twice", "n": 6, "max_tokens": 24, "temperature": 1, "mirostat": 2},
        {"prompt": REFERENCE.prompt, "temperature": 0, "echo": True},
        {"prompt": "Once", "n": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repeat_penalty": 1.3},
        {"prompt": "ab ab ab ab", "dry_multiplier": 2.0, "xtc_probability": 0.5, "logit_bias": {"97": 3}},
    )
]
# Each sampler stage is a program to compile, so the last two bodies go only to a server that is warmed up anyway.
SPECULATED, UNWARMED = 4, 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(tiny.checkpoint("granitemoe"), tmp_path_factory.mktemp("model") / "moe")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=1, max_step_tokens=1)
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


def batch(model, folder, *flags, bodies=BODIES[:SPECULATED], **shape):
    folder.mkdir(exist_ok=True)
    (folder / "in.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))
    return cluster(
        folder, "batch", model, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl", *SMALL, *flags, **shape
    )


def assert_batch_answered(hosts, expected):
    assert hosts.exits() == [0, 0], hosts.log(0) + hosts.log(1)
    lines = (hosts.folder / "out.jsonl").read_text().splitlines()
    results = sorted(map(json.loads, lines), key=lambda result: result["line"])
    assert_same([result["response"]["body"] for result in results], expected[:SPECULATED])


def retrained(model, folder):
    """A copy of `model` with the same config and other weights."""
    shutil.copytree(model, folder)
    weights = {name: value + value for name, value in tiny.tensors("granitemoe").items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("flags", "behaviour", "count", "signals"),
    [
        ([*MESHES["ep"], "--max-num-seqs", 2], "no_warm_up", UNWARMED, [(0, SIGTERM)]),
        (
            MESHES["dp"] + ONE_SHAPE,
            "tpu_numbering",
            None,
            [(1, SIGTERM), (1, SIGINT), (0, SIGINT)],
        ),
    ],
    ids=["ep, process 0 signalled", "dp, every host signalled"],
)
def test_two_hosts_serve_as_one_does_and_drain_on_a_signal(model, expected, tmp_path, flags, behaviour, count, signals):
    """The coordinator's host leads, however JAX numbers the processes."""
    with (
        serve(model, tmp_path, *flags, "--drain-seconds", 300, behaviour=behaviour) as hosts,
        ThreadPoolExecutor(len(BODIES)) as pool,
    ):
        client = hosts.client()
        assert "Process 1 is ready" in hosts.log(1)
        with client.connect(COMPLETIONS, {"prompt": "a", "n": 64, "max_tokens": 200, "ignore_eos": True}):
            until(lambda: client.metric("requests_processing"))
        until(lambda: not client.metric("requests_processing") + client.metric("requests_deferred"))
        assert client.metric("tokens_predicted_total") < 64 * 200

        assert_same(pool.map(lambda body: client.post(COMPLETIONS, **body), BODIES[:count]), expected[:count])
        assert_pools_as_transformers(client)

        reply = pool.submit(client.post, COMPLETIONS, prompt="a", n=4, max_tokens=200, ignore_eos=True)
        until(lambda: client.metric("requests_processing"))
        for index, number in signals:
            hosts.processes[index].send_signal(number)
        assert not reply.done()
        assert reply.result()["usage"]["completion_tokens"] == 4 * 200
        assert hosts.exits() == [0, 0]


def test_hosts_read_their_slices_of_one_commit_though_the_branch_moves_and_speculate(model, expected, tmp_path):
    """The stored head differs from the tied table by a trifle, in rows that only the follower compares."""
    both_reading, first_two = threading.Barrier(2, timeout=600), iter(range(2))

    def before_download(name):
        if name == "config.json":  # process 0 has chosen its commit, and no follower has asked yet
            hub.publish("test/model", newer)
        if name == "model.safetensors" and next(first_two, None) is not None:
            both_reading.wait()

    def settings(index):
        return hub.environment(tmp_path / f"cache-{index}") | {"HF_TOKEN": f"host-{index}"}

    weights = tiny.tensors("granitemoe")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].astype(np.float32)
    weights["lm_head.weight"][-1] += 1e-6
    files, newer = files_of(model) | {"model.safetensors": save(weights)}, files_of(retrained(model, tmp_path / "new"))
    with mock_hub() as hub:
        commit, hub.before_download = hub.publish("test/model", files), before_download
        flags = *MESHES["ep"], "--speculate", "ngram", "--max-num-seqs", 1, "--max-step-tokens", 4
        with batch("test/model", tmp_path, *flags, settings=settings) as hosts:
            assert_batch_answered(hosts, expected)
    assert "accepted_prediction_tokens" in (tmp_path / "out.jsonl").read_text()
    assert "model.safetensors" not in hub.downloads and not both_reading.broken

    compared = weights["lm_head.weight"].nbytes + weights["model.embed_tokens.weight"].nbytes
    for index in range(2):
        assert f"test/model is at commit {commit}" in hosts.log(index) and "a different head" in hosts.log(index)
        served = sum(end - start for token, _, start, end in hub.ranges if token == f"Bearer host-{index}")
        assert 0.5 < (served - compared / 2) / len(files["model.safetensors"]) < 0.7  # tiny ranges get joined


def test_two_hosts_that_draft_and_preempt_answer_as_one_does_without(model, expected, tmp_path):
    """For the line with six choices, each data rank starts three, and its cache cannot hold them to their end."""
    flags = "--dp", 2, "--speculate", model, "--page-size", 4, "--kv-cache-tokens", 64, "--speculate-tokens", 1
    with batch(model, tmp_path, *flags, devices=1) as hosts:
        assert_batch_answered(hosts, expected)
    assert "accepted_prediction_tokens" in (tmp_path / "out.jsonl").read_text()


def test_a_kernel_that_is_wrong_on_one_host_is_used_on_none_and_a_server_ends_with_a_host(model, expected, tmp_path):
    flags = "--ep", 2, "--kernels", "gpu", *ONE_SHAPE
    with serve(model, tmp_path, *flags, devices=1, behaviour="faulty_follower,no_warm_up") as hosts:
        assert_same([hosts.client().post(COMPLETIONS, **BODIES[0])], expected[:1])
        assert all("takes over the attention" in hosts.log(index) for index in (0, 1))
        assert "attention: xla, experts: gpu" in hosts.log(0)

        hosts.processes[1].kill()
        assert hosts.processes[0].wait(60) == 1 and "lost process 1" in hosts.log(0)


def test_a_job_that_loses_hosts_says_which_and_resumes_on_any_number(model, expected, tmp_path):
    """One job, started five times. Process 0 finds its programs in the cache, which a follower may or may not share."""
    bodies, output = [BODIES[0] | {"max_tokens": 12 - line % 5 * 2} for line in range(2000)], tmp_path / "out.jsonl"

    def finished():
        return output.read_bytes().split(b"\n")[:-1]

    def start(caches, **shape):
        def settings(index):
            return {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / caches[index])}

        flags = "--dp", len(caches) * shape["devices"], "--dp-attention", *ONE_SHAPE
        return batch(model, tmp_path, *flags, bodies=bodies, hosts=len(caches), settings=settings, **shape)

    def lose(victim, number, caches, behaviour=None):
        before = finished()
        with start(caches, devices=1, behaviour=behaviour) as hosts:
            hosts.until(lambda: len(finished()) > len(before) + 2)
            hosts.processes[victim].send_signal(number)
            others = {index: process for index, process in enumerate(hosts.processes) if index != victim}
            until(lambda: None not in [process.poll() for process in others.values()], 60)
        for index, process in others.items():
            assert process.returncode == 1 and f"jaxinfer: lost process {victim}, on " in hosts.log(index)
        assert finished()[: len(before)] == before

    output.touch()
    lose(0, SIGKILL, "aa")
    assert list(tmp_path.glob("a/*"))
    lose(1, SIGSTOP, "aa")
    lose(0, SIGSTOP, "ab", behaviour="gpu_tuning")  # which hangs, if process 0 uses its cache
    lose(2, SIGKILL, "abbb")

    bodies = bodies[: max(json.loads(line)["line"] for line in finished()) + 4]  # the rest only kept the job busy
    with start("a", devices=2) as hosts:
        assert hosts.exits() == [0], hosts.log(0)
    results = sorted(map(json.loads, finished()), key=lambda result: result["line"])
    assert [result["line"] for result in results] == list(range(1, len(bodies) + 1))
    greedy = expected[0]["choices"][0]["logprobs"]["tokens"]
    for result, body in zip(results, bodies, strict=True):
        assert result["response"]["body"]["choices"][0]["logprobs"]["tokens"] == greedy[: body["max_tokens"]]


def test_no_host_downloads_weights_if_one_cannot_have_the_model(model, tmp_path):
    def settings(index):
        return hub.environment(tmp_path / f"cache-{index}") | {"HF_HUB_OFFLINE": str(index)}

    with mock_hub() as hub:
        hub.publish("test/model", files_of(model))
        with batch("test/model", tmp_path, settings=settings) as hosts:
            assert hosts.exits() == [1, 1]
            assert "process 1 could not load: test/model is not a folder" in hosts.log(0)
    assert "model.safetensors" not in hub.downloads and not hub.ranges


def test_a_signal_to_every_host_in_the_warm_up_ends_them_all(model, tmp_path):
    uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with serve(model, tmp_path, "--ep", 2, devices=1, settings=lambda _: uncached) as hosts:
        hosts.until(lambda: "is ready" in hosts.log(1) and "a cache of" in hosts.log(0))
        for process in hosts.processes:
            process.terminate()
        assert hosts.exits() == [0, 0], hosts.log(0) + hosts.log(1)
        assert "Ready" not in hosts.log(0)


def test_hosts_with_different_flags_are_told_so(model, tmp_path):
    with serve(model, tmp_path, last_host=["--page-size", 4]) as hosts:
        assert hosts.exits() == [1, 1]
        assert all("process 1 has another page_size" in hosts.log(index) for index in range(2))


def test_hosts_with_different_weights_are_told_so(model, tmp_path):
    folders = [shutil.copytree(model, tmp_path / "a" / "moe").parent, retrained(model, tmp_path / "b" / "moe").parent]
    with serve("moe", tmp_path, devices=1, folders=folders) as hosts:
        assert hosts.exits() == [1, 1]
        assert all("process 1 has another model" in hosts.log(index) for index in range(2))


def test_a_port_in_use_on_the_leader_ends_every_host(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with serve(model, tmp_path, "--port", taken.getsockname()[1]) as hosts:
            assert hosts.exits() == [1, 1]
        assert "is in use" in hosts.log(1)
