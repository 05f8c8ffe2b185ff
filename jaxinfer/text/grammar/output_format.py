"""The one constraint that a request may ask for, whichever field it came in."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.text.body import GUIDED
from jaxinfer.text.checks import brief, expect, optional, parse_json, plain, refuse
from jaxinfer.text.requests import GenerationRequest

MAX_GRAMMAR_BYTES = 256 * 1024
_PUNCTUATION = re.compile(r"[^\w\x80-\U0010ffff]")
# llguidance's time grows with the square of these, so their number is bounded apart from the size.
_COSTLY = {"optional parts or subschemas": (re.compile(r"[?*{]|:true"), 8192), "rules": (re.compile("::="), 2048)}


@dataclass(frozen=True)
class OutputFormat:
    param: str  # the field that it came in
    node: dict[str, Any]  # in the notation of structural tags, which covers every other kind
    whole: bool = False  # it describes the reasoning too
    strict: bool = False  # a schema that cannot be enforced in full is refused


def read_output_format(request: GenerationRequest) -> OutputFormat | None:
    # Of two, the first is blamed.
    outputs = [_structural_tag(request.structural_tag, "structural_tag")] if request.structural_tag else []
    outputs += filter(None, [_response_format(request.response_format, "response_format")])
    outputs += _structured_outputs(optional(request.structured_outputs, dict, "structured_outputs") or {})
    if request.json_schema is not None:
        outputs.append(OutputFormat("json_schema", {"type": "json_schema", "json_schema": request.json_schema}))
    for param, kind, key in (("regex", "regex", "pattern"), ("ebnf", "grammar", "grammar")):
        if (text := optional(getattr(request, param), str, param)) is not None:
            outputs.append(OutputFormat(param, {"type": kind, key: text}))
    if not outputs:
        return None
    output, *others = outputs
    if others:
        raise refuse(output.param, f"and {others[0].param} both constrain the output; send only one")
    node = plain(output.node, output.param)
    check_size([node] if output.whole else [node[key] for key in node if key != "type"], output.param)
    return replace(output, node=node)


def check_size(sources: Iterable[Any], param: str) -> None:
    text = "".join(
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, separators=(",", ":"))
        for each in sources
    )
    if len(text.encode()) > MAX_GRAMMAR_BYTES:
        raise refuse(param, f"is over the limit of {MAX_GRAMMAR_BYTES // 1024} KiB for a schema, regex or grammar")
    for name, (pattern, limit) in _COSTLY.items():
        if (count := len(pattern.findall(text))) > limit:
            raise refuse(param, f"has {count} {name}, and the limit is {limit}")


def read_schema(schema: Any, param: str) -> dict[str, Any]:
    """A JSON schema, which may be given as text."""
    if isinstance(schema, str):
        try:
            schema = plain(parse_json(schema), param)
        except ValueError as error:
            raise refuse(param, f"holds a schema that is not valid JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise refuse(param, f"needs a JSON schema, which is an object, not {brief(schema)}")
    return {} if schema is True else schema


def _structured_outputs(given: Mapping[str, Any]) -> Iterator[OutputFormat]:
    """vLLM's. A key may also have its older spelling, such as `guided_json`, which is a field of the body."""
    for key, value in given.items():
        if value is None or value is False:
            continue
        param, name = (key, key) if key in GUIDED else ("structured_outputs", f"structured_outputs.{key}")
        match key.removeprefix("guided_") if key in GUIDED else key:
            case "json":
                yield OutputFormat(param, {"type": "json_schema", "json_schema": value})
            case "json_object" if expect(value, bool, name):
                yield OutputFormat(param, {"type": "json_schema", "json_schema": {"type": "object"}})
            case "regex":
                yield OutputFormat(param, {"type": "regex", "pattern": expect(value, str, name)})
            case "choice":
                yield OutputFormat(param, {"type": "regex", "pattern": _one_of(expect(value, list, name), name)})
            case "grammar":
                yield OutputFormat(param, {"type": "grammar", "grammar": expect(value, str, name)})
            case "structural_tag":
                yield replace(_structural_tag(value, name), param=param)
            case _:
                keys = "json, json_object, regex, choice, grammar or structural_tag"
                raise refuse(param, f"has the key {brief(key)}, which is not supported; use {keys}")


def _one_of(choices: Sequence[Any], name: str) -> str:
    if not choices:
        raise refuse(name, "must not be empty")
    escaped = [_PUNCTUATION.sub(lambda found: f"\\x{ord(found[0]):02x}", expect(each, str, name)) for each in choices]
    return "|".join(escaped)


def _structural_tag(given: Any, name: str) -> OutputFormat:
    if isinstance(given, str):
        try:
            given = parse_json(given)
        except ValueError as error:
            raise refuse(name, f"is not valid JSON: {error}") from None
    output = _response_format({**expect(given, dict, name), "type": "structural_tag"}, name)
    assert output
    return output


def _response_format(given: Any, name: str) -> OutputFormat | None:
    if hasattr(given, "model_json_schema"):  # a pydantic model's class
        given = {"type": "json_schema", "json_schema": {"schema": given.model_json_schema()}}
    kind = "text" if given is None else expect(given, dict, name).get("type")
    if kind == "text":
        return None
    if kind == "json_object":  # llama.cpp's clients may send a schema with it
        return OutputFormat(name, {"type": "json_schema", "json_schema": given.get("schema") or {"type": "object"}})
    if kind == "json_schema":
        described = expect(given.get("json_schema"), dict, f"{name}.json_schema")
        node = {"type": "json_schema", "json_schema": described.get("schema")}
        return OutputFormat(name, node, strict=bool(described.get("strict")))
    if kind != "structural_tag":
        raise refuse(f"{name}.type", f"must be text, json_object, json_schema or structural_tag, not {brief(kind)}")
    if given.get("format") is not None:
        return OutputFormat(name, expect(given["format"], dict, f"{name}.format"), whole=True)
    tags = []
    for structure in expect(given.get("structures"), list, f"{name}.structures"):
        content = {"type": "json_schema", "json_schema": expect(structure, dict, f"{name}.structures").get("schema")}
        tags.append({"begin": structure.get("begin"), "content": content, "end": structure.get("end")})
    options = {key: given.get(key) for key in ("triggers", "at_least_one")}
    return OutputFormat(name, {"type": "triggered_tags", "tags": tags, **options}, whole=True)
