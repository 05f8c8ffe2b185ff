"""Reads the top-level fields of a request's JSON body, under each of their spellings."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.checks import optional, refuse

Json = Mapping[str, Any]
T = TypeVar("T")

MAX_SALT_LENGTH = 1024
TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
SYNONYMS = {"no_stop_trim": "include_stop_str_in_output", "ebnf": "grammar"}  # a body with both must agree
ALIASES = {  # each gives way to the field that it stands for
    "thinking_token_budget": "thinking_budget",
    "max_new_tokens": "max_tokens",
    "sampling_seed": "seed",
    "n_cmpl": "n",
}
GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
# Clients send these to whichever server they have, so a value that cannot be honoured is reported, and fails nothing.
DROPPABLE = (
    *("bad_words", "allowed_token_ids", "stop_regex", "documents", "structural_tag", "priority", "include_reasoning"),
    *("add_special_tokens", "add_generation_prompt", "parse_special", "truncate_prompt_tokens", "truncation_side"),
    *ALIASES,
)


def is_blank(value: Any) -> bool:
    """What clients send for a field that they do not use."""
    return value in (None, False, "", [], {})


def droppable_in(body: Json) -> list[str]:
    names = [name for name in DROPPABLE if body.get(name) is not None]
    scores = body.get("prompt_logprobs")
    return [*names, "prompt_logprobs"] if scores is not None and is_blank(scores) else names


def read_what_fits(read: Callable[[Json], T], body: Json, droppable: Sequence[str]) -> tuple[T, dict[str, str]]:
    """Also returns the fields that had to be left out, each with the reason."""
    try:
        return read(body), {}
    except InvalidRequest:
        kept = {name: value for name, value in body.items() if name not in droppable}
    request, dropped = read(kept), {}
    for name in droppable:
        try:
            request = read(kept | {name: body[name]})
            kept[name] = body[name]
        except InvalidRequest as error:
            dropped[name] = str(error)
    return request, dropped


def without_aliases(body: Json) -> dict[str, Any]:
    plain = dict(body)
    for alias, name in ALIASES.items():
        if (value := plain.pop(alias, None)) is None:
            continue
        for rival in TOKEN_LIMITS if name == "max_tokens" else (name,):
            if body.get(rival) not in (None, value):
                raise refuse(alias, f"differs from {rival}, which takes its place; send one of them")
        if body.get(name) is None and (name, value) != ("thinking_budget", -1):
            plain[name] = value
    return plain


def read_field(body: Json, name: str) -> Any:
    value, other = body.get(name), body.get(SYNONYMS.get(name, name))
    if value is not None and other is not None and value is not other and value != other:
        raise refuse(name, f"and its alias {SYNONYMS[name]} differ; send one of them")
    return other if value is None else value


def read_structured_outputs(body: Json) -> Json | None:
    given = None if is_blank(body.get("structured_outputs")) else body["structured_outputs"]
    guided = {name: body[name] for name in GUIDED if not is_blank(body.get(name))}
    return {**(optional(given, dict, "structured_outputs") or {}), **guided} or None


def read_salt(body: Json) -> str | None:
    """`extra_key` is SGLang's spelling. A request that has both shares only with those that have the same two.

    Any value serves, since to drop one would share what its sender wants kept apart.
    """
    salts = [salt for name in ("cache_salt", "extra_key") if (salt := body.get(name)) not in (None, "")]
    if not salts:
        return None
    first, last = salts[0], salts[-1]
    if first == last and isinstance(first, str) and len(first) <= MAX_SALT_LENGTH and first.isprintable():
        return first
    return hashlib.sha256(json.dumps([first, last]).encode()).hexdigest()


def read_token_limit(body: Json, names: Sequence[str], least: int, default: int | None) -> int | None:
    """The first of the fields that is present. None is the rest of the context."""
    for name in names:
        if (limit := optional(body.get(name), int, name)) is not None:
            if limit < least and limit != -1:
                raise refuse(name, f"must be at least {least}, or -1 for the rest of the context, not {limit}")
            return None if limit == -1 else limit
    return default
