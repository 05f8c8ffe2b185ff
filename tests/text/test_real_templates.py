"""The chat templates in llama.cpp's source, read from $JAXINFER_TEMPLATES or from where the peer's build left them."""

import json
import os
import re
from os.path import commonprefix
from pathlib import Path

import jinja2.ext
import pytest

from jaxinfer.text.parsing.formats import HARMONY_STOPS, HARMONY_TOKENS
from jaxinfer.text.parsing.reply import Parsing, Phase
from tests.text.asking import calls_of, chat, chat_request, tool

CACHED = sorted(Path.home().glob(".cache/llama-peer/*/vendor/llama.cpp/models/templates"))
FOLDER = os.environ.get("JAXINFER_TEMPLATES") or (CACHED and CACHED[-1])
TEMPLATES = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)]

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "release": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "fields": {"type": "array", "items": {"type": "string"}},
    "near": {"type": "object", "properties": {"lat": {"type": "number"}, "zip": {"type": "string"}}},
}
WEATHER = {
    "name": "get_weather",
    "description": "Forecasts.",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "get_time", "description": None})]
ARGUMENTS = {
    "city": 'Ås <b> & "c"\nd',
    "release": "3.10",
    "days": 3,
    "exact": True,
    "fields": ["wind", "rain"],
    "near": {"lat": 59.5, "zip": "0150"},
}
SHOW_NO_CALLS = {
    *("HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "google-gemma-2-2b-it", "llama-cpp-rwkv-world"),
    *("ibm-granite-granite-3.3-2B-Instruct", "microsoft-Phi-3.5-mini-instruct"),
}
SHOW_ONE_CALL = {
    *("GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B", "openai-gpt-oss-120b"),
    *("meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"),
}
CALLS = [("get_weather", ARGUMENTS), ("get_time", {})]


@pytest.fixture
def pipeline(pipeline_with, path):
    source = path.read_text(encoding="utf-8")
    harmony = {"special": (*HARMONY_TOKENS, *HARMONY_STOPS)} if "<|channel|>final" in source else {}
    return pipeline_with(template=source, engine={"max_model_len": 1 << 16}, **harmony)


def history(turns):
    """Messages, each with a word of its own, and those words."""
    messages, words, waiting = [], [], []

    def word():
        words.append(f"said{len(words)}q")
        return words[-1]

    for turn in turns.split():
        if turn == "result":
            messages.append({"role": "tool", "tool_call_id": waiting.pop(0), "content": word()})
        elif "call" in turn:
            waiting = [f"call_4fZ9-{len(words)}_{number}" for number in range(1 + turn.endswith("s"))]
            functions = [{"name": "get_weather", "arguments": json.dumps({"city": word()})} for _ in waiting]
            calls = [
                {"id": key, "type": "function", "function": each} for key, each in zip(waiting, functions, strict=True)
            ]
            said = {"content": word(), "reasoning_content": "Let me see."} if turn.startswith("text") else {}
            messages.append({"role": "assistant", "tool_calls": calls, **said})
        else:
            messages.append({"role": turn, "content": word()})
    return messages, words


HISTORIES = [
    "system user call result",
    "system user text-calls result result",
    "user calls result result text-call result assistant user call result assistant user",
    "system developer developer user user assistant developer user",
    "system user text-call result system",
    "system assistant user assistant assistant user call result user",
]


def test_no_message_call_or_result_is_lost(pipeline):
    for turns in HISTORIES:
        messages, words = history(turns)
        for tools in (TOOLS, None):
            prompt = pipeline.render(chat_request(messages=messages, tools=tools))
            assert [word for word in words if word not in prompt] == [], turns
            assert not re.search(r"\d{25}", prompt)
    listing = pipeline.render(chat_request(tools=TOOLS))
    assert "Forecasts." in listing and "get_time" in listing
    assert listing.count("None") <= pipeline.chat_template.count("None")


def as_the_template_writes(source, calls):
    """The calls of an assistant's turn, by plain Jinja. None if the template does not show them."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols])
    environment.filters["tojson"] = lambda value, indent=None, **_: json.dumps(
        value, ensure_ascii=False, indent=indent, default=list
    )
    template = environment.from_string(re.sub(r"{%-? *(end)?generation *-?%}", "", source))
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}]
    given = {"tools": tools, "bos_token": "", "eos_token": "", "functions": "", "datetime": "", "strftime_now": str}
    question = {"role": "user", "content": "Hello"}
    opening = template.render(messages=[question], add_generation_prompt=True, **given)
    for form, content in ((dict, ""), (json.dumps, ""), (json.dumps, None)):
        functions = [{"name": name, "arguments": form(arguments)} for name, arguments in calls]
        listed = [{"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
        results = [{"role": "tool", "tool_call_id": each["id"], "content": "RESULT"} for each in listed]
        messages = [question, {"role": "assistant", "content": content, "tool_calls": listed}, *results]
        try:
            text = template.render(messages=messages, add_generation_prompt=False, **given)
        except (TypeError, jinja2.TemplateError):
            continue
        text, asked = (each[each.rindex("Hello") :] for each in (text, opening))
        shared = re.sub(r"<[^<>]*$", "", commonprefix([text, asked]))  # noqa: RUF071
        text = text[len(shared) : text.index("RESULT")] if "RESULT" in text else ""
        if all(name in text for name, _ in calls) and "{'city'" not in text:
            return text
    return None


def closed(pipeline, text):
    """As a model whose prompt opens a block of reasoning would write it."""
    format = pipeline.model.reasoning_format
    turn = pipeline.render(chat_request(tools=TOOLS)).rpartition("Hello")[2]
    is_open = Parsing(format, turn=turn).opening()[0] is Phase.REASONING
    return format.ends[0] + text if is_open and format.ends[0] not in text else text


def test_calls_as_the_template_writes_them_are_read_back(pipeline, path):
    for calls in (CALLS[:1], CALLS[1:], CALLS):
        text = as_the_template_writes(pipeline.chat_template, calls)
        assert (text is None) == (path.stem in SHOW_NO_CALLS or (len(calls) > 1 and path.stem in SHOW_ONE_CALL))
        if text is not None:
            assert calls_of(chat(pipeline, closed(pipeline, text), tools=TOOLS, max_tokens=5000)) == calls, text


def test_a_strict_function_may_be_called_as_the_template_writes_it(pipeline, path):
    if path.stem in SHOW_NO_CALLS:
        pytest.skip("the template writes no calls")
    calls = [("get_weather", {"city": "Oslo", "release": "3.10", "days": 3})]
    tools = [tool("get_weather", True, **{key: PROPERTIES[key] for key in calls[0][1]})]
    text = closed(pipeline, as_the_template_writes(pipeline.chat_template, calls))
    # What ends the turn is ordinary text to this tokenizer, so the grammar may turn it into another call.
    first, *_ = chat(pipeline, text, tools=tools, max_tokens=len(text.encode()) + 1).tool_calls
    assert [(first.name, json.loads(first.arguments))] == calls, text


def test_a_required_call_is_made_and_the_reply_is_accepted_as_history(pipeline):
    schema = {"properties": {"city": {"enum": ["Oslo"]}, "days": {"const": 3}}, "required": ["city", "days"]}
    function = {"name": "get_weather", "parameters": schema | {"additionalProperties": False}, "strict": True}
    tools = [{"type": "function", "function": function}]
    body = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "thinking_budget": pipeline.model.reasoning_format and 0,
    }
    result = chat(pipeline, "", tools=tools, **body)
    assert (result.text, calls_of(result)) == ("", [("get_weather", {"city": "Oslo", "days": 3})])
    answer = {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "Snow"}
    prompt = pipeline.render(
        chat_request(messages=[{"role": "user", "content": "Hi"}, result.message, answer], tools=TOOLS)
    )
    assert "Oslo" in prompt and "Snow" in prompt
