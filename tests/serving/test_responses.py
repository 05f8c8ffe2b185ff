"""The Responses protocol, against the `openai` client's own types and the chat route's prompts."""

import json
import re

import openai
import pydantic
import pytest
from jaxinfer_serving.http import streaming
from openai.types.responses import Response, ResponseStreamEvent

from jaxinfer.errors import EngineError
from tests.serving.servers import RESPONSES, calling, events_of

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
ADD = {"type": "function", "name": "add", "description": "Adds.", "parameters": NUMBERS, "strict": False}
CHATS_ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}
EVERY_KIND = f"<think>Hm é.</think>Let me ✓{calling('add', a=1)}{calling('add', a=2)}<|end|>"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(client, **body):
    """The reply, which must be the same when streamed. The client's types check both."""
    body = {"input": "Hi"} | body
    events = events_of(client.http.post(RESPONSES, json=body | {"stream": True}))
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    streamed, whole = events[-1]["response"], client.post(RESPONSES, **body)
    assert without_ids(streamed) == without_ids(whole)
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == streamed["output"]
    for item in streamed["output"]:
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == text
    return Response.model_validate(whole)


def without_ids(response):
    return re.sub(r'"(id|call_id|created_at)": [^,}]+', "", json.dumps(response))


def refusal(client, status=400, **body):
    response = client.http.post(RESPONSES, json={"input": "Hi"} | body)
    assert response.status_code == status, response.text
    return response.json()["error"]


@pytest.mark.parametrize("strict", [False, True])
def test_reasoning_text_and_calls_are_items_in_order(client, strict):
    client.engine.script = EVERY_KIND
    reply = respond(client, tools=[ADD | {"strict": strict}])
    thought, message, *calls = reply.output
    assert (thought.content[0].text, message.content[0].text, reply.status) == ("Hm é.", "Let me ✓", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    assert [item.id.partition("_")[0] for item in reply.output] == ["rs", "msg", "fc", "fc"]
    usage = reply.usage
    assert usage.input_tokens == len(client.engine.requests[-1].prompt)
    assert usage.output_tokens == len(client.service.pipeline.tokenize(EVERY_KIND))
    assert usage.output_tokens_details.reasoning_tokens == len("Hm é.".encode()) + 2


def test_one_item_is_open_at_a_time(client):
    client.engine.script = EVERY_KIND
    events = events_of(client.http.post(RESPONSES, json={"input": "Hi", "tools": [ADD], "stream": True}))
    part = r"content_part.added (\S+_text.delta )+\S+_text.done content_part.done "
    call = r"(function_call_arguments.delta )+function_call_arguments.done "
    order = rf"created in_progress (output_item.added ({part}|{call})output_item.done ){{4}}completed"
    assert re.fullmatch(order, " ".join(event["type"].removeprefix("response.") for event in events))


def test_the_clients_stream_helper_builds_the_same_response(client):
    client.engine.script = EVERY_KIND
    with client.openai.responses.stream(model="alias", input="Hi", tools=[ADD]) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "Let me ✓"


def test_a_history_of_items_makes_the_chat_routes_prompt(client):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One\ntwo"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Adding.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
        {"role": "developer", "content": "Late."},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "One"}, {"type": "input_text", "text": "two"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Adding."}], "x": 1},
        {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "2"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"role": "developer", "content": "Late."},
    ]
    client.post(RESPONSES, instructions="Be brief.", input=items, tools=[ADD])
    ours = client.prompt
    client.chat(messages=messages, tools=[CHATS_ADD])
    assert ours == client.prompt


def test_a_cut_reply_and_its_last_item_are_incomplete(client):
    client.engine.script = calling("add", a=123456789)
    limit = len(client.service.pipeline.tokenize(client.engine.script.partition("456")[0]))
    reply = respond(client, tools=[ADD], tool_choice={"type": "function", "name": "add"}, max_output_tokens=limit)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.status, item.arguments) for item in reply.output] == [("incomplete", '{"a": 123')]


def test_custom_and_namespaced_tools_are_called_under_the_clients_names(client):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "maths", "description": "Arithmetic.", "tools": [ADD]},
    ]
    client.engine.script = calling("patch", input='a "b"\nc') + calling("maths__add", a=1)
    patch, add = respond(client, tools=tools).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a "b"\nc')
    assert (add.type, add.namespace, add.name) == ("function_call", "maths", "add")
    assert "[a-z]+" in client.prompt and "Arithmetic." in client.prompt
    client.post(RESPONSES, input=[{"role": "user", "content": "Hi"}, patch.to_dict(), add.to_dict()], tools=tools)
    assert calling("patch", input='a "b"\nc') in client.prompt and calling("maths__add", a=1) in client.prompt


def test_allowed_tools_shows_all_and_lets_only_those_be_called(client):
    client.engine.script = calling("add", a=1)
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "sub"}]}
    reply = respond(client, tools=[ADD, ADD | {"name": "sub"}], tool_choice=choice, parallel_tool_calls=False)
    assert [item.name for item in reply.output] == ["sub"] and '"add"' in client.prompt
    assert reply.tool_choice.to_dict() == choice


def test_a_format_binds_the_answer_and_gives_way_to_a_forced_call(client):
    class Answer(pydantic.BaseModel):
        yes: bool

    ask = {"model": "alias", "input": "Hi", "text_format": Answer}
    client.engine.script = '{"yes":7}'
    assert isinstance(client.openai.responses.parse(**ask).output_parsed, Answer)
    client.engine.script = calling("add", a=1)
    assert client.openai.responses.parse(**ask, tools=[ADD], tool_choice="required").output[0].name == "add"


def test_logprobs_are_the_chat_routes(client):
    (message,) = respond(client, include=["message.output_text.logprobs"], top_logprobs=2).output
    expected = client.chat(logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    assert [entry.to_dict() for entry in message.content[0].logprobs] == expected


def test_effort_and_sampling_fields_reach_the_model(client):
    reply = respond(client, reasoning={"effort": "none", "summary": "auto"}, temperature=0.25, min_p=0.5)
    assert client.prompt.endswith("</think>\n\n") and client.engine.requests[-1].params.min_p == 0.5
    assert (reply.temperature, reply.reasoning.effort) == (0.25, "none")


def test_a_stored_response_is_continued_even_after_its_parent_is_deleted(client):
    responses = client.openai.responses
    first = responses.create(model="alias", input="One", instructions="Only once.")
    with responses.stream(model="alias", input="Two", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    responses.create(model="alias", input="Three", previous_response_id=second.id)
    assert re.findall(r"\n(.+)<\|end\|>", client.prompt) == ["One", "Hello", "Two", "Hello", "Three"]
    for again in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            again(first.id)
    assert refusal(client, previous_response_id=first.id)["code"] == "previous_response_not_found"
    assert refusal(client, input=[{"id": first.output[0].id}])["param"] == "input"
    client.post(RESPONSES, input=[{"role": "user", "content": "a"}, {"id": second.output[0].id}])
    assert "assistant\nHello" in client.prompt


def test_a_response_is_not_stored_when_the_client_says_so(client):
    reply = client.post(RESPONSES, input="Hi", store=False)
    assert client.http.get(f"{RESPONSES}/{reply['id']}").status_code == 404


def test_a_failure_midway_ends_the_stream_with_failed(client):
    client.engine.script = [97, EngineError("the device is gone")]
    events = events_of(client.http.post(RESPONSES, json={"input": "Hi", "stream": True}))
    last = EVENT.validate_python(events[-1])
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert (last.response.error.message, last.response.output_text) == ("the device is gone", "a")


def test_a_silence_is_broken_by_an_event(client, monkeypatch):
    monkeypatch.setattr(streaming, "SILENT_SECONDS", 0.01)
    client.engine.running.clear()
    kinds = []
    for event in client.openai.responses.create(model="alias", input="Hi", stream=True):
        kinds.append(event.type)
        if kinds.count("response.in_progress") == 3:
            client.engine.running.set()
    assert kinds[-1] == "response.completed"


@pytest.mark.parametrize(
    ("param", "value", "hint"),
    [
        ("input", [], "input must not be empty"),
        ("input", 5, "list"),
        ("input", [{"type": "web_search_call"}], "web_search_call"),
        ("input", [{"role": "user", "content": [{"type": "input_file"}]}], "input_file"),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}], "only text"),
        ("input", [{"role": "system", "content": [{"type": "input_image", "image_url": "data:,"}]}], "user's"),
        ("input", [{"type": "function_call_output", "output": "1"}], "call_id"),
        ("input", "x" * 4096, "context"),
        ("background", True, "not supported"),
        ("conversation", "conv_1", "previous_response_id"),
        ("prompt", {"id": "p"}, "instructions"),
        ("tools", [{"type": "function"}], "name"),
        ("tool_choice", {"type": "web_search"}, "web_search"),
        ("tool_choice", {"type": "function", "name": "absent"}, "absent"),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "nonsense"}}}, "nonsense"),
        ("max_output_tokens", 0, "greater"),
        ("reasoning", {"effort": "huge"}, "effort"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(client, param, value, hint):
    error = refusal(client, stream=True, **{param: value})
    assert error["param"] == param and hint in error["message"]
    assert not client.engine.requests
