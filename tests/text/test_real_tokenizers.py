"""Published tokenizers and templates, over the fake engine: no weights are fetched."""

import random

import pytest
import tokenizers

from jaxinfer.text.parsing.formats import TOOL_FORMATS
from tests.reference.real import GRANITE, SMOLLM, fetch
from tests.text.asking import calls_of, chat, chat_request, tool

pytestmark = pytest.mark.real

WEATHER = [tool("weather", city={"type": "string", "maxLength": 8})]


@pytest.mark.parametrize("name", [GRANITE, SMOLLM])
def test_any_tokens_decode_as_the_library_decodes_them(pipeline_with, name):
    folder = fetch(name, weights=False)
    library, pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), pipeline_with(folder=folder)
    tokens = random.Random(0).sample(range(library.get_vocab_size()), library.get_vocab_size())
    assert pipeline.detokenize(tokens) == library.decode(tokens, skip_special_tokens=False)


def test_granite_calls_tools_in_its_own_format(pipeline_with):
    pipeline = pipeline_with(folder=fetch(GRANITE, weights=False))
    assert (pipeline.model.tool_format, pipeline.model.reasoning_format) == (TOOL_FORMATS["granite"], None)
    assert '<|start_of_role|>tools<|end_of_role|>[\n    {\n        "type"' in pipeline.render(
        chat_request(tools=WEATHER)
    )
    script = '<|tool_call|>[{"arguments": {"city": "Zürich"}, "name": "weather"}]'
    for choice in ("auto", "required"):
        result = chat(pipeline, script, tools=WEATHER, tool_choice=choice)
        assert (result.text, calls_of(result), result.matched_stop) == ("", [("weather", {"city": "Zürich"})], 0)
    assert chat(pipeline, "No.", tools=WEATHER, tool_choice="required").finish_reason == "tool_calls"


def test_smollm_is_told_of_tools_in_its_system_message(pipeline_with):
    pipeline = pipeline_with(folder=fetch(SMOLLM, weights=False))
    assert pipeline.model.tool_format == TOOL_FORMATS["hermes"]
    assert pipeline.render(chat_request(tools=WEATHER)).startswith("<|im_start|>system\nYou can call")
