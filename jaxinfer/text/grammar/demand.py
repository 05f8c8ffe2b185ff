"""The one constraint that a request may ask for, whichever field it came in."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.text.checks import brief, expect, optional, parse_json, plain, refuse
from jaxinfer.text.requests import Generation

MAX_GRAMMAR_BYTES = 256 * 1024
# llguidance's time grows with the square of these, so their number is bounded apart from the size.
_COSTLY = {"optional parts or subschemas": (re.compile(r"[?*{]|:true"), 8192), "rules": (re.compile("::="), 2048)}


@dataclass(frozen=True)
class Demand:
    param: str  # the field that it came in
    node: dict[str, Any]  # in the notation of structural tags, which covers every other kind
    whole: bool = False  # it describes the reasoning too


def read_demand(request: Generation) -> Demand | None:
    demands = list(filter(None, [_response_format(request.response_format)]))
    if request.json_schema is not None:
        demands.append(Demand("json_schema", {"type": "json_schema", "json_schema": request.json_schema}))
    for param, kind, key in (("regex", "regex", "pattern"), ("ebnf", "grammar", "grammar")):
        if (text := optional(getattr(request, param), str, param)) is not None:
            demands.append(Demand(param, {"type": kind, key: text}))
    if not demands:
        return None
    demand, *others = demands
    if others:
        raise refuse(demand.param, f"and {others[0].param} both constrain the output; send only one")
    node = plain(demand.node, demand.param)
    check_size([node] if demand.whole else [node[key] for key in node if key != "type"], demand.param)
    return replace(demand, node=node)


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


def _response_format(given: Any) -> Demand | None:
    name = "response_format"
    if hasattr(given, "model_json_schema"):  # a pydantic model's class
        given = {"type": "json_schema", "json_schema": {"schema": given.model_json_schema()}}
    kind = "text" if given is None else expect(given, dict, name).get("type")
    if kind == "text":
        return None
    if kind == "json_object":  # llama.cpp's clients may send a schema with it
        return Demand(name, {"type": "json_schema", "json_schema": given.get("schema") or {"type": "object"}})
    if kind == "json_schema":
        schema = expect(given.get("json_schema"), dict, f"{name}.json_schema").get("schema")
        return Demand(name, {"type": "json_schema", "json_schema": schema})
    if kind != "structural_tag":
        raise refuse(f"{name}.type", f"must be text, json_object, json_schema or structural_tag, not {brief(kind)}")
    if given.get("format") is not None:
        return Demand(name, expect(given["format"], dict, f"{name}.format"), whole=True)
    tags = []
    for structure in expect(given.get("structures"), list, f"{name}.structures"):
        content = {"type": "json_schema", "json_schema": expect(structure, dict, f"{name}.structures").get("schema")}
        tags.append({"begin": structure.get("begin"), "content": content, "end": structure.get("end")})
    options = {key: given.get(key) for key in ("triggers", "at_least_one")}
    return Demand(name, {"type": "triggered_tags", "tags": tags, **options}, whole=True)
