"""Reading and writing tool calls by the steps of a `CallSyntax`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxinfer.text.checks import parse_json
from jaxinfer.text.parsing.formats import (
    CALL_ID,
    NAME_CHARACTER,
    PARAMETER,
    PARAMETER_END,
    CallSyntax,
    Slot,
    ToolFormat,
)
from jaxinfer.text.parsing.markers import Markers
from jaxinfer.text.parsing.reader import Malformed, Parse, Reader

Schema = Mapping[str, Any]

GAP = r"[ \t\r\n]*"
_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile(r"[^<>\n]*")
_VALUE_END = Markers([PARAMETER_END])
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Tools:
    """What a parser needs to know to look for calls."""

    format: ToolFormat
    schemas: Mapping[str, Schema]  # of each offered function's parameters
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # functions that may be called only in the spellings that a grammar watches
    needs_marker: bool = False  # the answer is constrained, and may look like a call


def bare_head(syntax: CallSyntax) -> str:
    """A regex for what a grammar takes as the start of a call with no marker, up to the name or the arguments."""
    return f'{GAP}{re.escape(syntax.opening)}{GAP}\\{{{GAP}(?:"type"{GAP}:{GAP}"function"{GAP},{GAP})?'


def read_calls(reader: Reader, tools: Tools, bare: bool, emit: Callable[[Call], None]) -> Parse[None]:
    """Read the run of calls that follows a marker. On `Malformed`, the reader's recording is what was not a call."""
    yield from reader.blanks()
    for syntax in sorted(tools.format.syntaxes, key=lambda syntax: not syntax.opening):
        if not syntax.opening or (yield from reader.accept(syntax.opening)):
            break
    else:
        raise Malformed
    separator = syntax.separator.strip()
    watched = not (bare and tools.strict)
    while True:
        call = yield from _read_call(reader, syntax, tools.schemas)
        watched = watched or _is_watched(reader.recording, syntax, tools)
        if not watched or (bare and call.name not in tools.schemas):
            raise Malformed
        if syntax.opening:  # in a JSON list, only what follows an item shows that it is whole
            yield from reader.blanks()
            if not (yield from reader.peek(separator, syntax.closing)):
                raise Malformed
        emit(call)
        if syntax.marker_each:
            return
        reader.record()
        yield from reader.blanks()
        if syntax.closing and (yield from reader.accept(syntax.closing)):
            return
        if separator and not (yield from reader.accept(separator)):
            return
        reader.record()


def _is_watched(text: str, syntax: CallSyntax, tools: Tools) -> bool:
    head = re.match(f'{bare_head(syntax)}(?:"name"{GAP}:{GAP}"([^"]*)"|"(?:arguments|parameters)"{GAP}:)', text)
    return head is not None and (head[1] is None or head[1] in tools.schemas)


def _read_call(reader: Reader, syntax: CallSyntax, schemas: Mapping[str, Schema]) -> Parse[Call]:
    name: Any = None
    arguments: Any = None
    for step in syntax.call:
        yield from reader.blanks()
        if isinstance(step, str):
            yield from reader.expect(step)
        elif step is Slot.OBJECT:
            found = yield from reader.json_object()
            name, arguments = found.get("name"), found.get("arguments", found.get("parameters"))
        elif step is Slot.NAME:
            name = yield from reader.run(_NAME)
        elif step is Slot.ARGUMENTS:
            arguments = yield from _read_arguments(reader, last=step is syntax.call[-1])
        elif step is Slot.PARAMETERS:
            arguments = yield from _read_parameters(reader, schemas.get(name, {}))
        elif (yield from reader.accept(CALL_ID)):
            yield from reader.run(_NAME)
    return make_call(name, arguments)


def _read_arguments(reader: Reader, last: bool) -> Parse[dict[str, Any] | None]:
    """They may be missing, where a later marker shows that the call was not simply cut off."""
    if last or (yield from reader.peek("{")):
        return (yield from reader.json_object())
    return None


def _read_parameters(reader: Reader, schema: Schema) -> Parse[dict[str, Any]]:
    arguments = {}
    while (yield from reader.accept(PARAMETER)):
        key = yield from reader.run(_KEY)
        yield from reader.expect(">")
        text = (yield from reader.text_before(_VALUE_END)).removeprefix("\n").removesuffix("\n")
        arguments[key] = _parameter_value(text, parameter_types(schema, key))
        yield from reader.blanks()
    return arguments


def parameter_types(schema: Schema, key: str) -> set[str]:
    """The JSON types that a function's schema names for one parameter."""
    properties = schema.get("properties")
    entry = properties.get(key) if isinstance(properties, Mapping) else None
    options = entry.get("anyOf") if isinstance(entry, Mapping) else None
    types = set()
    for option in options if isinstance(options, list) else [entry]:
        declared = resolve(schema, option).get("type")
        types |= {str(kind) for kind in (declared if isinstance(declared, list) else [declared])}
    return types


def resolve(root: Schema, schema: Any) -> Schema:
    """Follow a `$ref` within `root`, once."""
    if isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#/"):
        path, schema = schema["$ref"].split("/")[1:], root
        for key in path:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def _parameter_value(text: str, types: set[str]) -> Any:
    if types == {"string"} or (types == {"string", "null"} and text not in ("null", "None")):
        return text
    try:
        return _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else parse_json(text)
    except ValueError:
        return text


def make_call(name: Any, arguments: Any) -> Call:
    try:
        if isinstance(arguments, str):  # some models write them as the wire has them
            arguments = parse_json(arguments)
        if not isinstance(name, str) or not name or not isinstance(arguments, dict | None):
            raise Malformed
        text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
        name.encode()
    except (ValueError, RecursionError):
        raise Malformed from None
    return Call(name, text.encode(errors="backslashreplace").decode())  # a lone surrogate stays a JSON escape


def write_calls(syntax: CallSyntax, calls: Sequence[tuple[str, Any]]) -> str:
    """(name, arguments) pairs as a model would write them, for chat templates that cannot."""

    def dumps(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def write(name: str, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, Mapping) else ()
        slots = {
            Slot.OBJECT: dumps({"name": name, syntax.arguments_key: arguments}),
            Slot.NAME: name,
            Slot.ARGUMENTS: dumps(arguments),
            Slot.ID: "",
            Slot.PARAMETERS: "".join(
                f"\n{PARAMETER}{key}>\n{value if isinstance(value, str) else dumps(value)}\n{PARAMETER_END}"
                for key, value in pairs
            ),
        }
        return "".join(step if isinstance(step, str) else slots[step] for step in syntax.call)

    separator = syntax.separator + (syntax.markers[0] if syntax.marker_each else "")
    return syntax.markers[0] + syntax.opening + separator.join(write(*call) for call in calls) + syntax.closing
