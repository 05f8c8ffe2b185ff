"""Formats that a template's markers select, in templates cut down to those markers."""

import pytest

from tests.text.asking import calls_of, chat, tool

_TURNS = "{{ tools | tojson }}HEAD{% for m in messages %}{{ m.role }}: {{ m.content }}CALLS\n{% endfor %}assistant: "
OLMO3 = _TURNS.replace("HEAD", "<functions></functions>").replace(
    "CALLS",
    "{% if m.tool_calls %}<function_calls>{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %})\n{% endfor %}</function_calls>{% endif %}",
)
LLAMA4 = _TURNS.replace("HEAD", "<|header_start|>ipython").replace(
    "CALLS",
    "{% if m.tool_calls %}<|python_start|><|python_end|>{% for c in m.tool_calls %}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}{% endif %}",
)
OBJECT = '{"name": "f", "parameters": {"city": "Oslo"}}'


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("template", "written"),
    [
        (OLMO3, '<function_calls>f(city="Oslo")</function_calls>'),
        (LLAMA4, OBJECT),
        (LLAMA4, f"<|python_start|>{OBJECT}<|python_end|>"),
    ],
    ids=["olmo3", "llama4-bare", "llama4-marked"],
)
def test_a_call_is_read_as_the_model_writes_it(pipeline_with, template, written, strict):
    pipeline = pipeline_with(template=template, special=("<|python_start|>", "<|python_end|>"))
    result = chat(pipeline, written, tools=[tool("f", strict, city={"type": "string"})], parallel_tool_calls=False)
    assert (result.text, calls_of(result)) == ("", [("f", {"city": "Oslo"})])
