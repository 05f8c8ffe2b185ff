"""Type checks for JSON-shaped input, with errors that name the field."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import InvalidRequest

_KINDS: Mapping[type, tuple[str, tuple[type, ...]]] = {
    str: ("a string", (str,)),
    bool: ("true or false", (bool,)),
    int: ("an integer", (int,)),
    list: ("a list", (list, tuple)),
    dict: ("an object", (Mapping,)),
}


def refuse(name: str, problem: str) -> InvalidRequest:
    """The error for the field at path `name`, such as `messages[2].content`."""
    return InvalidRequest(f"{name} {problem}", name.split(".")[0].split("[")[0])


def brief(value: Any) -> str:
    """A value as an error message may show it, however large it is."""
    return reprlib.repr(value)


def expect(value: Any, kind: type, name: str) -> Any:
    """Return `value` if it is of that JSON kind."""
    description, types = _KINDS[kind]
    if not isinstance(value, types) or (kind is int and isinstance(value, bool)):
        raise refuse(name, f"must be {description}, not {brief(value)}")
    return value


def optional(value: Any, kind: type, name: str) -> Any:
    return None if value is None else expect(value, kind, name)


def parse_json(text: str) -> Any:
    """Strict JSON, or a `ValueError`: Python's reader also takes NaN, and overflows the stack on deep nesting."""

    def reject(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=reject)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
