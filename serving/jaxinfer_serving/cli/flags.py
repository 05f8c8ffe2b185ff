"""Flags derived from the classes of options and from the sampling fields, so that none is declared twice."""

import json
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from jaxinfer.sampling import FIELDS, SamplingParams

Options = TypeVar("Options")

TOKEN_COUNTS = ("max_model_len", "kv_cache_tokens", "max_step_tokens")


class Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: {message}; see {self.prog} --help", file=sys.stderr)
        sys.exit(2)


def add_options(parser: ArgumentParser, title: str, options: type) -> None:
    """A flag for each field of a dataclass. The field's metadata holds its `help` and any further `flags`."""
    group, hints = parser.add_argument_group(title), get_type_hints(options)
    for field in fields(options):
        flags = ("--" + field.name.replace("_", "-"), *field.metadata.get("flags", ()))
        settings = _argument(hints[field.name], field.default, field.metadata["help"])
        if field.name in TOKEN_COUNTS:
            settings["type"] = token_count
        group.add_argument(*flags, **settings)


def token_count(text: str) -> int | None:
    """As vLLM reads it: 32k is 32,000, 32K is 32,768, and auto or -1 is the default."""
    if text in ("auto", "-1"):
        return None
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
        return round(float(found[1]) * {"k": 1000, "K": 2**10, "m": 1000_000, "M": 2**20}[found[2]])
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ArgumentTypeError(f"{text} is not a JSON object")
    return value


def with_dashes(argv: Sequence[str]) -> list[str]:
    """A flag may be spelled with underscores."""
    end = argv.index("--") if "--" in argv else len(argv)
    dashed = [re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag[0].replace("_", "-"), word) for word in argv[:end]]
    return [*dashed, *argv[end:]]


def read_options(options: type[Options], args: Namespace) -> Options:
    values = {field.name: getattr(args, field.name) for field in fields(options)}  # type: ignore[arg-type]
    return options(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if v is not None})


def add_sampling(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (defaults come first from the model's generation_config.json)")
    notations: dict[str, dict[str, Any]] = {
        "samplers": {"metavar": "ORDER"},
        "logit_bias": {"metavar": "ID+BIAS", "action": "append"},
        "dry_sequence_breakers": {"metavar": "TEXT", "action": "append"},
    }
    for field in FIELDS:
        if field.name in notations:
            group.add_argument(*field.flags, dest=field.name, help=field.help, **notations[field.name])
        elif field.flags:
            group.add_argument(*field.flags, dest=field.name, **_argument(field.type, field.default, field.help))


def read_sampling(args: Namespace) -> SamplingParams:
    return SamplingParams.from_flags({field.name: getattr(args, field.name) for field in FIELDS if field.flags})


def _argument(hint: Any, default: Any, doc: str) -> dict[str, Any]:
    """The keywords of `add_argument`. A flag left out reads as None, so defaults stay with their declarations."""
    if isinstance(hint, UnionType):
        hint = next(member for member in get_args(hint) if member is not NoneType)
    doc = (doc if default is None or default == () else f"{doc} Default: {default}.").replace("%", "%%")
    if hint is bool:
        return {"action": BooleanOptionalAction, "help": doc}
    if get_origin(hint) in (tuple, list):
        return {"action": "extend", "nargs": "+", "metavar": "TEXT", "help": doc}
    if get_origin(hint) is dict:
        return {"type": json_object, "metavar": "JSON", "help": doc}
    kind = hint if isinstance(hint, type) else str
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT"), "help": doc}
