import itertools
import json
import random
import sys
from dataclasses import replace

import pytest

from jaxinfer.text.events import Reasoning, Text, merge
from jaxinfer.text.parsing.calls import Tools, write_calls
from jaxinfer.text.parsing.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxinfer.text.parsing.harmony import reply_parser
from jaxinfer.text.parsing.markers import Markers, StopFinder
from jaxinfer.text.parsing.reply import Parsing

SCHEMAS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}, "g": {}}
F, G = ("f", {"s": "a}"}), ("g", {})
F_JSON, G_JSON = '{"name": "f", "arguments": {"s": "a}"}}', '{"name": "g"}'
HERMES_F, HERMES_G = f"<tool_call>\n{F_JSON}\n</tool_call>", f"<tool_call>{G_JSON}</tool_call>"
CALLS, BEGIN, SEP, END, CALLS_END = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"


def xml(name, **parameters):
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>"


# reasoning format, the end of the prompt, output, reasoning, content
REASONING = [
    ("qwen3", "", "<think>\na\n</think>\n\nb\n", "a", "b\n"),
    ("qwen3", "", " \n<think>a b\n\nc</think>b", "a b\n\nc", "b"),
    ("qwen3", "", "  plain <think>a</think>b ", "", "  plain <think>a</think>b "),
    ("qwen3", "", "<think>a<think></think>b<think>c</think>", "a<think>", "b<think>c</think>"),
    ("qwen3", "", "<think>\nnever closed </thi", "never closed </thi", ""),
    ("qwen3", "", "<thin", "", "<thin"),
    ("qwen3", "", "a</think>b", "", "a</think>b"),
    ("qwen3", "<think>\n\n</think>\n\n", '\n{"a": 1}</think>', "", '{"a": 1}</think>'),
    ("qwen3", "<think>\nSo", " far\n</think> b", " far", "b"),
    ("qwen3", "<think>a</think>It", " is", "", " is"),
    ("glm45", "<think>", "a</think>b", "a", "b"),
    ("deepseek-r1", "", "a\n</think>\nb", "a", "b"),
    ("deepseek-r1", "", "<think>\na</think>b", "a", "b"),
    ("deepseek-r1", "<think>\n", "all thought", "all thought", ""),
    ("deepseek-r1", "</think>", "b", "", "b"),
    ("deepseek-v3", "<think>", "a</think>b", "a", "b"),
    ("deepseek-v3", "", "b", "", "b"),
    ("granite", "", "Here is my thought process:\na\nHere is my response:\nb", "a", "b"),
    ("granite", "", "Here's my thought process: Here a Here's my response: b", "Here a", "b"),
    ("granite", "", "Here is my cat", "", "Here is my cat"),
    ("granite-3.3", "", "<think>a</think>\n<response>b</response>\n", "a", "b"),
    ("granite-3.3", "", "<think>a</think><response>b </response> c</response>", "a", "b </response> c"),
    ("mistral", "", "[THINK]a[/THINK]b[THINK]", "a", "b[THINK]"),
    ("kimi", "", "◁think▷a◁/think▷b", "a", "b"),
    ("gemma4", "", "<|channel>thought\na<channel|>b", "a", "b"),
    ("gemma4", "<|channel>thought\n<channel|>", "b", "", "b"),
    ("gpt-oss", "<|start|>assistant", f"{ANALYSIS} a\n{NEXT}{FINAL}\nb\n", "a", "b\n"),
    ("gpt-oss", "", f"{ANALYSIS}a{NEXT}<|channel|>commentary<|message|>b{NEXT}{FINAL}c", "a", "b\nc"),
    ("gpt-oss", "", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|chan", "a\nb", ""),
    ("gpt-oss", f"<|start|>assistant{FINAL}It", " is", "", " is"),
    ("gpt-oss", f"<|start|>assistant{ANALYSIS}", f"a{NEXT}{FINAL}b", "a", "b"),
    ("gpt-oss", "", "no header", "", "no header"),
]

# tool format, output, content (None: all of the output), calls
TOOL_CALLS = [
    ("hermes", f"{HERMES_F}\n{HERMES_G}", "", [F, G]),
    ("qwen", f"Before. \n{HERMES_F}\n After.\n", "Before.\nAfter.\n", [F]),
    (
        "hermes",
        '<tool_call>{"arguments": {"s": "\\"</tool_call>"}, "name": "f"}</tool_call>',
        "",
        [("f", {"s": '"</tool_call>'})],
    ),
    ("hermes", '<tool_call>{"name": "other", "arguments": "{\\"n\\": 1}"}</tool_call>', "", [("other", {"n": 1})]),
    ("hermes", f'a <tool_call>{{"name": oops {HERMES_G}', 'a <tool_call>{"name": oops', [G]),
    ("hermes", f"{HERMES_G}\n{HERMES_F[:-3]}", HERMES_F[:-3], [G]),
    ("hermes", '<tool_call>{"name": 3}</tool_call>', None, []),
    ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None, []),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1e999}}</tool_call>', None, []),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "\\ud800"}}</tool_call>', "", [("f", {"s": "\ud800"})]),
    ("hermes", f"{F_JSON} a < b <tool_cal", None, []),
    ("llama3", '<|python_tag|>{"name": "f", "parameters": {"s": "a}"}}', "", [F]),
    ("llama3", f" {F_JSON}; {G_JSON} done", "done", [F, G]),
    ("llama3", ' {"name": "Ada", "parameters": {}}', None, []),
    ("llama3", f"Try {F_JSON}", None, []),
    ("llama3", "<|python_tag|>print(1)", None, []),
    ("mistral", f"[TOOL_CALLS] [{F_JSON}, {G_JSON}]", "", [F, G]),
    ("mistral", f"Sure [TOOL_CALLS][{F_JSON}] ok", "Sure\nok", [F]),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"s": "a}"}[TOOL_CALLS]g[ARGS]{}', "", [F, G]),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "a', None, []),
    ("mistral", "[TOOL_CALLS]f[ARGS]", None, []),
    ("granite", f'<|tool_call|>[{{"arguments": {{"s": "a}}"}}, "name": "f"}}, {G_JSON}]', "", [F, G]),
    ("granite", f"<tool_call>[{F_JSON}]", "", [F]),
    ("granite", f"\n[{F_JSON}]\n", "", [F]),
    ("granite", f'<|tool_call|>[{F_JSON}, {{"na', '{"na', [F]),
    ("granite", f"<|tool_call|>[{F_JSON}", None, []),
    ("granite", '[{"name": "Ada"}] [1](link)', None, []),
    (
        "deepseek-v3",
        f'a{CALLS}{BEGIN}function{SEP}f\n```json\n{{"s": "a}}"}}\n```{END}\n'
        f"{BEGIN}function{SEP}g\n```json\n{{}}\n```{END}{CALLS_END}",
        "a",
        [F, G],
    ),
    ("deepseek-v31", f'{CALLS}{BEGIN}f{SEP}{{"s": "a}}"}}{END}{BEGIN}g{SEP}{END}{CALLS_END}b', "b", [F, G]),
    ("deepseek-v31", f"{CALLS}{BEGIN}g{SEP}{{}}", None, []),
    ("qwen3-coder", f"{xml('f', s='a}')}\n{xml('g')}", "", [F, G]),
    ("qwen3-coder", xml("f", s="\n12\n", n=12), "", [("f", {"s": "\n12\n", "n": 12})]),
    (
        "qwen3-coder",
        xml("g", a=True, b=None, c=[1], d="x y"),
        "",
        [("g", {"a": True, "b": None, "c": [1], "d": "x y"})],
    ),
    ("qwen3-coder", xml("f", s="a")[:-20], None, []),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a\tb\nc"}}</tool_call>', "", [("f", {"s": "a\tb\nc"})]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1 2}}</tool_call>', None, []),
    ("llama3", '{"name": [], "parameters": {}}', None, []),
    ("qwen3-coder", xml("g", a="['x', None]", b="{1, 2}"), "", [("g", {"a": ["x", None], "b": "{1, 2}"})]),
    ("lfm2", "<|tool_call_start|>[f(s='a}'), g()]<|tool_call_end|>b", "b", [F, G]),
    (
        "lfm2",
        r"""<|tool_call_start|>[g(a='it's', b="\n\"\ud83c\udf0d", c=[True, {'d': -1.5}],)]<|tool_call_end|>""",
        "",
        [("g", {"a": "it's", "b": '\n"🌍', "c": [True, {"d": -1.5}]})],
    ),
    ("lfm2", "<|tool_call_start|>[f(s='a", None, []),
    ("olmo3", 'a<function_calls>f(s="a}")\ng()</function_calls>', "a", [F, G]),
    (
        "olmo3",
        '<function_calls>g(a=null, b={"c": [true]})</function_calls>',
        "",
        [("g", {"a": None, "b": {"c": [True]}})],
    ),
    ("llama4", '{"name": "f", "parameters": {"s": "a}"}}\n' + G_JSON, "", [F, G]),
    ("llama4", f"<|python_start|><|python_end|>{F_JSON}{G_JSON}", "", [F, G]),
    ("llama4", '[f(s="a}"), g()]', "", [F, G]),
    ("llama4", "[see(this)] or [1, 2]", None, []),
    ("gpt-oss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "a}"}', "", [F]),
    (
        "gpt-oss",
        ' to=functions.f<|channel|>commentary json<|message|>{"s": "<|end|>"}<|call|>',
        "",
        [("f", {"s": "<|end|>"})],
    ),
    ("gpt-oss", '<|channel|>commentary to=functions.f<|message|>{"s": ', None, []),
]


def parse(parsing, pieces, cut_short=False):
    parser = reply_parser(parsing)
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut_short)
    parser.output.settle()
    events = merge(parser.output.events)
    reasoning, content = ("".join(each.text for each in events if type(each) is kind) for kind in (Reasoning, Text))
    calls = [(call.name, json.loads(call.arguments)) for call in parser.output.calls]
    return reasoning, content, calls, parser.reasoned, [type(each) for each in events]


def parse_every_way(parsing, text, cut_short=False):
    whole = parse(parsing, [text], cut_short)
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(parsing, pieces, cut_short) == whole, pieces
    return whole[:3]


def with_tools(name, reasoning=None):
    reasoning = reasoning or (name if name == "gpt-oss" else None)
    return Parsing(REASONING_FORMATS.get(reasoning), Tools(TOOL_FORMATS[name], SCHEMAS))


def test_the_tables_above_cover_every_format():
    assert {row[0] for row in REASONING} == REASONING_FORMATS.keys()
    assert {row[0] for row in TOOL_CALLS} == TOOL_FORMATS.keys()


@pytest.mark.parametrize(("name", "turn", "text", "reasoning", "content"), REASONING)
def test_reasoning_is_split_off_wherever_the_text_is_cut(name, turn, text, reasoning, content):
    assert parse_every_way(Parsing(REASONING_FORMATS[name], turn=turn), text) == (reasoning, content, [])


@pytest.mark.parametrize(("name", "turn", "text"), [row[:3] for row in REASONING])
def test_unseparated_reasoning_is_left_exactly_as_written(name, turn, text):
    assert parse_every_way(Parsing(REASONING_FORMATS[name], turn=turn, separate=False), text) == ("", text, [])


@pytest.mark.parametrize(("name", "text", "content", "calls"), TOOL_CALLS)
def test_calls_are_found_wherever_the_text_is_cut(name, text, content, calls):
    assert parse_every_way(with_tools(name), text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_written_calls_are_read_back_and_a_cut_off_one_is_content(name):
    call = ("f", {"s": 'é "x"\n', "n": -3})
    for syntax in TOOL_FORMATS[name].syntaxes:
        text = write_calls(syntax, [call])
        assert parse(with_tools(name), [text])[1:3] == ("", [call])
        for cut in range(text.index("functions.") + 11 if name == "gpt-oss" else 0, text.index("-3") + 2):
            assert parse(with_tools(name), [text[:cut]], cut_short=True)[1:3] == (text[:cut], [])


@pytest.mark.parametrize("reasoning", ["qwen3", "glm45"])
def test_a_call_closes_the_block_only_if_nothing_else_does(reasoning):
    parsing = with_tools("hermes", reasoning)
    assert parse_every_way(parsing, f"<think>a\n{HERMES_F}") == ("a", "", [F])
    assert parse_every_way(parsing, f"<think>a {HERMES_F} no</think>{HERMES_G}") == (f"a {HERMES_F} no", "", [G])
    assert parse_every_way(parsing, f"<think>a {HERMES_F}", cut_short=True) == (f"a {HERMES_F}", "", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3", 3),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "3.5", "3.5"),
        ({"enum": ["3.10", "3.11"]}, "3.11", "3.11"),
        ({"enum": ["null", None]}, "null", "null"),
        ({"allOf": [{"$ref": "#/$defs/release"}]}, "3", "3"),
        ({"$ref": "#/properties/a"}, "3", 3),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"release": {"const": "3"}}}}
    parsing = Parsing(tools=Tools(TOOL_FORMATS["qwen3-coder"], schemas))
    assert parse(parsing, [xml("f", a=text)])[2] == [("f", {"a": value})]


def test_calls_are_not_sought_in_reasoning():
    parsing = with_tools("hermes", "deepseek-r1")
    assert parse_every_way(parsing, HERMES_F) == (HERMES_F, "", [])
    raw = parse_every_way(replace(parsing, separate=False), f"{HERMES_F}</think>{HERMES_G}")
    assert raw == ("", f"{HERMES_F}</think>", [G])


def test_deeply_nested_arguments_are_content():
    text = '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 20_000 + "]" * 20_000 + "}}</tool_call>"
    assert parse(with_tools("hermes"), [text])[1:3] == (text, [])


def test_mangled_output_never_raises_and_parses_alike_in_any_pieces():
    rng = random.Random(0)
    for _ in range(3000):
        (reasoning, turn, thought, *_), (tools, calls, *_) = rng.choice(REASONING), rng.choice(TOOL_CALLS)
        text = thought + calls
        for _ in range(rng.randrange(4)):
            place, donor = rng.randrange(len(text) + 1), rng.choice(TOOL_CALLS)[1]
            text = (
                text[:place]
                + donor[rng.randrange(len(donor)) :][: rng.randrange(20)]
                + text[place + rng.randrange(5) :]
            )
        parsing = replace(with_tools(tools, reasoning), turn=turn, separate=rng.random() < 0.7)
        cuts = [0, *sorted(rng.randrange(len(text) + 1) for _ in range(12)), len(text)]
        pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
        assert parse(parsing, pieces) == parse(parsing, [text]), pieces


@pytest.mark.parametrize(
    ("name", "head", "piece"),
    [
        ("hermes", "", " "),
        ("hermes", "<think>", "a "),
        ("hermes", "<think><tool_call>", "a"),
        ("hermes", '<tool_call>{"a": "', "\\n"),
        ("hermes", "", '<tool_call>{"a'),
        ("granite", "[", '{"name": "g"},'),
        ("qwen3-coder", "<tool_call><function=f><parameter=s>", "</par"),
        ("gpt-oss", "<|channel|>", "a"),
    ],
)
def test_work_grows_in_step_with_the_output(name, head, piece):
    def work(repeats):
        """Function calls, and the characters that wait to be read again."""
        parser, count = reply_parser(with_tools(name, None if name == "gpt-oss" else "qwen3")), 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            for text in [head, *[piece] * repeats]:
                parser.feed(text)
                count += len(parser.undecided_text)
            parser.finish(False)
        finally:
            sys.setprofile(None)
        return count

    assert work(800) < 4.2 * work(200)


def test_stop_strings_are_found_as_a_search_of_the_whole_text_finds_them():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab\0", k=rng.randint(1, longest)))

    for _ in range(3000):
        stops, pieces, unarmed = [word(5) for _ in range(3)], [word(3) for _ in range(8)], rng.randrange(4)
        finder, shown, found = StopFinder(Markers(stops), keep_match=False), "", None
        ignored = len("".join(pieces[:unarmed]))
        for count, piece in enumerate(pieces, 1):
            text = "".join(pieces[:count])
            places = [(place, stop) for stop in stops for place in range(len(text)) if text.startswith(stop, place)]
            matches = [(place, stop) for place, stop in places if count > unarmed and place + len(stop) > ignored]
            new, found = finder.feed(piece, armed=count > unarmed)
            shown += new
            if matches:
                assert (shown, found) == (text[: min(matches)[0]], min(matches)[1])
                break
            assert found is None
        else:
            assert shown + finder.flush() == text
