"""llama.cpp's /completion and /infill."""

import json

import pytest
from jaxinfer_serving.native.line_stops import Deadline

from jaxinfer.errors import InvalidRequest
from tests.serving.servers import serving
from tests.text.fake_engine import fake_pipeline
from tests.text.tiny_tokenizer import BOS, END

COMPLETION = "/completion"
QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    pipeline = fake_pipeline(tmp_path_factory.mktemp("coder"), "b<|file_sep|>c", tokenizer={"added": QWEN})
    with serving(pipeline, tmp_path_factory.mktemp("storage")) as client:
        yield client


def events_of(client, **body):
    *events, nothing = client.http.post(COMPLETION, json={"prompt": "a", "stream": True} | body).text.split("\n\n")
    assert nothing == ""
    return [json.loads(each.removeprefix("data: ")) for each in events if not each.startswith(":")]


def test_a_reply_has_the_content_the_counts_and_the_timings(client):
    reply = client.post(COMPLETION, prompt="Hi", return_tokens=True, grammar="", n_probs=0, cache_prompt=True)
    timings = reply.pop("timings")
    assert reply == {
        "index": 0,
        "content": "Hello",
        "tokens": [*b"Hello", END],
        "model": "alias",
        "truncated": False,
        "stop": True,
        "stop_type": "eos",
        "stopping_word": "",
        "tokens_evaluated": 3,
        "tokens_predicted": 6,
        "tokens_cached": 0,
    }
    assert (timings["prompt_n"], timings["predicted_n"]) == (3, 6)
    assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 6)
    assert client.engine.requests[0].params.max_tokens is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": ["lo"]}, ("Hel", "word", "lo", 5)),
        ({"n_predict": 2}, ("He", "limit", "", 2)),
        ({"n_predict": 0, "n_probs": 1}, ("", "limit", "", 0)),
        ({"grammar": 'root ::= "He"'}, ("He", "eos", "", 3)),
    ],
    ids=str,
)
def test_the_reply_says_how_it_stopped(client, fields, expected):
    reply = client.post(COMPLETION, prompt="a", **fields)
    assert tuple(reply[key] for key in ("content", "stop_type", "stopping_word", "tokens_predicted")) == expected
    assert reply["tokens"] == [] and not client.engine.requests[0].score_prompt


@pytest.mark.parametrize(
    ("prompt", "prompts", "listed"),
    [
        ([1, 2], [[1, 2]], False),
        (["a", 1, "b"], [[BOS, 97, 1, 98]], False),
        ([1, "b"], [[1, 98]], False),
        (["a"], [[BOS, 97]], True),
        (["a", [1], [2, "b"]], [[BOS, 97], [1], [2, 98]], True),
    ],
    ids=str,
)
def test_a_prompt_is_text_ids_or_a_mix_and_a_list_gives_a_list(client, prompt, prompts, listed):
    assert isinstance(client.post(COMPLETION, prompt=prompt), list) == listed
    assert [request.prompt for request in client.engine.requests] == prompts


def test_a_stream_sends_pieces_and_then_the_reply_without_content(client):
    *pieces, last = events_of(client, n_probs=2)
    whole = client.post(COMPLETION, prompt="a", n_probs=2, return_tokens=True)
    assert "".join(each["content"] for each in pieces) == whole["content"] and not any(each["stop"] for each in pieces)
    for key in ("tokens", "completion_probabilities"):
        assert [item for each in pieces for item in each[key]] == whole[key]
    assert (last["content"], last["stop"], last["tokens_predicted"]) == ("", True, 6)
    own, other = ({"id": 72 + n, "token": "HI"[n], "bytes": [72 + n], "logprob": -0.5 - n} for n in range(2))
    assert whole["completion_probabilities"][0] == own | {"top_logprobs": [own, other]}


def test_response_fields_keep_only_what_they_name(client):
    fields = ["content", "timings/predicted_n", "timings/none", "content/x", "truncated"]
    reply = client.post(COMPLETION, prompt="a", response_fields=fields)
    assert reply == {"content": "Hello", "timings/predicted_n": 6, "truncated": False}


def test_a_line_that_is_indented_too_little_ends_the_output(client):
    client.engine.script = "x\n    y\n\n \t\r\n\t\t\tz\n  w\n    v"
    reply = client.post(COMPLETION, prompt="a", n_indent=3)
    assert (reply["content"], reply["stop_type"]) == ("x\n    y\n\n \t\r\n\t\t\tz\n  ", "limit")


def test_a_deadline_waits_for_a_line_break():
    now = 0
    deadline = Deadline(5, lambda: now)
    assert [deadline.feed(text, True) for text in ("a\n", "b\n")] == [("a\n", None), ("b\n", None)]
    now = 6
    assert [deadline.feed(text, True) for text in ("c", "d\ne")] == [("c", None), ("d\n", "t_max_predict_ms")]


def test_infill_takes_what_llama_vim_sends(coder):
    body = {"input_prefix": "p", "prompt": "q", "input_suffix": "s", "input_extra": [{"filename": "f", "text": "t"}]}
    body |= {"samplers": ["top_k", "infill"], "n_predict": 9, "n_indent": 2, "t_max_predict_ms": 500, "id_slot": 0}
    response = coder.http.post("/infill", json=body)
    assert (response.json()["content"], response.json()["stop_type"]) == ("b", "eos")
    assert "x-jaxinfer-ignored-fields" not in response.headers
    assert coder.service.pipeline.detokenize(coder.engine.requests[-1].prompt) == (
        "<|bos|><|repo_name|>myproject\n<|file_sep|>f\nt<|file_sep|>filename\n<|fim_prefix|>pq<|fim_suffix|>s<|fim_middle|>"
    )
    warmed = coder.post("/infill", input_prefix="", input_suffix="", prompt="", n_predict=0, samplers=[])
    assert (warmed["content"], warmed["tokens_evaluated"]) == ("", 4)


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "cause"),
    [
        (COMPLETION, {}, 400, "invalid_request_error", "prompt is required"),
        (COMPLETION, {"prompt": [1, [2]]}, 400, "invalid_request_error", "not a token id"),
        (COMPLETION, {"prompt": ["a", 1, [2]]}, 400, "invalid_request_error", "not a token id"),
        (COMPLETION, {"prompt": "a", "n_probs": 21}, 400, "invalid_request_error", "n_probs"),
        (COMPLETION, {"prompt": "a", "samplers": ["infill"]}, 400, "invalid_request_error", "samplers"),
        (COMPLETION, {"prompt": ["a" * 4000, 1, "a" * 4000]}, 400, "exceed_context_size_error", "4096"),
        (COMPLETION, {"prompt": "a", "model": "other"}, 404, "not_found_error", "not served"),
        ("/infill", {"input_prefix": "a"}, 400, "invalid_request_error", "input_suffix is required"),
        ("/infill", {"input_prefix": "", "input_suffix": ""}, 400, "invalid_request_error", "this model lacks"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_mistake_comes_back_in_llama_cpps_shape(client, path, body, status, kind, cause):
    response = client.http.post(path, json=body)
    error = response.json()["error"]
    assert cause in error.pop("message")
    assert (response.status_code, error) == (status, {"code": status, "type": kind})


def test_a_stream_that_fails_ends_with_the_error(client):
    client.engine.script = [72, InvalidRequest("it broke")]
    assert events_of(client)[-1] == {"error": {"code": 400, "message": "it broke", "type": "invalid_request_error"}}
