"""Reading a JSONL file of requests, a line at a time, however an editor or a shell saved it."""

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from jaxinfer.errors import InvalidRequest
from jaxinfer_serving.wire.codec import MAX_BODY_BYTES, decode
from jaxinfer_serving.wire.requests import CHAT, COMPLETIONS

WRAPPER = ("custom_id", "method", "url", "body")

# Undecodable bytes become a lone surrogate, which spoils their own line and no other.
codecs.register_error("jaxinfer.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Entry:
    """One line: a request to `url`, or the reason why it is none."""

    line: int
    id: str  # of its result. Derived from the line's number and text, so the results show which lines are done.
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: InvalidRequest | None = None
    labels: dict[str, Any] = field(default_factory=dict)  # further members of its result
    ignored: tuple[str, ...] = ()  # its keys that lie outside the body, and have no effect


def read_entries(file: IO[bytes], endpoint: str | None = None) -> Iterator[Entry]:
    """With an `endpoint`, every line must be an OpenAI batch line for it. Without, a line may also be a bare body."""
    first_use: dict[str | int, int] = {}
    for count, (line, data) in enumerate(_lines(file), 1):
        result_id = "batch_req_" + hashlib.blake2b(b"%d %b" % (line, data), digest_size=12).hexdigest()
        custom_id, labels = None, {}
        try:
            record = _whole_numbers(_decode(data))
            if (own_id := record.pop("id", None)) is not None:
                labels = {"input_id": own_id if type(own_id) in (str, int) else json.dumps(own_id)}
            custom_id = _custom_id(record, None if endpoint else f"request-{count}")
            if (first := first_use.setdefault(custom_id, line)) != line:
                message = f"custom_id {custom_id!r:.80} was already used on line {first}"
                raise InvalidRequest(message, "custom_id", "duplicate_custom_id")
            wrapped = endpoint or record.get("body") is not None
            url, body = _unwrap(record, endpoint) if wrapped else (_route(record), _flattened(record))
        except InvalidRequest as problem:
            yield Entry(line, result_id, custom_id, problem=problem, labels=labels)
        else:
            outside = [key for key, value in record.items() if wrapped and key not in WRAPPER and value is not None]
            yield Entry(line, result_id, custom_id, url, _whole_numbers(body), labels=labels, ignored=tuple(outside))


def _lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, in UTF-8, with their numbers. Of an overlong line only the start is held."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="jaxinfer.mark") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_BODY_BYTES + 1), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(MAX_BODY_BYTES)
            # Files joined by `cat` have byte-order marks in the middle.
            if stripped := line.strip("\ufeff\x1a \t\n") if len(line) <= MAX_BODY_BYTES else line:
                yield number, stripped.encode(errors="surrogatepass")


def _decode(data: bytes) -> dict[str, Any]:
    try:
        if len(data) > MAX_BODY_BYTES:
            raise InvalidRequest(f"the line is longer than the limit of {MAX_BODY_BYTES >> 20} MiB")
        return decode(data)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}; write one JSON object on each line", code="invalid_json_line") from None


def _whole_numbers(record: dict[str, Any]) -> dict[str, Any]:
    """A table's column of integers becomes floats if it has gaps."""

    def exact(value: Any) -> bool:
        return type(value) is float and value.is_integer() and abs(value) <= 2**53

    return {key: int(value) if exact(value) else value for key, value in record.items()}


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """A bare body, with its `sampling_params` and its `system` message where the server expects them."""
    body = {key: value for key, value in row.items() if value is not None}
    if isinstance(body.get("sampling_params"), dict):
        for key, value in body.pop("sampling_params").items():
            if value is not None and body.setdefault(key, value) != value:
                raise InvalidRequest(f"{key!r:.80} has another value in sampling_params; give one", code="invalid_body")
    if isinstance(body.get("system"), str) and isinstance(body.get("messages"), list):
        system = body.pop("system")
        body["messages"] = [{"role": "system", "content": system}, *body["messages"]] if system else body["messages"]
    return body


def _custom_id(record: dict[str, Any], default: str | None) -> str | int:
    custom_id = default if record.get("custom_id") is None else record["custom_id"]
    if type(custom_id) is not str and type(custom_id) is not int:
        raise InvalidRequest(f"custom_id must be a string, not {custom_id!r:.80}", "custom_id", "invalid_custom_id")
    return custom_id


def _unwrap(record: dict[str, Any], endpoint: str | None) -> tuple[str, dict[str, Any]]:
    method, url, body = record.get("method") or "POST", record.get("url"), record.get("body")
    allowed = [endpoint] if endpoint else [CHAT, COMPLETIONS]
    if method != "POST":
        raise InvalidRequest(f"method must be POST, not {method!r:.80}", "method", "invalid_method")
    if not isinstance(body, dict):
        raise InvalidRequest(f"body must be a JSON object, not {body!r:.80}", "body", "invalid_body")
    if url is None and not endpoint:
        return _route(body), body
    if url not in allowed:
        raise InvalidRequest(f"url must be {' or '.join(allowed)}, not {url!r:.80}", "url", "invalid_url")
    return url, body


def _route(body: dict[str, Any]) -> str:
    # Tables exported as JSONL have every column in every line, null where a row has no value.
    is_chat, is_completion = body.get("messages") is not None, body.get("prompt") is not None
    if is_chat == is_completion:
        message = f'a line needs exactly one of "prompt" and "messages"; this one has {list(body)!r:.120}'
        raise InvalidRequest(message, code="invalid_body")
    return CHAT if is_chat else COMPLETIONS
