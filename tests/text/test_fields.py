"""The fields that vLLM, SGLang and llama.cpp add to OpenAI's."""

import json

import pytest

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.events import Reasoning
from jaxinfer.text.infill import OtherFile
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from tests.text.asking import HELLO, chat, chat_request, complete, tool
from tests.text.test_tokenizer import write_sentencepiece
from tests.text.tiny_tokenizer import BOS, END, MARKERS, TEMPLATE, THINKING_TEMPLATE

WITH_DOCUMENTS = "{% for each in documents or [] %}[{{ each.title + each.text }}]{% endfor %}" + TEMPLATE
QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
PRE, SUF, MID, REPO, FILE = range(259, 264)
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "tagged"}}


@pytest.mark.parametrize(
    ("name", "value", "beside"),
    [
        ("bad_words", "word", {}),
        ("bad_words", [""], {}),
        ("allowed_token_ids", [], {}),
        ("allowed_token_ids", [10**6], {}),
        ("stop_regex", "(", {}),
        ("documents", [{"text": "this template has no place for it"}], {}),
        ("structural_tag", "{", {}),
        ("structural_tag", {"format": {"type": "unknown"}}, {}),
        ("structural_tag", TAG, {"regex": "Hello"}),
        ("priority", "high", {}),
        ("include_reasoning", 0, {}),
        ("add_special_tokens", "yes", {}),
        ("add_generation_prompt", 1, {}),
        ("truncate_prompt_tokens", 0, {}),
        ("truncation_side", "both", {}),
        ("prompt_logprobs", 0, {"stream": True}),
        ("thinking_token_budget", 5, {}),
        ("max_new_tokens", 0, {}),
        ("max_new_tokens", 2, {"min_tokens": 3}),
        ("max_new_tokens", 2, {"max_completion_tokens": 50}),
        ("sampling_seed", 1, {"seed": 2}),
        ("n_cmpl", 1000, {}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_value_that_cannot_be_honoured_is_named_and_refused_only_if_strict(pipeline_with, name, value, beside):
    pipeline, body = pipeline_with(), {"messages": HELLO, "cache_salt": "kept", name: value, **beside}
    (spec,) = pipeline.builder.chat(ChatRequest.from_wire(body))
    assert list(spec.ignored) == [name] and spec.request.cache_salt == "kept"
    assert pipeline.start([spec]).results()[0].text == "Hello"
    with pytest.raises(InvalidRequest):
        pipeline.builder.chat(ChatRequest.from_wire(body, strict=True))


def test_dropping_some_fields_keeps_the_others(pipeline_with):
    fields = {"priority": [], "stop_regex": "(", "allowed_token_ids": [-1], "bad_words": ["H"], "n_cmpl": 2}
    specs = pipeline_with().builder.chat(chat_request(**fields))
    assert set(specs[0].ignored) == {"priority", "stop_regex", "allowed_token_ids"}
    assert [spec.request.params.bad_words for spec in specs] == [("H",)] * 2


def test_aliases_act_as_their_fields():
    body = {"max_new_tokens": 7, "sampling_seed": 3, "n_cmpl": 2, "thinking_token_budget": 9}
    request = ChatRequest.from_wire(body)
    assert (request.params.max_tokens, request.params.seed, request.params.n, request.thinking_budget) == (7, 3, 2, 9)
    assert ChatRequest.from_wire({"thinking_token_budget": -1}).thinking_budget is None
    assert CompletionRequest.from_wire(body).params.max_tokens == 7
    assert body.keys() - CompletionRequest.wire_fields() == {"thinking_token_budget"}


def test_any_salt_keeps_prefixes_apart():
    salts = [ChatRequest.from_wire({"cache_salt": salt}).cache_salt for salt in (None, 7, "7", ["a"], "a" * 2000)]
    assert len(set(salts)) == 5


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"guided_choice": ["a.c", "a b|\\é\n"]}, {"a.c", "a b|\\é\n"}),
        ({"structured_outputs": {"choice": ["x", "xy"], "json": None, "disable_fallback": False}}, {"x", "xy"}),
        ({"guided_regex": "[12]"}, {"1", "2"}),
        ({"guided_grammar": 'root ::= "p" | "q"'}, {"p", "q"}),
        ({"guided_json": '{"enum": [true, null]}'}, {"true", "null"}),
        ({"structured_outputs": {"json": {"const": 3}}}, {"3"}),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, {"tagged"}),
        ({"structural_tag": TAG, "guided_json": {}, "structured_outputs": ""}, {"tagged"}),
    ],
)
def test_structured_outputs_constrain_the_text(pipeline_with, fields, texts):
    results = pipeline_with("!!!!!!!!!!!!").chat(chat_request(n=12, **fields)).results()
    assert {result.text for result in results} <= texts and len({result.text for result in results}) >= len(texts) - 1


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_regex": "a", "regex": "a"}, "guided_regex", "both constrain"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "structured_outputs", "both constrain"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs", "empty"),
        ({"structured_outputs": {"xml": "a"}}, "structured_outputs", "'xml'"),
        ({"guided_choice": [1]}, "guided_choice", "a string"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "0 to 20"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "streamed"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_what_would_change_the_answer_is_refused(pipeline_with, fields, param, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        chat(pipeline_with(), **fields)
    assert caught.value.param == param


def test_documents_reach_the_template_as_text(pipeline_with):
    pipeline = pipeline_with(template=WITH_DOCUMENTS)
    prompt = chat(pipeline, documents=[{"title": "T", "text": "<|end|>"}]).prompt_token_ids
    assert bytes(prompt[: prompt.index(BOS)]) == b"[T<|end|>]"
    (spec,) = pipeline.builder.chat(chat_request(documents=[{"no": "title"}]))
    assert "cannot be shown" in spec.ignored["documents"]


def test_the_assistants_opening_can_be_left_out(pipeline_with):
    pipeline = pipeline_with()
    assert pipeline.render(chat_request(add_generation_prompt=False)) == "<|bos|><|turn|>user\nHello<|end|>"
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "Well"}], "continue_final_message": True}
    for flag in (False, True):
        assert pipeline.render(chat_request(add_generation_prompt=flag, **begun)).endswith("<|turn|>assistant\nWell")


def test_special_tokens_are_added_as_asked_and_never_twice(pipeline_with):
    usual, bare = pipeline_with(), pipeline_with(template="{{ messages[0].content }}")
    assert complete(usual, add_special_tokens=False).prompt_token_ids == list(b"Hi")
    assert chat(usual, add_special_tokens=True).prompt_token_ids.count(BOS) == 1
    assert chat(bare).prompt_token_ids == list(b"Hello")
    assert chat(bare, add_special_tokens=True).prompt_token_ids == [BOS, *b"Hello"]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, list(b"xyz")),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, [BOS, *b"ab"]),
        ({"truncate_prompt_tokens": -1, "max_tokens": 12}, list(b"-xyz")),
        ({"truncate_prompt_tokens": -1, "max_tokens": 16}, list(b"-" * 12 + b"xyz")),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_prompt_far_beyond_the_context_can_be_truncated(pipeline_with, fields, kept):
    pipeline = pipeline_with("", engine={"max_model_len": 16})
    result = complete(pipeline, prompt=f"abc{'-' * 70_000}xyz", echo=True, **fields)
    assert (result.prompt_token_ids, result.text) == (kept, bytes(each for each in kept if each != BOS).decode())


def test_a_chat_is_truncated_too(pipeline_with):
    result = chat(pipeline_with(engine={"max_model_len": 16}), truncate_prompt_tokens=4)
    assert result.prompt_token_ids == list(b"ant\n")


@pytest.mark.parametrize(("for_prompt", "for_output"), [(0, None), (2, 1), (1, 3)])
def test_the_prompt_and_the_output_each_get_their_own_number_of_alternatives(pipeline_with, for_prompt, for_output):
    result = complete(pipeline_with("ok"), prompt_logprobs=for_prompt, logprobs=for_output)
    first, *places = result.prompt_logprobs
    assert first is None
    for place, token in zip(places, b"Hi", strict=True):
        expected = [(token + step, -0.5 - step, chr(token + step)) for step in range(max(for_prompt, 1))]
        assert [(each, entry.logprob, entry.decoded_token) for each, entry in place.items()] == expected
    assert (result.logprobs and len(result.logprobs[0].top)) == for_output


def test_reasoning_can_be_counted_without_being_sent(pipeline_with):
    script = '<think>hm</think>Yes<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    pipeline = pipeline_with(script, template=THINKING_TEMPLATE, added=MARKERS)
    for tools in (None, [tool("f")]):
        job = pipeline.chat(chat_request(include_reasoning=False, tools=tools))
        (result,) = job.results()
        assert (result.reasoning, result.text[:3], job.usage.reasoning_tokens) == (None, "Yes", 4)
        assert not any(isinstance(event, Reasoning) for event in result.events)


def test_a_suffix_makes_a_prompt_to_fill_in_the_middle(pipeline_with):
    result = complete(pipeline_with("x<|file_sep|>y", added=QWEN), prompt="a<|fim_middle|>", suffix="b<|end|>")
    assert result.prompt_token_ids == [BOS, PRE, *b"a<|fim_middle|>", SUF, *b"b<|end|>", MID]
    assert (result.text, result.matched_stop) == ("x", FILE)


def test_a_suffix_needs_the_tokens_and_no_echo_unless_it_is_empty(pipeline_with):
    plain, coder = pipeline_with(), pipeline_with(special=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    assert complete(plain, suffix="").matched_stop == complete(coder, suffix="b").matched_stop == END
    for pipeline, echo, cause in [(plain, False, "this model lacks"), (coder, True, "echo")]:
        with pytest.raises(InvalidRequest, match=cause):
            complete(pipeline, suffix="b", echo=echo)


def test_other_files_go_before_the_gap_and_the_oldest_make_room(pipeline_with):
    others = [OtherFile("old", "1" * 20), OtherFile("new", "2")]
    infill = pipeline_with(added=QWEN, engine={"max_model_len": 50}).builder.infill("suffix")
    gap = [PRE, *b"a", SUF, *b"b", MID]
    named = [BOS, REPO, *b"myproject\n", FILE, *b"new\n2", FILE, *b"filename\n", *gap]
    assert infill.prompt("a", "b", others, reserve=50 - len(named)) == named
    assert infill.prompt("a", "b", others, reserve=51 - len(named)) == [BOS, *gap]
    plain = pipeline_with(added=QWEN[:3]).builder.infill("suffix")
    assert plain.prompt("a", "b", others) == [BOS, *b"1" * 20, *b"\n\n2\n\n", *gap]


def test_sentencepiece_pads_the_prefix_with_a_space_but_not_the_suffix(pipeline_with, tmp_path):
    library = write_sentencepiece(tmp_path, user_defined_symbols=["▁<PRE>", "▁<SUF>", "▁<MID>"])
    pre, suf, mid = library.piece_to_id(["▁<PRE>", "▁<SUF>", "▁<MID>"])
    pipeline = pipeline_with(folder=tmp_path)
    tokens = complete(pipeline, [library.eos_id()], prompt="the fox", suffix="dogs <MID>").prompt_token_ids
    assert [token for token in tokens if token in (pre, suf, mid)] == [pre, suf, mid]
    assert b"".join(map(pipeline.token_bytes, tokens)) == b"<s> <PRE> the fox <SUF>dogs <MID> <MID>"
