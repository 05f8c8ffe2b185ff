"""Rewrites a JSON schema as the nearest one that llguidance can enforce."""

import re
from collections.abc import Callable, Mapping
from typing import Any

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UNSUPPORTED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def rewrite(schema: Any, change: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `change` has edited every schema, the outer ones first."""
    if isinstance(schema, list):
        return [rewrite(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    change(copy := dict(schema))
    for key, value in copy.items():
        if key in _SCHEMA_MAPS and isinstance(value, Mapping):
            copy[key] = {name: rewrite(each, change) for name, each in value.items()}
        elif key in _SUBSCHEMAS:
            copy[key] = rewrite(value, change)
    return copy


def restate(node: dict[str, Any], resolve: Callable[[Any], Mapping[str, Any]]) -> None:
    """Say the same in keywords that can be enforced, where there are such."""
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if "propertyNames" not in node or node.get("properties") or "patternProperties" in node:
        return
    names = {key: value for key, value in resolve(node["propertyNames"]).items() if key not in ("title", "description")}
    if names.pop("type", "string") != "string" or node["propertyNames"] is False:
        return
    values = node.get("additionalProperties", True)
    if names.keys() == {"enum"} and isinstance(names["enum"], list):
        keys = [name for name in names["enum"] if isinstance(name, str)]
        node |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    elif (
        names.keys() == {"pattern"} and isinstance(names["pattern"], str) and not _LOOK_AROUND.search(names["pattern"])
    ):
        node |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    elif names:
        return
    del node["propertyNames"]


def relax(node: dict[str, Any], note: Callable[[str], object]) -> None:
    """Take out what cannot be enforced, and `note` each such keyword."""
    for keyword in _UNSUPPORTED:
        if keyword in node:
            del node[keyword]
            note(keyword)
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]
        note("format")
    if isinstance(pattern := node.get("pattern"), str) and (simpler := _without_look_around(pattern)) != pattern:
        node["pattern"] = simpler
        note("pattern")


def one_of_as_any_of(node: dict[str, Any]) -> None:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")


def _without_look_around(pattern: str) -> str:
    """Look-around only ever rules matches out, so the rest of the pattern still holds."""
    kept, depth = [], 0
    for token in _REGEX_TOKEN.findall(pattern):
        if depth or _LOOK_AROUND.fullmatch(token):
            depth += token.startswith("(") - (token == ")")
        else:
            kept.append(token)
    return "".join(kept)
