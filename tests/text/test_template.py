import json
from datetime import date

import pytest

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.text.model import TextModel
from jaxinfer.text.options import TextOptions
from jaxinfer.text.parsing.formats import REASONING_FORMATS, TOOL_FORMATS
from tests.text import references
from tests.text.asking import chat, chat_request
from tests.text.tiny_tokenizer import write_tokenizer


@pytest.fixture
def render(pipeline_with):
    return lambda template, **body: pipeline_with(template=template).render(chat_request(**body))


@pytest.mark.parametrize("name", references.CASES)
def test_prompts_equal_those_of_transformers(pipeline_with, tmp_path, name):
    expected = json.loads(references.PROMPTS.read_text(encoding="utf-8"))[name]
    *_, messages, tools, variables = references.CASES[name]
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables, "parse_special": True}
    pipeline = pipeline_with(folder=references.write_case(tmp_path, name))
    assert pipeline.render(chat_request(**body)) == expected["text"]
    tokens = chat(pipeline, **body).prompt_token_ids
    assert (len(tokens), sum(tokens)) == (expected["token_count"], expected["token_sum"])


def test_a_template_knows_the_date(render):
    assert render("{{ strftime_now('%Y') }}") == str(date.today().year)


def test_a_processors_template_is_the_last_resort(pipeline_with, tmp_path):
    (tmp_path / "chat_template.json").write_text('{"chat_template": "old"}')
    assert pipeline_with(folder=tmp_path, template=None).render(chat_request()) == "old"


def test_chat_without_a_template_names_the_flag(render):
    with pytest.raises(InvalidRequest, match="--chat-template"):
        render(None)


def test_a_template_file_replaces_the_models_and_is_checked_at_once(tmp_path):
    write_tokenizer(tmp_path)
    options = TextOptions(chat_template=tmp_path / "mine.jinja")
    with pytest.raises(InvalidOption, match="No such file"):
        TextModel.load(tmp_path, options)
    options.chat_template.write_text("{% if %}")
    with pytest.raises(InvalidOption, match="line 1"):
        TextModel.load(tmp_path, options)
    options.chat_template.write_bytes(b"\xef\xbb\xbfa\r\n{{ eos_token }}")
    assert TextModel.load(tmp_path, options).template(False).render([], None, {}, True) == "a\n<|end|>"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{% if %}", "Expected an expression"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ ('{0.__class__.__base__}' | attr('format'))('') }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ range(10**9) | list }}", "too big"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_bad_request(render, template, words):
    with pytest.raises(InvalidRequest, match=words):
        render(template)


def test_messages_are_put_in_the_shape_that_templates_expect(render):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None, "reasoning": "r"}]
    template = (
        "{% for m in messages %}{{ m.role }}|{{ m.content }}|{{ m.reasoning_content }}|{{ m.thinking }};{% endfor %}"
    )
    assert render(template, messages=messages) == "system|a\nb||;assistant||r|r;"
    assert render(template + "{{ '' if 'developer' }}", messages=messages).startswith("developer|")


@pytest.mark.parametrize("use", ["arguments | tojson", "arguments", "'' + arguments"])
@pytest.mark.parametrize("arguments", ['{"a": true}', {"a": True}])
def test_past_arguments_reach_a_template_in_the_form_that_it_needs(render, use, arguments):
    template = "{{ tools or '' }}{% set arguments = messages[-1].tool_calls[0].function.arguments %}{{ " + use + " }}"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    assert render(template, messages=[{"role": "assistant", "tool_calls": [call]}]) == '{"a": true}'


def test_reasoning_effort_sets_defaults_that_template_variables_override(render):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"
    assert render(template, reasoning_effort="low", chat_template_kwargs={"thinking": False}) == "low True False"


@pytest.mark.parametrize(
    ("signs", "reasoning", "tools"),
    [
        ("", None, "hermes"),
        ("<think></think> enable_thinking <tool_call>", "qwen3", "hermes"),
        ("<tool_call><function=f><parameter=a>", None, "qwen3-coder"),
        ("<｜Assistant｜> </think> <｜tool▁calls▁begin｜> ```json", "deepseek-r1", "deepseek-v3"),
        ("<｜Assistant｜> </think> thinking <｜tool▁calls▁begin｜>", "deepseek-v3", "deepseek-v31"),
        ("Here is my thought process: <|tool_call|>", "granite", "granite"),
        ("<think></think><response></response> <|tool_call|>", "granite-3.3", "granite"),
        ("[THINK] [TOOL_CALLS]", "mistral", "mistral"),
        ("<|start_header_id|>ipython", None, "llama3"),
        ("<|channel|>final<|message|>", "gpt-oss", "gpt-oss"),
        ("<|channel>thought", "gemma4", "hermes"),
        ("◁think▷", "kimi", "hermes"),
    ],
)
def test_formats_are_told_from_the_template(pipeline_with, signs, reasoning, tools):
    model = pipeline_with(template="{{ tools }}" + signs).model
    assert (model.reasoning_format, model.tool_format) == (REASONING_FORMATS.get(reasoning), TOOL_FORMATS[tools])


def test_a_format_is_told_from_a_token_and_a_template_without_tools_means_hermes(pipeline_with):
    model = pipeline_with(template="<｜tool▁calls▁begin｜>", special=["[THINK]"]).model
    assert (model.reasoning_format, model.tool_format) == (REASONING_FORMATS["mistral"], TOOL_FORMATS["hermes"])
