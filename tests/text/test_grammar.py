"""The fake engine follows its script where the masks allow, so a text is accepted if it comes out unchanged."""

import json
import re
from contextlib import nullcontext
from enum import Enum
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLParserLimits

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.grammar import compiler
from jaxinfer.text.parsing.calls import write_calls
from jaxinfer.text.parsing.formats import HARMONY_STOPS, HARMONY_TOKENS, REASONING_FORMATS, TOOL_FORMATS
from tests.text.asking import calls_of, chat, chat_request, complete, tool
from tests.text.tiny_tokenizer import MARKERS, THINKING_TEMPLATE

NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
POINT = {"type": "object", "properties": {"x": NUMBER}, "required": ["x"], "additionalProperties": False}
ANY = {"type": "any_text"}


def accepts(pipeline, text, **body):
    tokens = [*pipeline.tokenize(text), min(pipeline.model.end_ids)]
    return chat(pipeline, tokens, max_tokens=len(tokens), **body).token_ids == tokens


def structure(kind, **keys):
    return {"response_format": {"type": "structural_tag", "format": {"type": kind, **keys}}}


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content=None, end="</f>"):
    return {"begin": begin, "content": content or {"type": "json_schema", "json_schema": POINT}, "end": end}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


LEGACY = {
    "type": "structural_tag",
    "structures": [{"begin": "<f=a>", "schema": POINT, "end": "</f>"}],
    "triggers": ["<f="],
}
A, B = '<f=a>{"x": 1}</f>', '<f=b>{"x": 2}</f>'
TAGS = [tag("<f=a>"), tag("<f=b>")]
XML_SCHEMA = {
    "properties": {"s": {"type": "string", "maxLength": 3}, "e": {"type": "string", "enum": ["p"]}, "n": NUMBER},
    "required": ["s"],
}

# request, accepted texts, refused texts
LANGUAGES = [
    ({"response_format": {"type": "text"}}, ["anything"], []),
    ({"json_schema": {"type": "number", "exclusiveMinimum": 39, "maximum": 39.5}}, ["39.01", "39.5"], ["39", "39.0"]),
    ({"json_schema": {"items": {"minimum": -0.5, "exclusiveMaximum": 0}}}, ["[-0.25]"], ["[-0]", "[0]"]),
    (
        {"response_format": {"type": "json_object"}},
        ["{}", '{\n    "a": [1, "é"]\n}'],
        ["[]", "{", "{} ", "{" + " " * 40 + "}"],
    ),
    ({"json_schema": json.dumps(POINT)}, ['{"x": 7}'], ['{"x": 100}', "{}"]),
    ({"json_schema": {"type": "string", "x-guidance": {"lenient": True}}}, ['"a"'], ['"<|turn|>"']),
    (
        {"response_format": Home},
        ['{"pet": {"kind": "cat", "lives": 9}}', '{"pet":{"kind":"dog","friend":{"kind":"dog","friend":null}}}'],
        ['{"pet": {"kind": "cat", "lives": 0}}', '{"pet": {"kind": "cow"}}'],
    ),
    ({"regex": r"^\d+/[a-c]*c$"}, ["12/acc"], ["12/a", "x12/c", "1/cd", ""]),
    ({"regex": ""}, [""], ["a"]),
    ({"ebnf": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "ss"], ["cat", "s"]),
    ({"grammar": 'root ::= "(" root* ")" | "\\u00e9\\x41" [\\u0030-\\u0039]'}, ["(()(éA5))"], ["(()", "eA5"]),
    ({"response_format": LEGACY}, ["", "a < b", f"x{A} y {A}z"], ["<f=b>", '<f=a>{"x": 1}', "x<f=", '<f=a>{"y"']),
    ({"response_format": LEGACY | {"at_least_one": True}}, [A, f"x{A}y"], ["", "x"]),
    (structure("triggered_tags", triggers=["<f="], tags=TAGS, stop_after_first=True), ["x", f"x{B}"], [f"{A}x", A + B]),
    (structure("tags_with_separator", tags=TAGS, separator=", "), ["", f"{B}, {A}"], [A + B, f"x{A}", f"{A}, "]),
    (
        structure("tags_with_separator", tags=TAGS, separator="", at_least_one=True, stop_after_first=True),
        [A],
        ["", A + B],
    ),
    (structure("or", elements=[const("a"), {"type": "regex", "pattern": "b+"}]), ["a", "bb"], ["ab"]),
    (structure("tag", **tag("<f>", ANY)), ["<f></f>", "<f>a\n</b></f>"], ["<f>a", "<f></f></f>"]),
    (structure("tag", **tag("<f>", {"type": "regex", "pattern": ".+"})), ["<f>a</f>"], ["<f></f>"]),
    (structure("tag", **tag("<f>", {"type": "grammar", "grammar": "root ::= [0-9]+"})), ["<f>12</f>"], ["<f>a</f>"]),
    (structure("tag", **tag("<|turn|>", const("a"))), ["<|turn|>a</f>"], ["<|bos|>a</f>"]),
    (
        structure("tag", **tag("[", {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS}, "]")),
        ["[]", f"[x{A}y]"],
        [f"[{A}", "[<f=]", "[]x"],
    ),
    (
        structure("sequence", elements=[{"type": "tag", **tag("<t>", ANY, "</t>")}, const("="), ANY]),
        ["<t>a</t>=", "<t></t>=b</t>"],
        ["<t>a</t>b</t>=", "="],
    ),
    (
        structure("tag", **tag("<f>", {"type": "qwen_xml_parameter", "json_schema": XML_SCHEMA}, "\n</f>")),
        [
            "<f>\n<parameter=s>\na\nb\n</parameter>\n</f>",
            "<f><parameter=s>\n\n</parameter><parameter=n>\n7\n</parameter></f>",
        ],
        [
            "<f>\n</f>",
            "<f><parameter=s>\nabcd\n</parameter></f>",
            "<f><parameter=s>\n\n</parameter><parameter=e>\nq\n</parameter></f>",
        ],
    ),
]


@pytest.mark.parametrize(("body", "good", "bad"), LANGUAGES)
def test_a_constraint_accepts_its_language_and_no_more(pipeline_with, body, good, bad):
    pipeline = pipeline_with()
    assert [text for text in good + bad if accepts(pipeline, text, **body)] == good


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"$ref": "#"}}, "matches nothing"),
        ({"json_schema": {"maximum": float("inf")}}, "not finite"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": 3}, "an object"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "needs a JSON schema"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "("}, "unclosed"),
        ({"ebnf": 'rule ::= "a"'}, "root"),
        ({"ebnf": "root ::= " + "(" * 5000}, "not a valid grammar"),
        ({"response_format": LEGACY | {"triggers": ["<", "<f"]}}, "exactly one trigger"),
        (structure("repeat"), "'repeat'"),
        (structure("any_text", excludes=["a"]), "'excludes'"),
        (structure("sequence", elements=[ANY, {"type": "regex", "pattern": "a"}]), "no end"),
        ({"tools": [tool("f", strict=True, a={"type": "array", "uniqueItems": True})]}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_one_line_and_harms_no_other_request(pipeline_with, body, words):
    pipeline = pipeline_with()
    with pytest.raises(InvalidRequest, match=words) as caught:
        chat(pipeline, **body)
    assert caught.value.param == next(iter(body)) and "\n" not in str(caught.value)
    assert chat(pipeline, regex="ok").text == "ok"


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


ZOD_LIKE_EMAIL = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)([a-z(.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$"}
DECIMAL_TEXT = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "unenforced"),
    [
        (schema_of(Path), '"/a"', "1", ("format",)),
        (schema_of(pydantic.SecretStr), '"a"', "[]", ("format",)),
        (schema_of(set[str]), '["a"]', "[1]", ("uniqueItems",)),
        (schema_of(dict[Colour, int]), '{"blue": 1}', '{"green": 1}', ()),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": NUMBER},
            '{"a": 1}',
            '{"a": ""}',
            (),
        ),
        ({"type": "object", "propertyNames": {"pattern": "^a+$"}}, '{"aa": 1}', '{"b": 1}', ()),
        ({"type": "object", "propertyNames": {"minLength": 2}}, '{"aa": 1}', "[]", ("propertyNames",)),
        (ZOD_LIKE_EMAIL, '"a.b@c.de"', '"a.b"', ("pattern",)),
        (DECIMAL_TEXT, '"-1.50"', '"one"', ("pattern",)),
        ({"oneOf": [{"minimum": 1, "type": "integer"}, NUMBER]}, "100", '"a"', ("oneOf",)),
        ({"properties": {"not": NUMBER, "format": {"const": {"if": 1}}}}, '{"format": {"if": 1}}', '{"not": ""}', ()),
    ],
)
def test_a_schema_is_enforced_as_far_as_it_can_be_and_the_rest_is_named_or_refused(
    pipeline_with, schema, good, bad, unenforced
):
    pipeline = pipeline_with()
    assert accepts(pipeline, good, json_schema=schema) and not accepts(pipeline, bad, json_schema=schema)
    assert pipeline.builder.chat(chat_request(json_schema=schema))[0].unenforced == unenforced
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    with pytest.raises(InvalidRequest, match="cannot be enforced") if unenforced else nullcontext():
        assert accepts(pipeline, good, response_format=strict)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "Oslo", "Oslo"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"enum": ["no", "3.10"]}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"enum": ["no", "3.10"]}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"const": "all"}, NUMBER]}, "7", 7),
    ],
)
def test_a_strict_function_takes_a_bare_string_where_other_types_would_fit_too(pipeline_with, schema, text, value):
    script = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    pipeline, tools = pipeline_with(tools="qwen3-coder"), [tool("f", True, a=schema)]
    assert accepts(pipeline, script, tools=tools)
    assert calls_of(chat(pipeline, script, tools=tools)) == [("f", {"a": value})]


def test_a_grammar_that_outgrows_its_limits_midway_fails_alone(pipeline_with, monkeypatch):
    monkeypatch.setattr(compiler, "LLParserLimits", lambda **options: LLParserLimits(max_items_in_row=40, **options))
    pipeline = pipeline_with("a" * 200)
    doomed, healthy = (
        pipeline.chat(chat_request(**body)) for body in ({"ebnf": 'root ::= root root | "a"'}, {"regex": "a+"})
    )
    with pytest.raises(InvalidRequest, match="ebnf cannot be enforced"):
        doomed.results()
    assert healthy.results()[0].text == "a" * 200


def test_ids_that_pad_the_vocabulary_are_never_allowed(pipeline_with):
    assert complete(pipeline_with(engine={"vocab_size": 333}), [300], regex=".").token_ids[0] < 256


def test_end_tokens_that_are_ignored_do_not_derail_the_grammar(pipeline_with):
    assert complete(pipeline_with(), "a<|end|>a", regex="a+", ignore_eos=True, max_tokens=3).text == "aa"


def tokens_of(name, markers):
    """The tiny tokenizer's usual end token only ends a message of gpt-oss's."""
    return (
        {"special": [*markers, *HARMONY_STOPS], "eos": HARMONY_STOPS[0]} if name == "gpt-oss" else {"special": markers}
    )


def reasoner(pipeline_with, name, special):
    return pipeline_with(reasoning=name, **tokens_of(name, REASONING_FORMATS[name].markers if special else ()))


def thinking(name, thought, answer):
    format = REASONING_FORMATS[name]
    before = (
        "<|start|>assistant<|channel|>final<|message|>" if name == "gpt-oss" else "\n\n" + "".join(format.wrapper[:1])
    )
    return format.starts[0] + thought + format.ends[0] + before + answer


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_a_constraint_leaves_the_reasoning_free_and_binds_the_answer(pipeline_with, name, special):
    pipeline = reasoner(pipeline_with, name, special)
    result = chat(pipeline, thinking(name, "Not {JSON} </ é", '{"x": 5}'), json_schema=POINT)
    assert (result.reasoning, result.text, result.finish_reason) == ("Not {JSON} </ é", '{"x": 5}', "stop")
    assert re.fullmatch("[ab]{3}", chat(pipeline, thinking(name, "Hm", "wrong"), regex="[ab]{3}").text)


def test_an_undecided_model_may_start_to_reason_or_to_answer_and_nothing_else(pipeline_with):
    pipeline = pipeline_with(template=THINKING_TEMPLATE)
    texts = ["<think>a</think><t>", "<t>", "a", "<think>a", "<think>a</think>", "<th>", " <think></think><t>"]
    assert [accepts(pipeline, text, regex="<t>") for text in texts] == [True, True] + [False] * 5


def test_a_token_cannot_run_past_the_end_marker_into_the_answer(pipeline_with):
    pipeline = pipeline_with(template=THINKING_TEMPLATE, added=[">x", ">\n"])
    assert accepts(pipeline, "<think></think>\nb", regex="b") and not accepts(pipeline, "<think></think>xb", regex="b")


def test_a_structural_tag_describes_the_reasoning_too(pipeline_with):
    pipeline = pipeline_with(template=THINKING_TEMPLATE, special=MARKERS)
    result = chat(pipeline, "<think>free</think>b", **structure("const_string", value="<think>a</think>b"))
    assert (result.reasoning, result.text) == ("a", "b")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("body", [{}, {"regex": "b+"}])
@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_the_end_marker_is_forced_when_the_budget_is_spent(pipeline_with, name, body, special):
    pipeline, format = reasoner(pipeline_with, name, special), REASONING_FORMATS[name]
    budget = len(pipeline.tokenize(format.starts[0])) + 3
    script = thinking(name, "aaa", "bb").replace(
        format.ends[0] + format.bridge, "a" * len(pipeline.tokenize(format.ends[0] + format.bridge)), 1
    )
    script = script.replace("\n\n", "").replace("<response>", "")
    result = chat(pipeline, script, thinking_budget=budget, **body)
    assert (result.reasoning, result.text) == ("aaa", "bb")


@pytest.mark.parametrize(
    ("script", "budget", "reasoning", "text"),
    [("aaaaaaaab", 0, None, "b"), ("a</think>b", 4, "a", "b"), ("a</think>b</think>", 50, "a", "b</think>")],
)
def test_a_budget_of_nothing_or_one_that_ends_within_the_marker_or_is_not_reached(
    pipeline_with, script, budget, reasoning, text
):
    result = chat(pipeline_with(reasoning="deepseek-r1"), script, thinking_budget=budget)
    assert (result.reasoning, result.text) == (reasoning, text)


def test_a_budget_that_ends_within_a_character_still_leads_to_a_valid_answer(pipeline_with):
    result = chat(pipeline_with(reasoning="deepseek-r1"), "🌍", thinking_budget=2, regex="b")
    assert (result.reasoning, result.text) == ("\ufffd", "b")


def tool_user(pipeline_with, name, special):
    markers = [*HARMONY_TOKENS] if name == "gpt-oss" else TOOL_FORMATS[name].syntaxes[0].markers
    return pipeline_with(tools=name, **tokens_of(name, markers if special else ()))


def functions(strict=None):
    return [
        tool("go", strict, n=NUMBER, way={"type": "string", "enum": ["up", "down"]}),
        tool("good", strict, ok={"type": "boolean"}),
    ]


GO, GOOD, WRONG = ("go", {"n": 3, "way": "up"}), ("good", {"ok": True}), ("go", {"n": 3, "way": "left"})


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_required_call_is_made_whatever_the_model_wants(pipeline_with, name, special):
    pipeline, tools = tool_user(pipeline_with, name, special), functions()
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for seed in range(8):
        choice = {"type": "function", "function": {"name": "good"}} if seed % 2 else "required"
        result = chat(pipeline, "No, thank you.", tools=tools, tool_choice=choice, seed=seed, max_tokens=4000)
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        assert not seed % 2 or [call.name for call in result.tool_calls] == ["good"]
        for called, arguments in calls_of(result):
            jsonschema.validate(arguments, schemas[called])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_valid_calls_pass_the_grammar_untouched_and_others_do_not(pipeline_with, name, special):
    pipeline, syntax = tool_user(pipeline_with, name, special), TOOL_FORMATS[name].syntaxes[0]
    one, two, wrong = (write_calls(syntax, calls) for calls in ([GO], [GO, GOOD], [WRONG]))
    for body in ({"tools": functions(), "tool_choice": "required"}, {"tools": functions(strict=True)}):
        assert accepts(pipeline, one, **body) and not accepts(pipeline, wrong, **body)
        assert accepts(pipeline, two, **body) == (name != "gpt-oss")
        assert (
            accepts(pipeline, f"Text. {one}", **body)
            == accepts(pipeline, "[1] {}", **body)
            == ("tool_choice" not in body)
        )
        if syntax.bare:
            assert accepts(pipeline, two.removeprefix(syntax.markers[0]), **body)
            assert not accepts(pipeline, wrong.removeprefix(syntax.markers[0]), **body)
    assert not accepts(pipeline, two, tools=functions(), tool_choice="required", parallel_tool_calls=False)
    assert accepts(pipeline, wrong, tools=functions())


def test_arguments_may_come_before_the_name_that_they_fit(pipeline_with):
    pipeline, body = pipeline_with(tools="granite"), {"tools": functions(), "tool_choice": "required"}
    texts = ['<|tool_call|>[{"arguments": {"ok": true}, "name": "%s"}]' % name for name in ("good", "go")]  # noqa: UP031
    assert [accepts(pipeline, text, **body) for text in texts] == [True, False]


def test_a_call_drafted_while_reasoning_is_not_constrained(pipeline_with):
    pipeline, syntax = pipeline_with(template=THINKING_TEMPLATE, added=MARKERS), TOOL_FORMATS["hermes"].syntaxes[0]
    result = chat(pipeline, f"<think><tool_call>draft</think>{write_calls(syntax, [GO])}", tools=functions(strict=True))
    assert (result.reasoning, calls_of(result)) == ("<tool_call>draft", [GO])


def test_a_required_function_that_is_not_strict_may_have_a_schema_that_cannot_be_enforced(pipeline_with):
    tools = [tool("f", a={"type": "array", "uniqueItems": True})]
    script = '<tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>'
    assert calls_of(chat(pipeline_with(), script, tools=tools, tool_choice="required")) == [("f", {"a": [1]})]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_with_tools_and_a_schema_the_answer_is_either_calls_or_valid(pipeline_with, name, special):
    pipeline, syntax = tool_user(pipeline_with, name, special), TOOL_FORMATS[name].syntaxes[0]
    body = {"tools": functions(strict=True), "json_schema": POINT}
    assert calls_of(chat(pipeline, write_calls(syntax, [GO]), **body)) == [GO]
    header = "<|channel|>final<|message|>" if pipeline.model.reasoning_format else ""  # gpt-oss's, known by its tokens
    assert chat(pipeline, header + '{"x": 5}', **body).text == '{"x": 5}'
    assert not accepts(pipeline, write_calls(syntax, [WRONG]), **body) and not accepts(pipeline, "Text", **body)


@pytest.mark.parametrize(
    ("name", "spelling", "is_call"),
    [
        ("llama3", '{"type": "function", "name": "good", "parameters": ARGS}', True),
        ("granite", '    [  {"name"  :  "good", "arguments": ARGS}]', True),
        ("llama3", '{"id": 1, "name": "good", "parameters": ARGS}', False),
        ("llama3", '{"name": "other", "name": "good", "parameters": ARGS}', False),
        ("llama3", '\xa0{"name": "good", "parameters": ARGS}', False),
        ("gpt-oss", "<|channel|>commentary to=good<|message|>ARGS", False),
    ],
)
def test_no_spelling_of_a_call_escapes_a_strict_schema(pipeline_with, name, spelling, is_call):
    pipeline, tools = tool_user(pipeline_with, name, False), functions(strict=True)
    right, wrong = (chat(pipeline, spelling.replace("ARGS", x), tools=tools) for x in ('{"ok": true}', '{"no": 1}'))
    assert calls_of(right) == [GOOD] * is_call
    assert all(list(arguments) == ["ok"] for _, arguments in calls_of(wrong))


def test_a_long_chain_of_references_does_not_overflow_the_stack(pipeline_with):
    chain = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {"const": 1}}
    assert chat(pipeline_with(), "2", json_schema={"$ref": "#/$defs/0", "$defs": chain}).text == "1"


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_second_call_is_as_strict_as_the_first(pipeline_with, name):
    pipeline, syntax = tool_user(pipeline_with, name, False), TOOL_FORMATS[name].syntaxes[0]
    text = write_calls(syntax, [GOOD, WRONG])
    for script in {text, text.removeprefix(syntax.markers[0] * syntax.bare)}:
        calls = calls_of(chat(pipeline, script, tools=functions(strict=True)))
        assert calls[0] == GOOD and WRONG not in calls


def test_a_call_spelled_inside_a_constrained_answer_stays_text(pipeline_with):
    pipeline, text = pipeline_with(tools="qwen3-coder"), '{"a": "<tool_call><function=good></function></tool_call>"}'
    result = chat(pipeline, text, tools=functions(strict=True), response_format={"type": "json_object"})
    assert (result.text, calls_of(result)) == (text, [])
    with pytest.raises(InvalidRequest, match="strict tools"):
        chat(pipeline, tools=functions(strict=True), regex=".*")
