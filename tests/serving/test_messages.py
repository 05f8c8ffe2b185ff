"""The Messages protocol, through the `anthropic` client and against the chat route's prompts."""

import re

import pydantic
import pytest
from jaxinfer_serving.http import streaming

from jaxinfer.errors import EngineError
from tests.serving.servers import HELLO, MESSAGES, calling, events_of, serving
from tests.serving.test_responses import CHATS_ADD, EVERY_KIND, NUMBERS

anthropic = pytest.importorskip("anthropic")

ADD = {"name": "add", "description": "Adds.", "input_schema": NUMBERS}
ASK = {"model": "alias", "messages": HELLO, "max_tokens": 500}
THINK = {"type": "adaptive"}


def connect(client, **keys):
    settings = {"max_retries": 0, "http_client": client.http, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=client.url, **settings, **keys or {"api_key": "key"}).messages


def answer(client, **fields):
    """The reply, which must be the same as what the client builds from the stream."""
    with connect(client).stream(**ASK | fields) as stream:
        streamed = stream.get_final_message()
    whole = connect(client).create(**ASK | fields)
    ids = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert streamed.model_dump(exclude=ids) == whole.model_dump(exclude=ids)
    return whole


def refusal(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    body = response.json()
    assert body == {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}
    return body["error"]["message"]


@pytest.mark.parametrize("strict", [False, True])
def test_thinking_text_and_calls_are_blocks_in_order(client, strict):
    client.engine.script = EVERY_KIND
    reply = answer(client, tools=[ADD | {"strict": strict}], thinking=THINK)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm é.", "Let me ✓", "tool_use") and thought.signature
    assert [(call.name, call.input) for call in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    assert reply.usage.input_tokens == len(client.engine.requests[-1].prompt)
    assert reply.usage.output_tokens == len(client.service.pipeline.tokenize(EVERY_KIND))


def test_one_block_is_open_at_a_time(client):
    client.engine.script = EVERY_KIND
    events = events_of(client.http.post(MESSAGES, json=ASK | {"tools": [ADD], "thinking": THINK, "stream": True}))
    blocks = "".join(f"block_start{index} (block_delta{index} )+block_stop{index} " for index in range(4))
    order = " ".join(f"{event['type'].removeprefix('content_')}{event.get('index', '')}" for event in events)
    assert re.fullmatch(f"message_start {blocks}message_delta message_stop", order)


def test_thinking_is_off_and_hidden_unless_it_is_asked_for(client):
    assert answer(client).content[0].text == "Hello" and client.prompt.endswith("</think>\n\n")
    client.engine.script = "<think>Hm.</think>Yes"
    thinks_anyway = {"chat_template_kwargs": {"enable_thinking": True}}
    assert [block.text for block in answer(client, extra_body=thinks_anyway).content] == ["Yes"]


def test_a_budget_ends_the_thinking(client):
    client.engine.script = "<think>" + "a" * 50
    thought = answer(client, thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=20).content[0]
    assert 0 < len(thought.thinking) <= 5


def test_a_history_of_blocks_makes_the_chat_routes_prompt(client):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "One"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Adding.", "tool_calls": [call]},
        {
            "role": "tool",
            "tool_call_id": "c1",
            "content": "Error: No.\n[a block of type document, which cannot be shown]",
        },
        {"role": "user", "content": "Again"},
        {"role": "system", "content": "Late."},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.", "Be kind.")]
    said = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "Hm.", "signature": "any"},
        {"type": "text", "text": "Adding.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}},
    ]
    failure = {"is_error": True, "content": [{"type": "text", "text": "No."}, {"type": "document"}]}
    told = [{"type": "text", "text": "Again"}, {"type": "tool_result", "tool_use_id": "c1", **failure}]
    turns = [messages[1], {"role": "assistant", "content": said}, {"role": "user", "content": told}, messages[-1]]
    asked = {"model": "alias", "system": system, "messages": turns, "tools": [ADD], "thinking": THINK}
    answer(client, **asked)
    ours = client.prompt
    usage = client.chat(messages=messages, tools=[CHATS_ADD])["usage"]
    assert ours == client.prompt
    assert connect(client).count_tokens(**asked).input_tokens == usage["prompt_tokens"]


def test_a_last_message_of_the_assistants_is_continued(client):
    answer(client, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert client.prompt.endswith("\nIt is")


@pytest.mark.parametrize(
    ("fields", "texts", "reason", "sequence", "tokens"),
    [
        ({}, ["Hello"], "end_turn", None, 6),
        ({"max_tokens": 2}, ["He"], "max_tokens", None, 2),
        ({"max_tokens": 0}, [], "max_tokens", None, 0),
        ({"stop_sequences": ["x", "ll"]}, ["He"], "stop_sequence", "ll", 4),
    ],
)
def test_the_reason_for_stopping(client, fields, texts, reason, sequence, tokens):
    reply = answer(client, **fields)
    assert [block.text for block in reply.content] == texts
    assert (reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens) == (reason, sequence, tokens)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "none"}, []),
        ({"type": "any"}, ["add", "add"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["add"]),
        ({"type": "tool", "name": "sub"}, ["sub"]),
    ],
)
def test_the_choice_of_tool_is_enforced(client, choice, names):
    client.engine.script = calling("add", a=1) + "\n" + calling("add", a=2)
    reply = answer(client, tools=[ADD, ADD | {"name": "sub"}], tool_choice=choice)
    assert [block.name for block in reply.content if block.type == "tool_use"] == names


def test_a_call_that_is_cut_off_has_what_was_written(client):
    client.engine.script = calling("add", a=1, b="long text")
    limit = len(client.service.pipeline.tokenize(client.engine.script.partition('"b"')[0]))
    reply = answer(
        client, tools=[ADD | {"input_schema": {"type": "object"}}], tool_choice={"type": "any"}, max_tokens=limit
    )
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {"a": 1})


def test_a_format_binds_the_answer(client):
    class Answer(pydantic.BaseModel):
        yes: bool

    client.engine.script = '{"yes":7}'
    assert isinstance(connect(client).parse(**ASK, output_format=Answer).parsed_output, Answer)


@pytest.mark.parametrize("excess", [0, 100_000])
def test_a_prompt_that_is_too_long_is_counted_and_refused_in_the_words_that_clients_know(client, excess):
    def asking(length):
        return {"model": "alias", "messages": [{"role": "user", "content": "x" * length}]}

    around = connect(client).count_tokens(**asking(0)).input_tokens
    assert client.post(MESSAGES, **asking(4095 - around), max_tokens=32_000)["usage"]["output_tokens"] == 1
    too_long = asking(4096 + excess - around)
    assert connect(client).count_tokens(**too_long).input_tokens == 4096 + excess
    message = refusal(client.http.post(MESSAGES, json=ASK | too_long))
    assert message == f"prompt is too long: {4096 + excess} tokens > 4095 maximum"


def test_a_silence_is_broken_by_ping_and_a_failure_is_an_event(client, monkeypatch):
    monkeypatch.setattr(streaming, "SILENT_SECONDS", 0.01)
    client.engine.script = [97, EngineError("the device is gone")]
    client.engine.running.clear()
    with client.http.stream("POST", MESSAGES, json=ASK | {"stream": True}) as response:
        for line in response.iter_lines():
            if line == "event: ping":
                client.engine.running.set()
    with pytest.raises(anthropic.APIStatusError, match="the device is gone") as raised:
        list(connect(client).create(**ASK, stream=True))
    assert raised.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("field", "value", "hint"),
    [
        ("max_tokens", None, "max_tokens is required"),
        ("messages", [], "messages"),
        ("messages", [{"role": "tool", "content": "a"}], "role"),
        ("messages", [{"role": "user", "content": [{"type": "document"}]}], "document"),
        ("messages", [{"role": "user", "content": [{"type": "thinking"}]}], "thinking"),
        ("messages", [{"role": "user", "content": [{"type": "image", "source": {"type": "url"}}]}], "base64"),
        (
            "messages",
            [{"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}],
            "tool_result",
        ),
        ("stop_sequences", ["x" * 2000], "stop_sequences"),
        ("tools", [{"name": "add"}], "input_schema"),
        ("tool_choice", {"type": "tool", "name": "web_search"}, "web_search"),
        ("thinking", {"type": "maybe"}, "thinking"),
        ("temperature", -1, "temperature"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(client, field, value, hint):
    assert hint in refusal(client.http.post(MESSAGES, json=ASK | {field: value, "stream": True}))


def test_every_error_has_anthropics_shape(client):
    refusal(client.http.post(MESSAGES, content=b"{"))
    refusal(client.http.get(MESSAGES), 405)
    refusal(client.http.post(f"{MESSAGES}/batches"), 404, "not_found_error")
    refusal(client.http.post(MESSAGES, json=ASK | {"model": "claude"}), 404, "not_found_error")
    refusal(client.http.post(MESSAGES, content=b" " * (2**25 + 1)), 413, "request_too_large")
    client.engine.max_waiting = 0
    refusal(client.http.post(MESSAGES, json=ASK), 503, "overloaded_error")


def test_the_key_may_come_in_either_header(pipeline, tmp_path):
    with serving(pipeline, tmp_path, aliases=["alias"], api_key="secret") as client:
        for keys in ({"api_key": "secret"}, {"auth_token": "secret"}):
            assert connect(client, **keys).create(**ASK).content[0].text == "Hello"
        assert (
            client.http.get("/v1/models", headers={"x-api-key": "secret", "authorization": "Bearer stale"}).status_code
            == 200
        )
        refusal(client.http.post(MESSAGES, json=ASK, headers={"x-api-key": "stale"}), 401, "authentication_error")
