"""Arguments that are written one by one, as elements or as keywords. The schema types those without quotes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxinfer.text.parsing.formats import KEY, ParameterSyntax
from jaxinfer.text.parsing.markers import Markers, Write
from jaxinfer.text.parsing.reader import Malformed, Parse, Reader
from jaxinfer.text.parsing.values import decode_text, dumps, read_literal

Schema = Mapping[str, Any]

_TYPE_WORD = re.compile(r"\w*")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_CDATA, _CDATA_END = "<![CDATA[", "]]>"
_MAX_DEPTH = 32


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def resolve(root: Schema, schema: Any) -> Schema:
    """Follow a `$ref` within `root`, once."""
    if isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#/"):
        path, schema = schema["$ref"].split("/")[1:], root
        for key in path:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def alternatives(root: Schema, schema: Any) -> list[Schema]:
    """The schemas, each of one `type` or of none that is known, of which a value must fit one."""
    found: list[Schema] = []
    pending, seen = [schema], set()
    while pending:
        node = resolve(root, given := pending.pop())
        if node is not given and id(node) in seen:
            continue
        seen.add(id(node))
        options = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        if isinstance(options, list) and "type" not in node and (len(options) == 1 or "allOf" not in node):
            pending += reversed(options)
        elif "$ref" in node and node is not given:
            pending.append(node)
        else:
            found += _by_type(node)
    return found


def _by_type(schema: Schema) -> Iterator[Schema]:
    declared = schema.get("type")
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if declared is None and isinstance(choices, list):
        declared = list(dict.fromkeys(map(json_type, choices)))
    for kind in declared if isinstance(declared, list) else [declared]:
        yield {**schema, "type": kind} if isinstance(kind, str) else schema


def _member(root: Schema, options: list[Schema], key: str) -> list[Schema]:
    """The alternatives for one member of an object, or for the items of an array."""
    for option in options:
        properties = option.get("properties")
        if isinstance(properties, Mapping) and key in properties:
            return alternatives(root, properties[key])
        if option.get("type") == "array":
            return alternatives(root, option.get("items"))
    return []


def _typed(text: str, options: list[Schema]) -> Any:
    """Where a string would fit too, the text is something else only if it is that value's own spelling."""
    value, strings = decode_text(text), [option for option in options if option.get("type") == "string"]
    if not strings:
        return value
    kinds = {json_type(value), "number" if type(value) is int else json_type(value)}
    fits = not isinstance(value, str) and any(option.get("type") in kinds for option in options)
    misspelled = type(value) in (int, float) and dumps(value) != text.strip()
    listed = any(isinstance(option.get("enum"), list) and text in option["enum"] for option in strings)
    return value if fits and not misspelled and not listed else text


class ParameterReader:
    """Reads one call's arguments."""

    def __init__(self, reader: Reader, syntax: ParameterSyntax, schema: Schema) -> None:
        self._reader, self._syntax, self._schema = reader, syntax, schema
        self._key = re.compile(syntax.key_character + "*")

    def copy(self, stop: str, write: Write) -> Parse[None]:
        """Write them as a JSON object. `stop` is what follows the last one, and is left unread."""
        reader, syntax, count = self._reader, self._syntax, 0
        write("{")
        while not (yield from reader.peek_word(stop)):
            if count and syntax.separator:
                yield from reader.expect(syntax.separator)
                if (yield from reader.peek_word(stop)):
                    break
            key = yield from self._read_key()
            write(f"{', ' if count else ''}{dumps(key)}: ")
            yield from self._copy_value(key, _member(self._schema, [self._schema], key), write)
            count += 1
        write("}")

    def _read_key(self) -> Parse[str]:
        yield from self._reader.expect(self._syntax.before)
        if not (key := (yield from self._reader.run(self._key))):
            raise Malformed
        yield from self._reader.expect(self._syntax.between)
        return key

    def _copy_value(self, key: str, options: list[Schema], write: Write) -> Parse[None]:
        reader, syntax = self._reader, self._syntax
        if syntax.quote:
            write(dumps((yield from read_literal(reader, syntax.quote))))
            return
        if syntax.type_words:  # the model says whether it is a string
            is_string = (yield from reader.run(_TYPE_WORD)) == dict(syntax.type_words)["string"]
            options = [{"type": "string"}] if is_string else []
            yield from reader.expect(syntax.after_type)
        if syntax.padding:
            yield from reader.accept(syntax.padding)
        if not options or any(option.get("type") != "string" for option in options) or syntax.cdata:
            write(dumps((yield from self._read_value(key, options))))
            return
        write('"')
        if not (yield from reader.until(self._ends(key), lambda text: write(dumps(text)[1:-1]))):
            raise Malformed
        write('"')

    def _ends(self, key: str) -> Markers:
        end = self._syntax.after.replace(KEY, key)
        return Markers([end, end.lstrip()])

    def _read_value(self, key: str, options: list[Schema], depth: int = 0) -> Parse[Any]:
        reader, syntax = self._reader, self._syntax
        if syntax.cdata and (yield from reader.accept(_CDATA)):
            text = yield from reader.text_before(Markers([_CDATA_END]))
            yield from reader.expect(syntax.after)
            return _typed(text, options)
        end = syntax.after.replace(KEY, key)
        if KEY not in syntax.after or (yield from reader.peek(end)) or not (yield from reader.peek(syntax.before)):
            text = yield from reader.text_before(self._ends(key))
            kind = options[0].get("type") if options and not text else None
            return [] if kind == "array" else {} if kind == "object" else _typed(text, options)
        if depth == _MAX_DEPTH:
            raise Malformed
        members = []  # elements that are named after their keys can nest
        while not (yield from reader.accept_word(end)):
            inner = yield from self._read_key()
            members.append(
                (inner, (yield from self._read_value(inner, _member(self._schema, options, inner), depth + 1)))
            )
        kinds = {str(option.get("type")) for option in options}
        is_list = "array" in kinds or ("object" not in kinds and all(inner == "item" for inner, _ in members))
        return [value for _, value in members] if is_list else dict(members)


def write_parameters(syntax: ParameterSyntax, arguments: Mapping[str, Any]) -> str:
    def element(key: str, value: Any) -> str:
        text = syntax.quote + value + syntax.quote if isinstance(value, str) else dumps(value)
        if syntax.quote in ("'", '"') and isinstance(value, str):
            text = dumps(value)
        kind = dict(syntax.type_words).get(json_type(value), "")
        return syntax.before + key + syntax.between + kind + syntax.after_type + text + syntax.after.replace(KEY, key)

    return syntax.separator.join(element(key, value) for key, value in arguments.items())
