"""Whole requests, from messages to results, over an engine that plays a script."""

import json
import re

import pytest

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.text.events import CallArguments, CallBegun, Finished, Reasoning, Text
from jaxinfer.text.parsing.calls import write_calls
from jaxinfer.text.parsing.formats import HARMONY_STOPS, HARMONY_TOKENS, TOOL_FORMATS
from jaxinfer.text.results import Result
from tests.text.asking import HELLO, calls_of, chat, chat_request, stream, tool
from tests.text.tiny_tokenizer import BOS, END, MARKERS, TEMPLATE, THINKING_TEMPLATE

ADD = [tool("add", a={"type": "integer"})]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
THOUGHT = "<think>\na\n</think>\n\nb\n"


@pytest.fixture(params=[{}, {"added": MARKERS}, {"special": MARKERS}], ids=["spelled", "added", "special"])
def thinker(request, pipeline_with):
    return pipeline_with(template=THINKING_TEMPLATE, **request.param)


def both_ways(pipeline, script, ending="stop", **body):
    """The plain reply, once the stream is seen to add up to it and to finish once, at its end."""
    deltas = stream(pipeline, script, ending, **body)
    assert [delta.finish_reason is None for delta in deltas] == [True] * (len(deltas) - 1) + [False]
    limit = {"max_tokens": len(pipeline.tokenize(script))} if ending == "length" else {}
    plain, joined = chat(pipeline, script, **body, **limit), Result.join(deltas)
    for name in ("text", "reasoning", "token_ids", "finish_reason", "matched_stop"):
        assert getattr(joined, name) == getattr(plain, name)
    assert [(each.name, each.arguments) for each in joined.tool_calls] == [
        (each.name, each.arguments) for each in plain.tool_calls
    ]
    assert list(map(type, joined.events)) == list(map(type, plain.events))
    return plain


def test_reasoning_and_whitespace_are_the_same_streamed_or_not(thinker):
    result = both_ways(thinker, THOUGHT)
    assert (result.reasoning, result.text, result.finish_reason, result.matched_stop) == ("a", "b\n", "stop", END)


def test_a_block_that_the_template_opens_is_reasoning(thinker):
    result = both_ways(thinker, "a</think>b", chat_template_kwargs={"open_thinking": True})
    assert (result.reasoning, result.text) == ("a", "b")


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_with_thinking_off_json_is_content_even_for_a_format_that_assumes_an_open_block(pipeline_with, off):
    pipeline = pipeline_with(template=THINKING_TEMPLATE, reasoning="deepseek_r1")
    result = both_ways(pipeline, '{"a": 1}', response_format={"type": "json_object"}, **off)
    assert (result.reasoning, result.text) == (None, '{"a": 1}')


@pytest.mark.parametrize("said", ["What is <think>", "<think>a</think>", "\n"])
def test_markers_in_messages_do_not_set_the_state(thinker, said):
    assert chat(thinker, THOUGHT, messages=[{"role": "user", "content": said}]).reasoning == "a"
    assert chat(thinker, "b", messages=[{"role": "user", "content": said}]).text == "b"


def test_a_marker_in_the_answer_is_plain_text_and_is_skipped_only_as_a_special_token(thinker):
    script, special = "<think>a</think>b<think>c", "<think>" in thinker.model.tokenizer.special
    assert both_ways(thinker, script).text == ("bc" if special else "b<think>c")
    assert both_ways(thinker, script, skip_special_tokens=False).text == "b<think>c"


def test_unseparated_reasoning_keeps_its_markers(thinker):
    result = both_ways(thinker, THOUGHT, separate_reasoning=False)
    assert (result.reasoning, result.text) == (None, THOUGHT)


@pytest.mark.parametrize(("script", "ending"), [("<think>a b c</think>d", "stop"), ("<think>a b c", "length")])
def test_unstreamed_reasoning_comes_as_one_delta_even_if_cut_off(thinker, script, ending):
    deltas = stream(thinker, script, ending, stream_reasoning=False)
    assert [delta.reasoning for delta in deltas if delta.reasoning] == ["a b c"]


@pytest.mark.parametrize(
    ("script", "counted"),
    [
        (THOUGHT, "<think>\na\n</think>"),
        ("b", ""),
        ("<think>a", "<think>a<|end|>"),
        ("<think>a" + CALL % 1, "<think>a"),
    ],
)
def test_reasoning_tokens_are_counted_up_to_the_end_marker(thinker, script, counted):
    thinker.engine.script = script
    job = thinker.chat(chat_request(n=2, stop=[">\n\nb\nx"], tools=ADD))  # a stop string that holds the marker back
    job.results()
    assert job.usage.reasoning_tokens == 2 * len(thinker.tokenize(counted))
    assert job.usage.completion_tokens == 2 * (len(thinker.tokenize(script)) + 1)
    assert job.usage.prompt_tokens == len(thinker.engine.requests[0].prompt)


def test_parallel_calls_are_numbered_whole_and_keep_the_text_around_them(thinker):
    result = both_ways(thinker, f"<think>a</think>Adding.\n{CALL % 1}\n{CALL % 2}\nDone", tools=ADD)
    assert calls_of(result) == [("add", {"a": 1}), ("add", {"a": 2})]
    assert [call.index for call in result.tool_calls] == [0, 1]
    assert len({call.id for call in result.tool_calls if call.id.startswith("call_")}) == 2
    assert (result.text, result.finish_reason, result.matched_stop) == ("Adding.\nDone", "tool_calls", END)


def test_one_call_at_most_without_parallel_calls(thinker):
    result = both_ways(thinker, CALL % 1 + CALL % 2, tools=ADD, parallel_tool_calls=False)
    assert (calls_of(result), result.text) == ([("add", {"a": 1})], "")


@pytest.mark.parametrize("body", [{}, {"tools": []}, {"tools": ADD, "tool_choice": "none"}])
def test_calls_are_text_unless_tools_are_on_offer(pipeline_with, body):
    result = both_ways(pipeline_with(), CALL % 1, **body)
    assert (result.text, result.tool_calls, result.finish_reason) == (CALL % 1, [], "stop")


def test_a_broken_call_is_content_and_no_error(pipeline_with):
    pipeline = pipeline_with()
    assert both_ways(pipeline, "<tool_call>{oops}</tool_call>", tools=ADD).text == "<tool_call>{oops}</tool_call>"
    result = both_ways(pipeline, CALL % 1 + (CALL % 2)[:30], "length", tools=ADD)
    assert (result.text, len(result.tool_calls), result.finish_reason) == ((CALL % 2)[:30], 1, "length")


def test_events_keep_the_order_of_reasoning_text_and_calls(thinker):
    result = both_ways(thinker, f"<think>a</think>Looking now{CALL % 1}one moment{CALL % 2}", tools=ADD)
    first, second = (call.id for call in result.tool_calls)
    assert result.events == [
        *(Reasoning("a"), Text("Looking now"), CallBegun(0, first, "add"), CallArguments(0, '{"a": 1}')),
        *(Text("\none moment"), CallBegun(1, second, "add"), CallArguments(1, '{"a": 2}'), Finished("tool_calls", END)),
    ]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_under_a_grammar_streams_and_stays_a_call_when_cut_off(pipeline_with, name):
    pipeline, body = (
        pipeline_with(tools=name, eos="<|turn|>"),
        {"tools": [tool("say", True, a={"type": "string"}, b={})]},
    )
    text = write_calls(TOOL_FORMATS[name].syntaxes[0], [("say", {"a": 'x "é"\ny', "b": 4321})])
    pieces = [
        each.text for delta in stream(pipeline, text, **body) for each in delta.events if type(each) is CallArguments
    ]
    assert len(pieces) > 4 and "".join(pieces) == '{"a": "x \\"é\\"\\ny", "b": 4321}'
    cut = Result.join(stream(pipeline, text[: text.index("4321")], "length", **body))
    assert (cut.text, cut.finish_reason) == ("", "length")
    assert [(call.name, call.arguments) for call in cut.tool_calls] == [("say", '{"a": "x \\"é\\"\\ny", "b": ')]


@pytest.mark.parametrize("text", ["<tool_call>{oops}</tool_call>", CALL[:-2] % 1 + " </tool_call>", CALL[:40]])
def test_a_malformed_or_cut_off_call_keeps_markers_that_are_special_tokens(thinker, text):
    assert both_ways(thinker, f"a {text}", "length", tools=ADD).text == f"a {text}"


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_spelled_with_ordinary_tokens_is_text(pipeline_with, skip):
    pipeline, said = pipeline_with(template=THINKING_TEMPLATE, special=MARKERS), f"<think></think>{CALL % 1}<|end|>"
    start, end = pipeline.tokenize("<think></think>")
    script = [start, *said.encode(), 0xE2, end, *said.encode()]  # with an unfinished character before the real marker
    result = both_ways(pipeline, script, tools=ADD, skip_special_tokens=skip)
    assert (result.reasoning, result.text, result.tool_calls) == (said + "\ufffd", said, [])


def test_arguments_before_the_name_stream_if_only_one_function_can_be_meant(pipeline_with):
    pipeline, text = pipeline_with(tools="granite"), '[{"arguments": {"a": 1}, "name": "add"}]'
    for tools, streams in ((ADD, True), ([*ADD, tool("sub")], False)):
        deltas = stream(pipeline, text, tools=tools, tool_choice="required")
        assert (sum(type(each) is CallArguments for delta in deltas for each in delta.events) > 1) == streams
        assert calls_of(Result.join(deltas)) == [("add", {"a": 1})]


def test_only_allowed_tools_can_be_called_though_all_are_shown(pipeline_with):
    pipeline, tools = pipeline_with(), [*ADD, tool("sub")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    result = chat(pipeline, CALL % 1, tools=tools, tool_choice=choice)
    assert result.tool_calls[0].name == "sub" and '"add"' in pipeline.detokenize(result.prompt_token_ids)
    assert chat(pipeline, "No.", tools=tools, tool_choice=choice).text == "No."


def test_mistral_ids_are_nine_letters_or_digits(pipeline_with):
    pipeline = pipeline_with(tools="mistral", special=("[TOOL_CALLS]", "[ARGS]"))
    result = both_ways(pipeline, '[TOOL_CALLS]add[ARGS]{"a": 1}', tools=ADD)
    assert re.fullmatch("[a-zA-Z0-9]{9}", result.tool_calls[0].id)


def test_gpt_oss_runs_through_the_end_of_a_message_and_stops_at_a_call(pipeline_with):
    template = TEMPLATE + "{# <|channel|><|message|> #}{{ tools | length if tools }}"
    pipeline = pipeline_with(template=template, special=(*HARMONY_TOKENS, *HARMONY_STOPS))
    script = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>"
    result = chat(pipeline, script + 'commentary to=functions.add<|message|>{"a": 1}<|call|>x', tools=ADD)
    assert (result.reasoning, result.text, calls_of(result)) == ("a", "", [("add", {"a": 1})])
    assert result.matched_stop == pipeline.tokenize("<|call|>")[0]
    assert chat(pipeline, script + "final<|message|>b<|return|>x").text == "b"


def test_no_part_of_a_stop_string_is_streamed(pipeline_with):
    deltas = stream(pipeline_with(), "a ST b STOP c", stop="STOP")
    assert "".join(delta.text for delta in deltas) == "a ST b "
    assert (deltas[-1].finish_reason, deltas[-1].matched_stop) == ("stop", "STOP")


def test_stop_strings_are_sought_in_reasoning_too(thinker):
    result = both_ways(thinker, "<think>a STOP</think>b", stop=["STOP"])
    assert (result.reasoning, result.text, result.matched_stop) == ("a", "", "STOP")


@pytest.mark.parametrize("tail", ["STO", "<tool_c", " \n"])
def test_held_back_text_is_delivered_at_the_token_limit(pipeline_with, tail):
    result = both_ways(pipeline_with(), "a" + tail, "length", stop="STOP", tools=ADD)
    assert (result.text, result.finish_reason, result.matched_stop) == ("a" + tail, "length", None)


def test_a_character_is_streamed_only_when_whole(pipeline_with):
    pipeline = pipeline_with()
    assert [delta.text for delta in stream(pipeline, "é🌍")] == ["é", "🌍", ""]
    assert stream(pipeline, "a🌍".encode()[:3], "length")[-1].text == "\ufffd"


def test_null_means_absent(pipeline_with):
    names = "response_format tools tool_choice stop n logprobs top_logprobs regex separate_reasoning thinking_budget"
    assert chat(pipeline_with(), "ok", **dict.fromkeys(names.split()), unknown_field=1).text == "ok"


def test_logprobs_have_an_entry_for_every_token_with_its_bytes(thinker):
    result = chat(thinker, "<think>é</think>b", logprobs=True, top_logprobs=2)
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    assert b"".join(entry.raw for entry in result.logprobs).decode() == "<think>é</think>b<|end|>"
    assert "bytes:\\xc3" in [entry.token for entry in result.logprobs]
    assert {tuple(other.logprob for other in entry.top) for entry in result.logprobs} == {(-0.5, -1.5)}


def test_a_prefix_is_continued_with_one_bos_and_no_end_of_turn(thinker):
    messages = [*HELLO, {"role": "assistant", "content": "<think>So"}]
    result = chat(thinker, " far</think>b", messages=messages, continue_final_message=True)
    assert (result.reasoning, result.text) == (" far", "b")
    assert thinker.detokenize(result.prompt_token_ids).endswith("Hello<|end|><|turn|>assistant\n<think>So")
    assert result.prompt_token_ids.count(BOS) == 1
    assert thinker.render(chat_request(messages=messages)).endswith("So<|end|><|turn|>assistant\n")


def test_a_template_without_tools_gets_them_and_past_calls_in_hermes_format(pipeline_with):
    pipeline = pipeline_with()
    called = chat(pipeline, CALL % 1 + CALL % 2, tools=ADD)
    answers = [{"role": "tool", "tool_call_id": call.id, "content": str(call.index)} for call in called.tool_calls]
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO, called.message, *answers]
    prompt = pipeline.render(chat_request(messages=messages, tools=ADD))
    assert (
        prompt.startswith("<|bos|><|turn|>system\nBe brief.\n\n")
        and json.dumps(ADD[0]).replace(', "strict": null', "") in prompt
    )
    assert f"assistant\n{CALL % 1}\n{CALL % 2}<|end|>" in prompt
    assert "user\n<tool_response>\n0\n</tool_response>\n<tool_response>\n1\n</tool_response><|end|>" in prompt


def test_tools_go_to_the_user_where_the_template_takes_no_system_message(pipeline_with):
    pipeline = pipeline_with(template="{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE)
    assert re.search(r"(?s)user\n.*<tools>.*\n\nHello<", pipeline.render(chat_request(tools=ADD)))


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": []}, "messages", "empty"),
        ({"messages": "hi"}, "messages", "a list"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages", "'robot'"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages", "tool_call_id"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", "function"),
        (user(None), "messages", "content must be a string"),
        (user("\ud800"), "messages", "surrogate"),
        (user([{"type": "input_audio"}]), "messages", "input_audio"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages", "only text"),
        (user("a" * 5000), "messages", "context of 4096"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_completion_tokens": 1.5}, "max_completion_tokens", "an integer"),
        ({"top_logprobs": 1}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "0 to 20"),
        ({"logprobs": 1}, "logprobs", "true or false"),
        ({"n": 129}, "n", "128"),
        ({"stop": [str(number) for number in range(65)]}, "stop", "64"),
        ({"stop": "a" * 1025}, "stop", "1,?024"),
        ({"no_stop_trim": True, "include_stop_str_in_output": False}, "no_stop_trim", "differ"),
        ({"stream_reasoning": "no"}, "stream_reasoning", "true or false"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "may not replace"),
        ({"chat_template_kwargs": {"f": open}}, "chat_template_kwargs", "JSON values"),
        ({"chat_template_kwargs": nested(130)}, "chat_template_kwargs", "128 levels"),
        ({"thinking_budget": 1}, "thinking_budget", "reasoning parser"),
        ({"thinking_budget": -1}, "thinking_budget", "0 or more"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [tool("a b")]}, "tools", "without spaces"),
        ({"tools": ADD * 2}, "tools", "twice"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": ADD, "tool_choice": "any"}, "tool_choice", "'any'"),
        ({"tools": ADD, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", "not in tools"),
        ({"tools": ADD, "tool_choice": "required", "regex": "a"}, "regex", "tool_choice"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "regex", "only one"),
        ({"regex": "a" * (256 * 1024 + 1)}, "regex", "256 KiB"),
        ({"response_format": {"type": "yaml"}}, "response_format", "'yaml'"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_it_reaches_the_engine(pipeline_with, body, param, words):
    pipeline = pipeline_with()
    with pytest.raises(InvalidRequest, match=words) as caught:
        chat(pipeline, **body)
    assert (caught.value.param, pipeline.engine.requests) == (param, [])


def test_an_unknown_parser_is_refused_with_the_known_ones(pipeline_with):
    with pytest.raises(InvalidOption, match=r"'qwen9'.*deepseek-r1"):
        pipeline_with(reasoning="qwen9")


def test_parsers_can_be_turned_off(pipeline_with):
    pipeline = pipeline_with(template=THINKING_TEMPLATE, reasoning="none", tools="none")
    assert chat(pipeline, THOUGHT + CALL % 1, tools=ADD).text == THOUGHT + CALL % 1
    with pytest.raises(InvalidRequest, match="--tool-call-parser"):
        chat(pipeline, tools=ADD, tool_choice="required")
