"""Checks of field values. Each returns the normal form, or raises a ValueError that completes "<field> must ..."."""

import json
import math
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

Check = Callable[[Any], Any]

STAGES = {  # name: its letter, then its other spellings. In the default order.
    "penalties": ("e",),
    "dry": ("d",),
    "temperature": ("t", "temp"),
    "top_n_sigma": ("s", "top-n-sigma"),
    "top_k": ("k", "top-k"),
    "typ_p": ("y", "typ-p", "typ", "typical", "typical-p", "typical_p"),
    "top_p": ("p", "top-p", "nucleus"),
    "min_p": ("m", "min-p"),
    "xtc": ("x",),
    "adaptive_p": ("a", "adaptive-p"),
}
MAX_STAGES = 32
MAX_BREAKERS = 64
MAX_STOP_STRINGS = 64
MAX_STOP_BYTES = 1024
MAX_WORDS = 4096
MAX_WORD_BYTES = 256
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    return abs(int(value) if _is_integer(value) else float(value)) < FLOAT32_OVERFLOW  # type: ignore[call-overload]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _span(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f", {low} or more"
    return f", {high} or less" if low == -math.inf else f" from {low} to {high}"


def number(low: float = -math.inf, high: float = math.inf) -> Check:
    def check(value: Any) -> float:
        if not _is_finite(value) or not low <= float(value) <= high:
            raise ValueError(f"be a number that is finite in float32{_span(low, high)}")
        return float(value)

    return check


def integer(low: int, high: float = math.inf) -> Check:
    def check(value: Any) -> int:
        if not _is_integer(value) or not low <= value <= high:
            raise ValueError(f"be an integer{_span(low, high)}")
        return int(value)

    return check


def boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("be true or false")
    return value


def factor(value: Any) -> float:
    if not _is_finite(value) or value <= 0 or not _is_finite(1 / float(value)):
        raise ValueError("be a number above 0 that, like its reciprocal, is finite in float32; 1 turns it off")
    return float(value)


def window(value: Any) -> int:
    if not _is_integer(value) or value < 0:
        raise ValueError("be a number of tokens, or 0 to turn it off; for the whole context give a number that large")
    return int(value)


def token_limit(value: Any) -> int | None:
    if not _is_integer(value) or value < -1:
        raise ValueError("be a number of tokens, or -1 for the rest of the context")
    return None if value == -1 else int(value)


def seed(value: Any) -> int | None:
    if not _is_integer(value) or not -(2**63) <= int(value) < 2**64:
        raise ValueError("be a 64-bit integer, or -1 for a random one")
    return None if value == -1 else int(value)


def token_ids(value: Any) -> tuple[int, ...]:
    if not (_is_list(value) or isinstance(value, set | frozenset)) or not all(_is_integer(t) and t >= 0 for t in value):
        raise ValueError("be a list of token ids")
    return tuple(map(int, value))


def some_token_ids(value: Any) -> tuple[int, ...]:
    if not (ids := token_ids(value)):
        raise ValueError("hold at least one token id")
    return ids


def words(value: Any) -> tuple[str, ...]:
    if not _is_list(value) or len(value) > MAX_WORDS:
        raise ValueError(f"be a list of at most {MAX_WORDS} strings")
    if not all(_is_text(text) and 0 < len(text.encode()) <= MAX_WORD_BYTES for text in value):
        raise ValueError(f"hold strings of 1 to {MAX_WORD_BYTES} bytes of valid UTF-8")
    return tuple(value)


def stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not _is_list(strings) or len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"be a string or a list of at most {MAX_STOP_STRINGS} strings")
    if not all(_is_text(text) and 0 < len(text.encode()) <= MAX_STOP_BYTES for text in strings):
        raise ValueError(f"hold strings of 1 to {MAX_STOP_BYTES} bytes of valid UTF-8")
    return tuple(strings)


def breakers(value: Any) -> tuple[str, ...]:
    expected = f"be a list of at most {MAX_BREAKERS} distinct strings of valid UTF-8, or that list as a JSON string"
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(expected) from None
    if not _is_list(value) or not all(map(_is_text, value)) or len(set(value)) > MAX_BREAKERS:
        raise ValueError(expected)
    return tuple(dict.fromkeys(value))


def logit_bias(value: Any) -> tuple[tuple[int | str, float | bool], ...]:
    """(token id or text, bias or False) pairs."""
    if isinstance(value, Mapping):  # JSON's keys are all strings, so here digits mean an id
        value = [(int(k) if isinstance(k, str) and re.fullmatch("-?[0-9]+", k) else k, v) for k, v in value.items()]
    if not _is_list(value) or not all(_is_list(pair) and len(pair) == 2 for pair in value):
        raise ValueError('look like {"15043": -2} or [[15043, -2]]')
    if not all(_is_text(token) or (_is_integer(token) and token >= 0) for token, _ in value):
        raise ValueError("name each token by its id or its text")
    if not all(bias is False or _is_finite(bias) for _, bias in value):
        raise ValueError("give each token a number that is finite in float32, or false to remove it")
    return tuple((t if isinstance(t, str) else int(t), False if bias is False else float(bias)) for t, bias in value)


def samplers(value: Any) -> tuple[str, ...]:
    if not (_is_list(value) or isinstance(value, str)) or len(value) > MAX_STAGES:
        raise ValueError(f"be a list of names or a string of letters, for at most {MAX_STAGES} stages")
    if isinstance(value, str):
        known = {letter: name for name, (letter, *_) in STAGES.items()}
    else:
        known = {spelling: name for name, (_, *others) in STAGES.items() for spelling in (name, *others)}
    if not all(isinstance(stage, str) and stage in known for stage in value):
        choices = ", ".join(f"{name} ({letter})" for name, (letter, *_) in STAGES.items())
        raise ValueError(f"be a list of these names, or a string of their letters: {choices}")
    return tuple(known[stage] for stage in value)
