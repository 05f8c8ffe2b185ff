"""No field is ignored in silence: it acts, or it is named, or it is refused."""

import json
from urllib.parse import unquote

import pytest
from jaxinfer_serving.memory import ENTRY_BYTES, Memory
from jaxinfer_serving.wire.bodies import IGNORED_HEADER, IgnoredFields

from jaxinfer.text.requests import ChatRequest, CompletionRequest
from tests.serving.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, calling, joined, serving
from tests.serving.test_responses import CHATS_ADD
from tests.text.fake_engine import fake_pipeline

LEAST = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
    f"{MESSAGES}/count_tokens": {"messages": HELLO},
    "/apply-template": {"messages": HELLO},
    "/tokenize": {"content": "a"},
}
ONE = {"type": "json_schema", "schema": {"const": 1}}
FUNCTIONS = [CHATS_ADD["function"]]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    pipeline = fake_pipeline(tmp_path_factory.mktemp("model"))
    with serving(pipeline, tmp_path_factory.mktemp("storage"), strict_fields=True, allowed_origins=("*",)) as client:
        yield client


def named(client, path, **fields):
    response = client.http.post(path, json=LEAST[path] | fields)
    assert response.status_code == 200, response.text
    return [unquote(name) for name in response.headers.get(IGNORED_HEADER, "").split(",") if name]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        *((path, {"lora": "a"}, "lora") for path in LEAST),
        (CHAT, {"lora": "a", "stream": True}, "lora"),
        (CHAT, {"prompt": "a"}, "prompt"),
        (CHAT, {"return_token_ids": "yes"}, "return_token_ids"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call"),
        (CHAT, {"priority": "high"}, "priority"),
        (COMPLETIONS, {"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ("/apply-template", {"add_generation_prompt": "no"}, "add_generation_prompt"),
        (CHAT, {"parse_special": "yes"}, "parse_special"),
        ("/apply-template", {"documents": [{"text": "a"}]}, "documents"),
        ("/apply-template", {"functions": "a"}, "functions"),
        ("/apply-template", {"prompt_logprobs": 99}, "prompt_logprobs"),
        ("/apply-template", {"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        (f"{MESSAGES}/count_tokens", {"documents": [{"text": "a"}]}, "documents"),
        (f"{MESSAGES}/count_tokens", {"priority": "high"}, "priority"),
        (MESSAGES, {"output_format": ONE, "output_config": {"format": ONE}}, "output_format"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "stream": True}, "tools.web_search"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.web_search_20250305"),
    ],
)
def test_what_has_no_effect_is_named_or_when_strict_refused(client, strict, path, fields, name):
    assert named(client, path, **fields) == [name]
    refusal = strict.http.post(path, json=LEAST[path] | fields)
    assert refusal.status_code == 400 and name in refusal.json()["error"]["message"]
    assert path.startswith(MESSAGES) or refusal.json()["error"]["param"] == name.partition(".")[0]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"user": "a", "store": False, "cache_prompt": True, "lora": None, "modalities": ["text"]}),
        (COMPLETIONS, {"stream_interval": 2, "max_new_tokens": 2, "grammar": 'root ::= "a"', "extra_key": "a"}),
        (RESPONSES, {"client_metadata": {}, "stream_options": {}, "background": False, "text": {"verbosity": "low"}}),
        (RESPONSES, {"reasoning": None, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}),
        (MESSAGES, {"context_management": {}, "metadata": {"user_id": "a"}, "cache_control": {}, "top_k": 3}),
    ],
)
def test_what_acts_or_is_harmless_is_never_named(strict, path, fields):
    assert named(strict, path, **fields) == []


@pytest.mark.parametrize(
    ("path", "own", "name", "same", "other"),
    [
        (MESSAGES, {"stop_sequences": ["a"]}, "stop", ["a"], ["b"]),
        (MESSAGES, {}, "n_predict", 9, 3),
        (RESPONSES, {"max_output_tokens": 9}, "max_tokens", 9, 3),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "reasoning_effort", "low", "high"),
    ],
)
def test_an_extension_may_not_contradict_a_protocols_own_field(client, path, own, name, same, other):
    assert named(client, path, **own, **{name: same}) == []
    refusal = client.http.post(path, json=LEAST[path] | own | {name: other})
    assert refusal.status_code == 400 and refusal.json()["error"]["message"].startswith(f"{name} differs")


def test_a_schemas_unenforced_keywords_are_named_and_not_refused(strict):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    response = strict.http.post(CHAT, json={"messages": HELLO, "json_schema": schema}, headers={"Origin": "http://a"})
    assert response.headers[IGNORED_HEADER] == "uniqueItems"
    assert IGNORED_HEADER in response.headers["access-control-expose-headers"].split(", ")


def test_the_header_is_bounded_and_holds_names_as_text(client):
    odd = {"a,b\r\nSet-Cookie: é": 1, "x" * 100: 1}
    assert named(client, CHAT, **odd) == ["a,b\r\nSet-Cookie: é", "x" * 64]
    assert named(client, CHAT, **{f"f{number}": 1 for number in range(99)}) == [f"f{number}" for number in range(16)]


def test_a_name_is_logged_once_and_its_value_never(client, caplog):
    for _ in range(2):
        named(client, CHAT, **{"once\nonly": "private", "stop_regex": "(private"})
    assert (caplog.text.count("once%0Aonly"), "private" in caplog.text) == (1, False)
    caplog.clear()
    fields = IgnoredFields(strict=False)
    for start in (0, 1000):
        fields.check([str(number) for number in range(start, start + 1000)])
    assert sum("has no effect" in message for message in caplog.messages) == 1024


def test_the_document_describes_every_field_that_the_pipeline_reads(client):
    schemas = client.http.get("/openapi.json").json()["components"]["schemas"]
    for request in (ChatRequest, CompletionRequest):
        assert request.wire_fields() <= set(schemas[request.__name__]["properties"])


def test_a_clients_template_is_refused(client):
    for path in (CHAT, "/apply-template", RESPONSES):
        error = client.http.post(path, json=LEAST[path] | {"chat_template": "{{ 1 }}"}).json()["error"]
        assert error["param"] == "chat_template" and "--chat-template" in error["message"]


def test_the_assistants_opening_can_be_left_out(client):
    assert client.post("/apply-template", messages=HELLO, add_generation_prompt=False)["prompt"].endswith("Hi<|end|>")


def test_reasoning_that_is_left_out_is_still_counted(client):
    client.engine.script = "<think>Hm.</think>Yes"
    reply = client.chat(include_reasoning=False)
    assert reply["choices"][0]["message"]["reasoning"] is None
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5
    assert joined(client.stream(include_reasoning=False), "reasoning") == ""


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_token_ids_come_with_each_choice_and_the_prompts_once(client, path):
    client.engine.script = "<think>é</think>ab<|end|>"
    body, output = (
        LEAST[path] | {"n": 2, "return_token_ids": True},
        client.service.pipeline.tokenize(client.engine.script),
    )
    reply, chunks = client.post(path, **body), client.stream(path, **body)
    prompt, streamed = list(client.engine.requests[-1].prompt), [chunk["choices"][0] for chunk in chunks]
    for index, choice in enumerate(reply["choices"]):
        own = [each for each in streamed if each["index"] == index]
        assert choice["token_ids"] == [token for each in own for token in each.get("token_ids", ())] == output
        whole, (first, *rest) = (reply, chunks) if path == CHAT else (choice, own)
        assert whole["prompt_token_ids"] == first["prompt_token_ids"] == prompt
        assert "prompt_token_ids" not in json.dumps(rest)


def test_prompt_logprobs_are_maps_by_token_id(client):
    def entry(token, rank):
        return {str(ord(token)): {"logprob": 0.5 - rank, "rank": rank, "decoded_token": token}}

    (choice,) = client.post(COMPLETIONS, prompt="ax", prompt_logprobs=2)["choices"]
    assert choice["prompt_logprobs"] == [None, entry("a", 1) | entry("b", 2), entry("x", 1) | entry("y", 2)]
    reply = client.chat(prompt_logprobs=0)
    actual = [[str(token)] for token in client.engine.requests[-1].prompt[1:]]
    assert [place and list(place) for place in reply["prompt_logprobs"]] == [None, *actual]


@pytest.mark.parametrize("choice", ["auto", {"name": "add"}])
def test_legacy_functions_get_one_call_in_the_legacy_shape(client, choice):
    client.engine.script = calling("add", a=1) + "\n" + calling("add", a=2)
    ask = {"model": "alias", "messages": HELLO, "functions": FUNCTIONS, "function_call": choice}
    (whole,) = client.openai.chat.completions.create(**ask).choices
    assert (whole.finish_reason, whole.message.tool_calls) == ("function_call", None)
    assert whole.message.function_call.to_dict() == {"name": "add", "arguments": '{"a": 1}'}
    streamed = [chunk.choices[0] for chunk in client.openai.chat.completions.create(**ask, stream=True)]
    pieces = [each.delta.function_call for each in streamed if each.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("add", '{"a": 1}')
    assert streamed[-1].finish_reason == "function_call"


def test_a_legacy_history_makes_the_same_prompt_as_tools(client):
    call = {"name": "add", "arguments": '{"a": 1}'}
    old = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "add", "content": "2"}]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    client.chat(messages=HELLO + new, tools=[CHATS_ADD])
    assert client.post("/apply-template", messages=HELLO + old, functions=FUNCTIONS)["prompt"] == client.prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [{}]}, "functions"),
        ({"functions": FUNCTIONS, "tools": [CHATS_ADD]}, "functions"),
        ({"functions": FUNCTIONS, "function_call": "add"}, "function_call"),
        ({"functions": FUNCTIONS, "function_call": {"name": "absent"}}, "function_call"),
    ],
)
def test_a_bad_legacy_field_is_refused_by_its_own_name(client, fields, param):
    assert client.http.post(CHAT, json={"messages": HELLO} | fields).json()["error"]["param"] == param


def test_memory_forgets_what_was_least_recently_used():
    memory = Memory(3 * (100 + ENTRY_BYTES))
    for key in "abc":
        memory.put(key, key, 100)
    memory.get("a")
    memory.put("d", "d", 100)
    memory.put("huge", "huge", memory.max_bytes)
    assert [memory.get(key) for key in ("a", "b", "c", "d", "huge")] == ["a", None, "c", "d", None]
    memory.put("d", "larger", 101)
    assert [memory.get(key) for key in "acd"] == [None, "c", "larger"]
