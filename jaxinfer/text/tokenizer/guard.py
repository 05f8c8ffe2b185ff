"""Lets one text hold both special tokens and their spellings as ordinary text.

A spelling is guarded by a run of random digits after its first character, which `Tokenizer.encode` takes out.
Digits, unlike any rare character, come through a template's `tojson`, `repr` and changes of case as they went in.
"""

import re
import secrets
from collections.abc import Container, Mapping
from typing import Any


def random_digits() -> str:
    return str(10**30 + secrets.randbelow(9 * 10**30))


GUARD = random_digits()
_ROUNDS = 8  # a spelling that overlaps another is found only once that one is guarded


def guard(value: Any, spellings: re.Pattern[str], exempt: Container[str] = ()) -> Any:
    """A copy of a JSON value, with every one of the `spellings` in its strings guarded."""
    if isinstance(value, Mapping):
        return {guard(key, spellings, exempt): guard(item, spellings, exempt) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guard(item, spellings, exempt) for item in value]
    if not isinstance(value, str):
        return value
    for _ in range(_ROUNDS):
        parts = spellings.split(value)  # text, spelling, text, ...
        guarded = {each: each[0] + GUARD + each[1:] for each in set(parts[1::2]) if each not in exempt and each[1:]}
        if not guarded:
            break
        parts[1::2] = map(guarded.get, parts[1::2], parts[1::2])
        value = "".join(parts)
    return value


def unguard(text: str) -> str:
    return text.replace(GUARD, "")
