"""The replies and errors of llama.cpp's routes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from jaxinfer.text.job import Job
from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, Result, TokenLogprob, Usage
from jaxinfer_serving.native.line_stops import Limit
from jaxinfer_serving.native.shared import as_delta, emptied, finite
from jaxinfer_serving.wire.error_shapes import ErrorShape
from jaxinfer_serving.wire.errors import Failure, failure
from jaxinfer_serving.wire.replies import Json, event
from jaxinfer_serving.wire.writer import Writer

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error"}


class LlamaCppErrorDetail(BaseModel):
    code: int
    message: str
    type: str


class LlamaCppError(BaseModel):
    error: LlamaCppErrorDetail


def _failure(error: BaseException) -> Failure:
    status, body = failure(error)
    detail = body["error"]
    kind = _ERROR_TYPES.get(status, detail["type"])
    if detail["code"] == "context_length_exceeded":
        kind = "exceed_context_size_error"
    return Failure(status, {"error": {"code": status, "message": detail["message"], "type": kind}})


LLAMA_CPP_ERRORS = ErrorShape(LlamaCppError, _failure)


@dataclass(frozen=True)
class Shape:
    """What a request asks of its reply."""

    model: str
    listed: bool
    only_reads: bool
    return_tokens: bool
    fields: Sequence[str]  # none: all


class CompletionWriter(Writer):
    def __init__(self, shape: Shape, submitted: float, job: Job) -> None:
        self._shape, self._submitted, self._job = shape, submitted, job
        self._predicted = [0] * job.size

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> Any:
        def reply(result: Result) -> Json:
            pause()
            delta = self._counted(as_delta(result))
            tokens = delta.token_ids if self._shape.return_tokens else ()
            return self._last(delta, _piece(delta._replace(token_ids=tokens)))

        replies = [partial(reply, result) for result in results]  # `encode` calls each in its turn
        return replies if self._shape.listed else replies[0]

    def events(self, delta: Delta) -> str:
        delta = self._counted(delta)
        events = event(_piece(delta) | {"stop": False}) if delta.text or delta.token_ids else ""
        return events + (event(self._last(delta, _piece(Delta(delta.index)))) if delta.finish_reason else "")

    def closing(self, usage: Usage) -> str:
        return ""

    def failed(self, error: Exception) -> str:
        return event(_failure(error).body)

    def _counted(self, delta: Delta) -> Delta:
        delta = emptied(delta) if self._shape.only_reads else delta
        self._predicted[delta.index] += len(delta.token_ids)
        return delta

    def _last(self, delta: Delta, piece: Json) -> Json:
        job, matched, now = self._job, delta.matched_stop, time.monotonic()
        evaluated, cached = len(job.prompt_token_ids(delta.index)), job.cached_tokens(delta.index)
        predicted, first_token = self._predicted[delta.index], job.first_token_time or now
        stop_type = _stop_type(delta)
        reply = piece | {
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": matched if stop_type == "word" else "",
            "model": self._shape.model,
            "tokens_evaluated": evaluated,
            "tokens_predicted": predicted,
            "tokens_cached": cached,
            "truncated": False,
            "timings": {
                "cache_n": cached,
                **_timings("prompt", evaluated - cached, first_token - self._submitted),
                **_timings("predicted", predicted, now - first_token),
            },
        }
        return dict(_selected(reply, self._shape.fields)) if self._shape.fields else reply


def _piece(delta: Delta) -> Json:
    piece = {"index": delta.index, "content": delta.text, "tokens": delta.token_ids}
    if delta.logprobs:
        piece["completion_probabilities"] = [
            _token(each) | {"top_logprobs": partial(list, map(_token, each.top))} for each in delta.logprobs
        ]
    return piece


def _token(entry: TokenLogprob) -> Json:
    text = entry.raw.decode(errors="ignore")
    return {"id": entry.token_id, "token": text, "bytes": list(entry.raw), "logprob": finite(entry.logprob)}


def _stop_type(delta: Delta) -> str:
    if delta.finish_reason == "length" or delta.matched_stop is None or isinstance(delta.matched_stop, Limit):
        return "limit"
    return "word" if isinstance(delta.matched_stop, str) else "eos"


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def _selected(reply: Json, paths: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for path in paths:
        value: Any = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            yield path, value
