"""JSON to and from bytes, within the limits on what a client may send."""

import json
import operator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from jaxinfer.errors import InvalidRequest

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 128

Model = TypeVar("Model", bound=BaseModel)

# Output is all ASCII, because clients that split lines with `str.splitlines` would also split at U+2028.
# A value may be a function that returns it. The encoder keeps the interpreter lock except while it calls one.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=operator.call).encode


def splice(fields: dict[str, Any], **encoded: str) -> str:
    """An object of `fields`, which must not be empty, and of further members that are JSON already."""
    return "".join([encode(fields)[:-1], *(f',"{name}":{text}' for name, text in encoded.items()), "}"])


def decode(data: bytes) -> dict[str, Any]:
    """Read a JSON object. This parser, unlike the standard one, refuses lone surrogates and bounds its recursion."""
    too_deep = InvalidRequest(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        value = from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"not valid JSON in UTF-8: {error}".replace("line 1 column", "column")) from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"expected a JSON object, not {json.dumps(value)[:40]}")
    if data.count(b"{") + data.count(b"[") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise too_deep
    return value


def _depth(value: dict[str, Any]) -> int:
    level: list[Any] = [value]
    depth = 0
    while level:
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
        depth += 1
    return depth


def validate(model: type[Model], body: dict[str, Any]) -> Model:
    """Check a decoded body against a model, taking null as absent. The error names the first field at fault."""
    try:
        return model.model_validate({key: value for key, value in body.items() if value is not None})
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
    name = str(first["loc"][0])
    if first["type"] == "missing" and len(first["loc"]) == 1:
        raise InvalidRequest(f"{name} is required", name)
    place = ".".join(map(str, first["loc"]))
    raise InvalidRequest(
        f"{place}: {first['msg'].removeprefix('Value error, '):.400}; got {first['input']!r:.80}", name
    )
