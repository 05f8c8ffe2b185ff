"""Tool calls as Lark, by the same steps that the parser reads."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxinfer.text.chat.tools import Function
from jaxinfer.text.checks import refuse
from jaxinfer.text.grammar.lark import ANY_TEXT, BLANKS, Lark, either
from jaxinfer.text.parsing.calls import GAP, bare_head, parameter_types, resolve
from jaxinfer.text.parsing.formats import CALL_ID, PARAMETER, PARAMETER_END, CallSyntax, Slot, ToolFormat

_NOT_RULES = {"type", "title", "description", "default", "examples", "$schema", "$defs", "definitions", "$ref"}


class Calls:
    def __init__(self, lark: Lark, format: ToolFormat, functions: Sequence[Function], parallel: bool) -> None:
        self._lark, self._format, self._functions = lark, format, functions
        self._parallel = parallel and not format.harmony  # there a call ends the turn

    def required(self, needs_marker: bool = False) -> str:
        """Calls and nothing else."""
        syntax = self._format.syntaxes[0]
        marker = either(map(self._lark.literal, syntax.markers))
        again = f"{self._lark.words(syntax.separator)} {marker} {self._run(syntax)}"
        more = f"({again})*" if syntax.marker_each and self._parallel else ""
        return f"{marker}{'?' if syntax.bare and not needs_marker else ''} {self._run(syntax)} {more}"

    def optional(self) -> str:
        """Free text, in which whatever starts like a call must go on as a valid one."""
        lark, syntaxes = self._lark, self._format.syntaxes
        if self._format.harmony:
            return self._optional_harmony()
        run = f"{lark.text_until(syntaxes[0].markers)} {either(map(self._run, syntaxes))}"
        bare = [either(self._bare_runs(syntaxes[0]))] if syntaxes[0].bare else []
        if not (syntaxes[0].closing or syntaxes[0].marker_each):  # free text after such a run could go on with it
            return either([*bare, run, ANY_TEXT])
        first = f"{bare[0]}?" if bare else ""
        return f"{first} ({run})* {ANY_TEXT}"

    def _optional_harmony(self) -> str:
        header = self._lark.rule(r"/( ?<\|channel\|>commentary)? ?(<\|constrain\|>)? ?(json)?<\|message\|>/")
        self._lark.literals += self._format.markers
        calls = (f"{self._lark.literal(each.name)} {header} {self._lark.json(each.schema)}" for each in self._functions)
        return either([ANY_TEXT, f"{self._lark.text_until(['to=functions.'])} {either(calls)}"])

    def _run(self, syntax: CallSyntax) -> str:
        """What follows a marker."""
        opening = f"{BLANKS} {self._lark.literal(syntax.opening)}" if syntax.opening else ""
        return self._lark.rule(f"{opening} {self._call(syntax)} {self._after_first_call(syntax)}")

    def _after_first_call(self, syntax: CallSyntax) -> str:
        words = self._lark.words
        repeats = self._parallel and not syntax.marker_each and not self._format.harmony
        more = f"({words(syntax.separator.strip())} {self._call(syntax)})*" if repeats else ""
        return f"{more} {words(' ' + syntax.closing) if syntax.closing else ''}"

    def _call(self, syntax: CallSyntax) -> str:
        options = (" ".join(self._step(syntax, step, each) for step in syntax.call) for each in self._functions)
        return self._lark.rule(f"{'' if self._format.harmony else BLANKS} {either(options)}")

    def _step(self, syntax: CallSyntax, step: str | Slot, function: Function) -> str:
        lark = self._lark
        if isinstance(step, str):
            return lark.words(step.lstrip() if step is syntax.call[0] else step)
        if step is Slot.NAME:
            return lark.literal(function.name)
        if step is Slot.ID:
            return f"({lark.literal(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        if step is Slot.ARGUMENTS:
            return lark.json(function.schema)
        if step is Slot.PARAMETERS:
            return xml_parameters(lark, function.schema)
        heads = lark.words(f'"name": {_quoted(function)}'), self._arguments_key()
        forms = zip(heads, self._tails(function), strict=True)
        return either(f"{lark.words('{ ')} {head} {tail}" for head, tail in forms)

    def _arguments_key(self) -> str:
        return either(map(self._lark.words, ('"arguments":', '"parameters":')))

    def _tails(self, function: Function) -> tuple[str, str]:
        """The rest of a call's object after its name, or else after the key of its arguments."""
        words = self._lark.words
        name, arguments = words(f'"name": {_quoted(function)}'), f"{BLANKS} {self._lark.json(function.schema)}"
        return (
            f"{words(', ')} {self._arguments_key()} {arguments} {words(' }')}",
            f"{arguments} {words(', ')} {name} {words(' }')}",
        )

    def _bare_runs(self, syntax: CallSyntax) -> Iterator[str]:
        """Each starts with the head that shows it to be a call."""
        lark, rest = self._lark, self._after_first_call(syntax)
        for function in self._functions:
            heads = f'"name"{GAP}:{GAP}{re.escape(_quoted(function))}', f'"(?:arguments|parameters)"{GAP}:'
            for head, tail in zip(heads, self._tails(function), strict=True):
                yield f"{lark.rule(lark.regex(bare_head(syntax) + head), lazy=True)} {tail} {rest}"


def _quoted(function: Function) -> str:
    return json.dumps(function.name, ensure_ascii=False)


def xml_parameters(lark: Lark, schema: Mapping[str, Any]) -> str:
    """An object written as <parameter=KEY> elements, in the order of its schema."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if properties is None and schema.keys() <= _NOT_RULES - {"$ref"}:
        return f"({lark.words(' ' + PARAMETER)} /[^<>\\n]+>/ {lark.text_until([PARAMETER_END])})*"
    if (
        not isinstance(properties, Mapping)
        or not isinstance(required, list)
        or any(key not in list(properties) for key in required)
    ):
        raise refuse(lark.param, "needs an object's schema, with every required key among its properties")
    _refuse_unknown(lark, schema, {"properties", "required", "additionalProperties"})
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    elements = []
    for key, entry in properties.items():
        if parameter_types(schema, key) == {"string"}:
            value = _raw_string(lark, resolve(schema, entry))
        else:
            inner = entry if isinstance(entry, Mapping) else {"allOf": [entry]}
            value = f"{BLANKS} {lark.json({**inner, **definitions})} {lark.words(' ' + PARAMETER_END)}"
        elements.append(f"({BLANKS} {lark.literal(f'{PARAMETER}{key}>')} {value}){'' if key in required else '?'}")
    return lark.rule(" ".join(elements) or '""')


def _raw_string(lark: Lark, schema: Mapping[str, Any]) -> str:
    """A string's value is written without quotes or escapes, on lines of its own."""
    _refuse_unknown(lark, schema, {"enum", "const", "minLength", "maxLength"})
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(choices, list):
        return either(lark.literal(f"\n{choice}\n{PARAMETER_END}") for choice in choices)
    if "minLength" not in schema and "maxLength" not in schema:
        return lark.text_until([PARAMETER_END])
    body = lark.regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    body = lark.lexeme(f"{body} & ~({ANY_TEXT} {lark.literal(PARAMETER_END)} {ANY_TEXT})")
    return lark.rule(f'"\\n" {body} {lark.literal(chr(10) + PARAMETER_END)}', lazy=True)


def _refuse_unknown(lark: Lark, schema: Mapping[str, Any], known: set[str]) -> None:
    if unknown := schema.keys() - known - _NOT_RULES:
        raise refuse(lark.param, f"uses {min(unknown)[:40]!r}, which cannot be enforced in <parameter> elements")
