"""Type checks for JSON-shaped input, with errors that name the field."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import InvalidRequest

MAX_DEPTH = 128
_SURROGATE = re.compile("[\ud800-\udfff]")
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


def unicode(text: str, name: str) -> str:
    if not text.isascii() and _SURROGATE.search(text):
        raise refuse(name, "holds a lone surrogate, which is not a character")
    return text


def plain(value: Any, name: str, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, so that no other Python object reaches a template or a grammar."""
    if depth > MAX_DEPTH:
        raise refuse(name, f"is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, str):
        return unicode(str.__str__(value), name)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {plain(expect(key, str, name), name): plain(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, name, depth + 1) for item in value]
    raise refuse(name, f"may hold only JSON values, not a {type(value).__name__}")


def token_ids(tokens: Any, size: int, name: str) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    tokens = [
        token.item() if hasattr(token, "dtype") and not token.shape else token for token in expect(tokens, list, name)
    ]
    for token in tokens:
        if type(token) is not int or not 0 <= token < size:
            raise refuse(name, f"holds {brief(token)}, which is not a token id from 0 to {size - 1}")
    return tokens
