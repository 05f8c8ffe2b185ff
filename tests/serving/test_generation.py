"""The two generation routes, on a real socket over the fake engine."""

import json
import math

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jaxinfer.engine.request import Logprobs
from jaxinfer.errors import EngineError
from tests.serving.servers import CHAT, COMPLETIONS, HELLO, joined
from tests.text.tiny_tokenizer import BOS, END

PROMPT = [BOS, 258, *b"user\nHi", END, 258, *b"assistant\n"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_a_chat_reply_has_openais_shape(client):
    reply = client.chat(model="org/tiny", user="ignored", made_up_field=1)
    ChatCompletion.model_validate(reply, strict=True)
    message = {"role": "assistant", "content": "Hello", "reasoning_content": None, "reasoning": None}
    assert reply["choices"] == [
        {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop", "matched_stop": END}
    ]
    assert reply["usage"] == {
        "prompt_tokens": len(PROMPT),
        "completion_tokens": 6,
        "total_tokens": len(PROMPT) + 6,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert reply["id"].startswith("chatcmpl-") and reply["model"] == "org/tiny"
    assert list(client.engine.requests[0].prompt) == PROMPT


@pytest.mark.parametrize("delay", [0, 0.002])
def test_each_streamed_choice_has_one_role_then_text_then_one_finish(client, delay):
    client.engine.script, client.engine.delay = lambda request: "é\u2028🙂" * (request.choice + 1), delay
    *chunks, totals = client.stream(n=3, stream_options={"include_usage": True})
    for chunk in [*chunks, totals]:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in [*chunks, totals]}) == 1
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (totals["choices"], totals["usage"]) == ([], client.chat(n=3)["usage"])
    for index in range(3):
        first, *middle, last = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert (first["delta"], first["finish_reason"]) == ({"role": "assistant", "content": ""}, None)
        assert all(list(choice["delta"]) == ["content"] and choice["finish_reason"] is None for choice in middle)
        assert (last["delta"], last["finish_reason"], last["matched_stop"]) == ({}, "stop", END)
        assert joined(chunks, index=index) == "é\u2028🙂" * (index + 1)


def test_usage_is_streamed_only_on_request(client):
    assert all("usage" not in chunk and chunk["choices"] for chunk in client.stream())


def test_null_means_absent_for_every_optional_field(client):
    schema = client.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]
    nulls = dict.fromkeys([*schema["properties"], "lora_path", "session_params", "audio", "modalities"])
    assert {"response_format", "temperature", "stream_options"} < set(nulls)
    assert client.chat(**nulls | {"messages": HELLO})["choices"] == client.chat()["choices"]


def test_prompt_lists_and_n_number_their_choices(client):
    client.engine.script = lambda request: [request.prompt[-1], ord("0") + request.choice]
    reply = client.post(COMPLETIONS, prompt=["a", "bc"], n=2, best_of=2)
    Completion.model_validate(reply, strict=True)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [*enumerate(["a0", "a1", "c0", "c1"])]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 12)
    chunks = client.stream(COMPLETIONS, prompt=[[97], [98, 99]], n=2)
    assert [joined(chunks, "text", index) for index in range(4)] == ["a0", "a1", "c0", "c1"]
    assert {chunk["object"] for chunk in chunks} == {"text_completion"}
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks].count("stop") == 4


def test_completions_stop_at_16_tokens_and_parse_nothing(client):
    client.engine.script = "<think>" + "x" * 30
    [choice] = client.post(COMPLETIONS, prompt="a")["choices"]
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == ("<think>" + "x" * 15, "length", None)


def test_echo_scores_the_prompt_and_the_drawn_token_is_among_the_alternatives(client):
    body = {"prompt": [97, 98], "echo": True, "logprobs": 0, "max_tokens": 1}
    expected = {
        "tokens": ["a", "b", "H"],
        "token_logprobs": [None, -0.5, -0.5],
        "top_logprobs": [None, {"b": -0.5}, {"H": -0.5}],
        "text_offset": [0, 1, 2],
    }
    [choice] = client.post(COMPLETIONS, **body)["choices"]
    assert (choice["text"], choice["logprobs"]) == ("abH", expected)
    parts = [chunk["choices"][0]["logprobs"] or {} for chunk in client.stream(COMPLETIONS, **body)]
    assert {key: [item for part in parts for item in part.get(key, ())] for key in expected} == expected
    [choice] = client.post(COMPLETIONS, **body | {"max_tokens": 0, "logprobs": 2})["choices"]
    assert (choice["text"], choice["logprobs"]["top_logprobs"]) == ("ab", [None, {"b": -0.5, "c": -1.5}])


def test_chat_logprobs_cover_every_token_even_while_its_text_is_held_back(client):
    client.engine.script, client.engine.delay = "<think>a</think>é", 0.002
    body = {"logprobs": True, "top_logprobs": 1}
    entries = client.chat(**body)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "<think>a</think>é<|end|>".encode()
    a = {"token": "a", "logprob": -0.5, "bytes": [97]}
    assert entries[1] == a | {"top_logprobs": [a]}
    choices = [chunk["choices"][0] for chunk in client.stream(**body)]
    assert [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]] == entries
    assert [choice["delta"] for choice in choices].count({}) == 1


def test_a_logprob_of_minus_infinity_is_written_as_a_number(client, monkeypatch):
    monkeypatch.setattr(client.engine, "_scores", lambda token, _: Logprobs(-math.inf, ((token, -math.inf),)))
    entry = client.chat(logprobs=True, top_logprobs=1)["choices"][0]["logprobs"]["content"][0]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999.0
    logprobs = client.stream(COMPLETIONS, prompt="a", logprobs=1)[0]["choices"][0]["logprobs"]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (-9999.0, {"H": -9999.0})


@pytest.mark.parametrize(
    ("script", "fields", "reasoning", "content", "finish"),
    [
        pytest.param("<think>\na\n</think>\n\nb\n", {}, "a", "b\n", "stop", id="whitespace"),
        pytest.param([*b"<think>a</think>b"], {}, "a", "b", "stop", id="markers split across tokens"),
        pytest.param("<think>a</think>b<think>c", {}, "a", "b<think>c", "stop", id="later markers are text"),
        pytest.param("<think>a</think>b", {"separate_reasoning": False}, "", "<think>a</think>b", "stop", id="joined"),
        pytest.param("<think>ab</think>c", {"stream_reasoning": False}, "ab", "c", "stop", id="held reasoning"),
        pytest.param("<think>abc", {"stream_reasoning": False, "max_tokens": 3}, "ab", "", "length", id="held and cut"),
        pytest.param(
            "a</think>b", {"chat_template_kwargs": {"open_thinking": True}}, "a", "b", "stop", id="template opens block"
        ),
        pytest.param("<think>why</think>42", {"regex": "[0-9]+"}, "why", "42", "stop", id="grammar spares reasoning"),
        pytest.param(
            '{"a":1}',
            {"reasoning_effort": "none", "response_format": {"type": "json_object"}},
            "",
            '{"a":1}',
            "stop",
            id="JSON with thinking off",
        ),
        pytest.param("abSTOxSTOPc", {"stop": "STOP"}, "", "abSTOx", "stop", id="no part of a stop string"),
        pytest.param("abSTOPc", {"stop": "STOP", "no_stop_trim": True}, "", "abSTOP", "stop", id="stop string kept"),
        pytest.param("abSTOP", {"stop": ["STOP"], "max_tokens": 5}, "", "abSTO", "length", id="held text at the limit"),
        pytest.param("abc", {"stop_token_ids": [98]}, "", "a", "stop", id="stop token"),
        pytest.param("a<|turn|>b", {"skip_special_tokens": False}, "", "a<|turn|>b", "stop", id="special tokens"),
        pytest.param("", {}, "", "", "stop", id="finish with no text"),
        pytest.param("<tool_call>{oops", {"tools": TOOLS}, "", "<tool_call>{oops", "stop", id="malformed call"),
    ],
)
def test_the_stream_and_the_plain_reply_agree(client, script, fields, reasoning, content, finish):
    client.engine.script = script
    [choice] = client.chat(**fields)["choices"]
    message = choice["message"]
    assert message["reasoning_content"] == message["reasoning"] == (reasoning or None)
    assert (message["content"], choice["finish_reason"]) == (content, finish)
    client.engine.delay = 0.002  # so that tokens mostly arrive one by one
    chunks = client.stream(**fields)
    assert (joined(chunks, "reasoning_content"), joined(chunks, "reasoning")) == (reasoning, reasoning)
    assert joined(chunks) == content
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]


def test_parallel_calls_have_their_own_indices_and_whole_arguments(client):
    client.engine.script = "Let me look. " + call("f", '{"a": {"b": "}"}}') + "\n" + call("g", "{}")
    pieces = [piece for c in client.stream(tools=TOOLS) for piece in c["choices"][0]["delta"].get("tool_calls", ())]
    assert [(piece["index"], piece["function"].get("name"), "id" in piece) for piece in pieces] == [
        (0, "f", True),
        (0, None, False),
        (1, "g", True),
        (1, None, False),
    ]
    with client.openai.chat.completions.stream(model="alias", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, client.openai.chat.completions.create(model="alias", messages=HELLO, tools=TOOLS)):
        message = reply.choices[0].message
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls]
        assert calls == [("f", {"a": {"b": "}"}}), ("g", {})]
        assert (message.content, reply.choices[0].finish_reason) == ("Let me look.", "tool_calls")
        assert len({each.id for each in message.tool_calls}) == 2


def test_content_is_null_when_there_are_only_calls(client):
    client.engine.script = call("f", "{}")
    assert client.chat(tools=TOOLS)["choices"][0]["message"]["content"] is None


def test_an_assistant_prefix_is_continued_with_one_bos(client):
    reply = client.chat(messages=[*HELLO, {"role": "assistant", "content": "Oh"}], continue_final_message=True)
    assert reply["choices"][0]["message"]["content"] == "Hello"
    assert list(client.engine.requests[0].prompt) == [*PROMPT, *b"Oh"]


def test_a_failure_midway_is_an_error_event_or_a_500(client):
    client.engine.script = [*b"ab", EngineError("no luck")]
    error = {"error": {"message": "no luck", "type": "server_error", "param": None, "code": None}}
    *chunks, last = client.stream()
    assert (joined(chunks), last) == ("ab", error)
    response = client.http.post(CHAT, json={"messages": HELLO})
    assert (response.status_code, response.json()) == (500, error)


@pytest.mark.parametrize(
    ("fields", "priority", "salt"),
    [
        ({}, 0, None),
        ({"priority": None, "cache_salt": None, "extra_key": ""}, 0, None),
        ({"priority": -3, "cache_salt": "tenant"}, -3, "tenant"),
        ({"priority": 2.0, "extra_key": "tenant"}, 2, "tenant"),
        ({"cache_salt": "tenant", "extra_key": "tenant", "background": True}, 0, "tenant"),
    ],
)
def test_priority_and_salt_reach_every_choice(client, fields, priority, salt):
    client.chat(n=2, **fields)
    client.post(COMPLETIONS, prompt=["a", "b"], n=2, **fields)
    found = [(type(each.priority), each.priority, each.cache_salt, each.background) for each in client.engine.requests]
    assert found == [(int, priority, salt, False)] * 6


def test_a_salt_and_an_extra_key_both_count(client):
    pairs = [("a", "b"), ("b", "a"), ("a", "c"), ("a", None), (None, "b"), ("ab", None)]
    for salt, key in [*pairs, pairs[0]]:
        client.chat(cache_salt=salt, extra_key=key)
    salts = [request.cache_salt for request in client.engine.requests]
    assert len(set(salts)) == len(pairs) and salts[0] == salts[-1]
