"""The server over the real engine, with a checkpoint whose weights write a fixed script."""

import json
import subprocess

import pytest

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.serving.servers import COMPLETIONS, HELLO, MESSAGES, ROOT, command, joined, serving, until
from tests.text.scripted import ANSWER, THINKING, THOUGHT, write_scripted

ASK = {"model": "org/tiny", "messages": HELLO, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=8, max_step_tokens=8)
    with serving(Pipeline.load(model, options), tmp_path_factory.mktemp("storage")) as client:
        yield client


def test_reasoning_is_separated_and_counted_in_both_modes(client):
    reply = client.openai.chat.completions.create(**ASK)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (THOUGHT, ANSWER)
    assert reply.usage.completion_tokens == len(THINKING) + 1
    assert reply.usage.completion_tokens_details.reasoning_tokens == THINKING.index("</think>") + 1
    chunks = client.stream(**ASK)
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == (THOUGHT, ANSWER)


def test_a_message_of_no_tokens_fills_the_cache_and_cached_tokens_are_counted_apart(client):
    ask = {"messages": [{"role": "user", "content": "A question that is longer than a page. " * 4}]}
    first, second = (client.post(MESSAGES, **ask, max_tokens=limit)["usage"] for limit in (0, 1))
    assert first["cache_read_input_tokens"] == 0 < second["cache_read_input_tokens"]
    assert first["input_tokens"] == second["input_tokens"] + second["cache_read_input_tokens"]


def test_speculation_changes_no_reply_and_is_counted(client, model, tmp_path, caplog):
    body = {"prompt": "a", "max_tokens": 40, "temperature": 0, "logit_bias": {"97": 100}}
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=1, max_step_tokens=4, speculate="ngram")
    with caplog.at_level("INFO", "jaxinfer"), serving(Pipeline.load(model, options), tmp_path) as speculating:
        reply, plain = speculating.post(COMPLETIONS, **body), client.post(COMPLETIONS, **body)
        until(lambda: "drafts were accepted" in caplog.text)
        counts = [speculating.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]
    assert reply["choices"] == plain["choices"] and "completion_tokens_details" not in plain["usage"]
    details = {"accepted_prediction_tokens": counts[0], "rejected_prediction_tokens": 0}
    assert reply["usage"]["completion_tokens_details"] == details and counts[1] == counts[0] > 0


def test_a_thinking_budget_closes_the_block_and_the_answer_follows(client):
    message = client.chat(**ASK, thinking_budget=2)["choices"][0]["message"]
    assert message["reasoning_content"] and THOUGHT.startswith(message["reasoning_content"])
    assert (len(message["reasoning_content"]) < len(THOUGHT), message["content"]) == (True, ANSWER)


def test_a_schema_binds_the_answer_and_not_the_reasoning(client):
    chunks = client.stream(**ASK, json_schema={"enum": [4]}, max_tokens=200)
    assert (joined(chunks, "reasoning_content"), json.loads(joined(chunks))) == (THOUGHT, 4)


def test_a_prompt_is_scored_by_the_models_own_logits(client):
    [choice] = client.post(COMPLETIONS, prompt="a<think>b", max_tokens=0, echo=True, logprobs=1)["choices"]
    # The script's next token has a logit of 5 times the normed one-hot's 8, and every other has 0.
    assert choice["logprobs"]["token_logprobs"] == [None, *(pytest.approx(each, abs=1e-2) for each in (-40, 0, -40))]
    assert list(choice["logprobs"]["top_logprobs"][3]) == [THINKING[1], "b"]


def test_a_client_that_leaves_gives_its_pages_back(client):
    before = client.metric("tokens_predicted_total")
    with client.connect(COMPLETIONS, {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True}):
        until(lambda: client.metric("kv_cache_usage_ratio") and client.metric("requests_deferred"))
    until(lambda: not client.metric("requests_processing") + client.metric("requests_deferred"))
    assert client.metric("kv_cache_usage_ratio") == 0
    assert client.metric("tokens_predicted_total") - before < 64 * 2000 / 2


@pytest.mark.slow
def test_convert_writes_a_folder_that_generate_runs(model, tmp_path):
    def run(*arguments):
        return subprocess.run(command(*arguments), cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert "lm_head.weight ->" in run("convert", model, tmp_path / "out", "--dry-run")
    assert not (tmp_path / "out").exists()
    run("convert", model, tmp_path / "out")
    assert run("generate", tmp_path / "out", "a", "--temp", 0, "--tp", 1) == "".join(THINKING) + "\n"


@pytest.mark.compile
def test_plan_prints_json(model):
    arguments = command("plan", model, "--target", "h100", "--json")
    plan = json.loads(subprocess.run(arguments, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert plan["fits"] is True and plan["weights_bytes_per_device"] > 0


@pytest.mark.parametrize(("flags", "cause"), [("-l 9999999+1", "logit_bias"), ("--repeat-last-n -1", "repeat_last_n")])
def test_a_default_that_no_request_could_use_stops_the_start(model, tmp_path, flags, cause):
    arguments = command("serve", model, "--port", 0, "--file-storage-path", tmp_path, *flags.split())
    ended = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert ended.returncode and cause in ended.stderr.splitlines()[-1]
