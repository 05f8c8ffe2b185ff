"""The options that name adapters, in the spellings of vLLM and SGLang too."""

import json
import os
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import InvalidOption

MAX_NAME_LENGTH = 256


def named_paths(given: Any) -> tuple[str, ...]:
    """The `lora` option, with each entry as NAME=PATH."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple) and all(isinstance(entry, str) for entry in given):
        pairs = [_pair(entry) for entry in given]
    else:
        raise InvalidOption(f'lora={given!r} must be like {{"name": "folder or hub id"}}')
    names = [name for name, _ in pairs]
    for name, path in pairs:
        check_name(name)
        if names.count(name) > 1:
            raise InvalidOption(f"lora names {name} twice; give each adapter its own name")
        if not (isinstance(path, str | os.PathLike) and path):
            raise InvalidOption(f"the adapter {name} needs a folder or a hub id, not {path!r}")
    return tuple(f"{name}={path.absolute() if hasattr(path, 'absolute') else path}" for name, path in pairs)


def check_name(name: Any) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and "=" not in name):
        raise InvalidOption(f"an adapter's name needs 1 to {MAX_NAME_LENGTH} characters but no =, not {name!r:.80}")


def _pair(entry: str) -> tuple[Any, Any]:
    if not entry.startswith("{"):
        name, equals, path = entry.partition("=")
        return name, path if equals else name
    try:
        given = json.loads(entry)
    except ValueError as error:
        raise InvalidOption(f"the adapter {entry} is not valid JSON: {error}") from None
    pair = given.pop("name", None) or given.pop("lora_name", None), given.pop("path", given.pop("lora_path", None))
    for key, value in given.items():
        if value and key != "base_model_name":
            raise InvalidOption(f"the adapter {pair[0]} sets {key}, which is not supported; give a name and a path")
    return pair
