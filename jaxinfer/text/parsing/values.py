"""Reads the values in a call, and hands them on as JSON while they are still being written."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from jaxinfer.text.checks import parse_json
from jaxinfer.text.parsing.markers import Markers, Write
from jaxinfer.text.parsing.reader import Malformed, Parse, Reader

_STRING_BODY = re.compile(r'[^"\\]*')
_CONTROL = re.compile(r"[\x00-\x1f]")
_SCALAR = re.compile(r"[+\-.0-9Eaeflnrstu]*")  # numbers, true, false and null
_PUNCTUATION = {",": ", ", ":": ": ", "{": "{", "[": "[", "]": "]", "}": "}"}
_WORD = re.compile(r"[^\s,:=()\[\]{}<]*")
_QUOTED_BODY = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[\\'\"nrtbf])")
_MAX_DEPTH = 64


def dumps(value: Any) -> str:
    """JSON in which a lone surrogate stays an escape."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
    except (ValueError, TypeError, RecursionError):
        raise Malformed from None


def copy_json(reader: Reader, write: Write) -> Parse[None]:
    """Copy one value, spaced as `json.dumps` spaces it and with raw tabs and line breaks in its strings escaped.

    Only brackets are checked. It gives up at a character that JSON cannot hold, so that a later marker is seen.
    """
    depth, after_scalar = 0, False
    while True:
        yield from reader.blanks()
        character = yield from reader.character()
        scalar = ""
        if character == '"':
            yield from _copy_string(reader, write)
        elif character in _PUNCTUATION and (depth or character in "{["):
            depth += (character in "{[") - (character in "]}")
            write(_PUNCTUATION[reader.take(1)])
        elif not after_scalar and (scalar := (yield from reader.run(_SCALAR))):
            write(scalar)
        else:
            raise Malformed
        after_scalar = bool(scalar)
        if not depth:
            return


def _copy_string(reader: Reader, write: Write) -> Parse[None]:
    write(reader.take(1))
    while True:
        yield from reader.copy(_STRING_BODY, lambda text: write(_CONTROL.sub(lambda raw: dumps(raw[0])[1:-1], text)))
        if not (yield from reader.character()):
            raise Malformed
        write(character := reader.take(1))
        if character == '"':
            return
        yield from reader.character()
        write(reader.take(1))


def read_json(reader: Reader) -> Parse[Any]:
    parts: list[str] = []
    yield from copy_json(reader, parts.append)
    try:
        return parse_json("".join(parts))
    except ValueError:
        raise Malformed from None


def decode_text(text: str) -> Any:
    """The value that a text spells in JSON or in Python, or else the text."""
    with suppress(ValueError, Malformed):
        dumps(value := parse_json(text))
        return value
    if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("[", "{")):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # the compiler fails in many ways
            return parse_json(dumps(ast.literal_eval(text.strip())))
    return text


def read_literal(reader: Reader, quote: str, depth: int = 0) -> Parse[Any]:
    """A value in JSON, in Python, or in a notation like theirs with bare keys and `quote` around its strings."""
    yield from reader.blanks()
    if quote not in _QUOTED_BODY and (yield from reader.accept(quote)):
        return (yield from reader.text_before(Markers([quote])))
    character = yield from reader.character()
    if character in _QUOTED_BODY:
        return (yield from _read_quoted(reader))
    if character not in ("[", "{"):
        if not (word := (yield from reader.run(_WORD))):
            raise Malformed
        return decode_text(word)
    if depth == _MAX_DEPTH:
        raise Malformed
    closer = "]" if reader.take(1) == "[" else "}"
    items = []
    while not (yield from reader.accept_word(closer)):
        item = yield from read_literal(reader, quote, depth + 1)
        if closer == "}":
            yield from reader.expect(":")
            item = item if isinstance(item, str) else dumps(item), (yield from read_literal(reader, quote, depth + 1))
        items.append(item)
        if not ((yield from reader.accept_word(",")) or (yield from reader.peek(closer))):
            raise Malformed
    return items if closer == "]" else dict(items)


def _read_quoted(reader: Reader) -> Parse[str]:
    """Some templates escape nothing, so a quote ends the string only where punctuation follows it."""
    quote, parts = reader.take(1), []
    while True:
        parts.append((yield from reader.run(_QUOTED_BODY[quote])))
        if not (yield from reader.character()):
            raise Malformed
        if reader.take(1) == "\\":
            yield from reader.character()
            parts.append("\\" + reader.take(1))
            continue
        blanks = yield from reader.blanks()
        if (yield from reader.peek(*",:)]}")):
            text = _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), "".join(parts))
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins escaped pairs
        parts += quote, blanks
