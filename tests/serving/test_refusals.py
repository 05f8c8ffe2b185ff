"""A client's mistake gets a 4xx that names it, before any work reaches the engine."""

import json
import random
import re
from collections import Counter

import pytest
from jaxinfer_serving.http import storage

from tests.serving.fuzz import WEIGHTS, check_answer, requests_for
from tests.serving.servers import CHAT, COMPLETIONS, HELLO


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert list(error) == ["message", "type", "param", "code"] and error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "param", "value", "hint"),
    [
        (CHAT, "messages", None, "messages"),
        (CHAT, "model", 5, "string"),
        (CHAT, "stream_options", {"include_usage": "yes"}, "include_usage"),
        (CHAT, "temperature", float("nan"), "temperature"),
        (CHAT, "max_tokens", 0, "at least 1"),
        (CHAT, "top_logprobs", 2, "logprobs"),
        (CHAT, "n", 129, "128"),
        (CHAT, "stop", [str(number) for number in range(65)], "64"),
        (CHAT, "stop", "x" * 1025, "1,?024"),
        (CHAT, "regex", "x" * (2**18 + 1), "256 KiB"),
        (CHAT, "regex", "a?" * 8193, "limit is 8192"),
        (CHAT, "ebnf", 'root ::= "a"\n' * 2049, "limit is 2048"),
        (CHAT, "regex", "(", "regex"),
        (CHAT, "repeat_last_n", -1, "number of tokens"),
        (COMPLETIONS, "dry_penalty_last_n", -1, "number of tokens"),
        (CHAT, "n_predict", -2, "at least 1"),
        (COMPLETIONS, "max_completion_tokens", -2, "at least 0"),
        (CHAT, "n_probs", 3, "use logprobs"),
        (CHAT, "echo", True, "completions"),
        (CHAT, "json_schema", {"type": "nonsense"}, "nonsense"),
        (CHAT, "audio", {"voice": "alloy"}, "not supported"),
        (CHAT, "modalities", ["text", "audio"], "not supported"),
        (CHAT, "session_params", {"id": "a"}, "no open session"),
        (CHAT, "lora_path", "adapters/mine", "no loaded adapter"),
        (COMPLETIONS, "lora_path", [None, "mine"], "no loaded adapter"),
        (COMPLETIONS, "suffix", "end", "fill-in-the-middle"),
        (COMPLETIONS, "best_of", 2, "exceeds n"),
        (COMPLETIONS, "prompt", [[1]] * 4097, "4,?096"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(client, stream, path, param, value, hint):
    body = {"messages": HELLO, "prompt": "a", "stream": stream, param: value}
    error = refusal(client.http.post(path, content=json.dumps(body)))
    assert error["param"] == param and re.search(hint, error["message"])
    assert not client.engine.requests


def test_one_bad_schema_leaves_the_server_working(client):
    refusal(client.http.post(CHAT, json={"messages": HELLO, "json_schema": {"$ref": "#/missing"}}))
    assert client.chat()["choices"][0]["message"]["content"] == "Hello"


def test_harmless_values_of_unsupported_fields_pass(client):
    fields = {"suffix": "", "session_params": {}, "lora_path": [None], "modalities": ["text"], "best_of": 1}
    assert client.post(COMPLETIONS, prompt="a", **fields)["choices"][0]["text"] == "Hello"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": "a"} x']
)
def test_a_body_that_is_no_json_object_is_a_400(client, body):
    assert "JSON" in refusal(client.http.post(COMPLETIONS, content=body))["message"]


def test_nesting_is_limited_to_128_levels(client):
    def nested(levels):
        arrays = levels - 1
        return client.http.post(COMPLETIONS, content='{"prompt": "[[[[", "x": ' + "[" * arrays + "]" * arrays + "}")

    assert nested(128).status_code == 200
    assert "128 levels" in refusal(nested(129))["message"]
    assert "128 levels" in refusal(nested(100_000))["message"]


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_32_mib_is_a_413_whether_or_not_its_length_is_declared(client, declared):
    pieces = [b'{"prompt": "a"}', b" " * 2**25]
    response = client.http.post(COMPLETIONS, content=b"".join(pieces) if declared else iter(pieces))
    assert "32 MiB" in refusal(response, 413)["message"]


@pytest.mark.parametrize("size", [10**6 + 1, 2 * 10**6])
def test_an_upload_over_the_limit_is_a_413_and_is_not_kept(client, monkeypatch, size):
    monkeypatch.setattr(storage, "MAX_UPLOAD_BYTES", 10**6)
    before = set(client.server.store.root.rglob("*"))
    response = client.http.post("/v1/files", files={"file": b"x" * size}, data={"purpose": "batch"})
    assert "1 MB" in refusal(response, 413)["message"]
    assert set(client.server.store.root.rglob("*")) == before


def test_a_prompt_longer_than_the_context_has_openais_code(client):
    assert refusal(client.http.post(COMPLETIONS, json={"prompt": "x" * 10**6}))["code"] == "context_length_exceeded"


def test_unknown_models_routes_and_methods_have_error_bodies(client):
    error = refusal(client.http.post(CHAT, json={"model": "other", "messages": HELLO}), 404)
    assert (error["code"], error["param"]) == ("model_not_found", "model") and "alias" in error["message"]
    assert refusal(client.http.get("/v1/models/org/other"), 404)["code"] == "model_not_found"
    assert "/v1/moderations" in refusal(client.http.post("/v1/moderations"), 404)["message"]
    assert "GET" in refusal(client.http.get(CHAT), 405)["message"]


def test_a_full_queue_is_a_503_with_retry_after(client):
    client.engine.max_waiting = 1
    response = client.http.post(CHAT, json={"messages": HELLO, "n": 2, "stream": True})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"]["type"] == "unavailable_error"


def test_our_own_bug_is_a_500_that_gives_nothing_away(client, monkeypatch, caplog):
    monkeypatch.setattr(client.service.pipeline.builder, "chat", lambda *_: {}["private detail"])
    response = client.http.post(CHAT, json={"messages": HELLO})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "private detail" not in response.text and "private detail" in caplog.text
    assert client.http.get("/health").status_code == 200


def test_fuzzed_requests_never_get_a_5xx(client):
    statuses, document = Counter(), client.http.get("/openapi.json").json()
    for method, path, body in requests_for(document, 1000, random.Random(1)):
        response = client.http.request(method, path, content=body)
        check_answer(document, method, path, response)
        statuses[path.partition("?")[0], response.status_code] += 1
    assert min(statuses[path, status] for path in WEIGHTS for status in (200, 400)) >= 10, statuses
