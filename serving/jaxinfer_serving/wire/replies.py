"""Results as OpenAI's reply objects, and deltas as its stream of chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from jaxinfer.text.results import Delta, Result, TokenLogprob, Usage
from jaxinfer_serving.wire.codec import encode

Json = dict[str, Any]

DONE = "data: [DONE]\n\n"
LEAST_LOGPROB = -9999.0  # JSON has no -inf


def event(body: Json) -> str:
    return f"data: {encode(body)}\n\n"


class Reply:
    """Writes one reply, whole or as events. A subclass gives the shape of its route's choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    plain_choice: str  # what `_chunk` would write for an index and a text alone

    def __init__(self, model: str, include_usage: bool = False) -> None:
        self._include_usage = include_usage
        self._shared = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }
        # Chunks differ only in their one choice, so the text around it is encoded once.
        self._head = f'data: {encode(self._shared)[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if include_usage else "]}\n\n"

    def whole(self, results: Sequence[Result], usage: Usage) -> Json:
        choices = [
            {
                "index": result.index,
                **self._whole_part(result),
                "logprobs": None if result.logprobs is None else self._logprobs(result.logprobs),
                "finish_reason": result.finish_reason,
                "matched_stop": result.matched_stop,
            }
            for result in results
        ]
        return {**self._shared, "object": self.whole_object, "choices": choices, "usage": _usage(usage)}

    def opening(self, choices: int) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        if delta.text and not (delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason):
            return self._head + self.plain_choice % (delta.index, encode(delta.text)) + self._tail  # the common case
        text = ""
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        for part in self._new_parts(delta):
            text += self._chunk(delta.index, part, logprobs)
            logprobs = None
        if delta.finish_reason:
            ending = {"finish_reason": delta.finish_reason, "matched_stop": delta.matched_stop}
            text += self._chunk(delta.index, self._last_part() | ending)
        return text

    def closing(self, usage: Usage) -> str:
        return (event({**self._shared, "choices": [], "usage": _usage(usage)}) if self._include_usage else "") + DONE

    def _chunk(self, index: int, part: Json, logprobs: Json | None = None) -> str:
        return self._head + encode({"index": index, "logprobs": logprobs, "finish_reason": None, **part}) + self._tail

    def _whole_part(self, result: Result) -> Json:
        raise NotImplementedError

    def _new_parts(self, delta: Delta) -> Iterator[Json]:
        """A part for each chunk that the delta needs, and at least one if it has logprobs."""
        raise NotImplementedError

    def _last_part(self) -> Json:
        raise NotImplementedError

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    plain_choice = '{"index":%d,"logprobs":null,"finish_reason":null,"delta":{"content":%s}}'

    def opening(self, choices: int) -> str:
        return "".join(self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(choices))

    def _whole_part(self, result: Result) -> Json:
        message = result.message | {"reasoning_content": result.reasoning, "reasoning": result.reasoning}
        if result.tool_calls and not result.text:
            message["content"] = None
        return {"message": message}

    def _new_parts(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield {"delta": {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}}
        if delta.text or (delta.logprobs and not delta.reasoning and not delta.tool_calls):
            yield {"delta": {"content": delta.text}}
        for call in delta.tool_calls:
            named = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
            for piece in (named, {"function": {"arguments": call.arguments}}):
                yield {"delta": {"tool_calls": [{"index": call.index, **piece}]}}

    def _last_part(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        def describe(entry: TokenLogprob) -> Json:
            return {"token": entry.token, "logprob": _finite(entry), "bytes": list(entry.raw)}

        return {"content": [describe(entry) | {"top_logprobs": list(map(describe, entry.top))} for entry in entries]}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    plain_choice = '{"index":%d,"logprobs":null,"finish_reason":null,"text":%s}'

    def _whole_part(self, result: Result) -> Json:
        return {"text": result.text}

    def _new_parts(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.logprobs:
            yield {"text": delta.text}

    def _last_part(self) -> Json:
        return {"text": ""}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        def alternatives(entry: TokenLogprob) -> Json | None:
            by_text: Json = {}
            for other in (*entry.top, entry):
                by_text.setdefault(other.token, _finite(other))  # of two tokens with one text, the likelier
            return None if entry.logprob is None else by_text

        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [_finite(entry) for entry in entries],
            "top_logprobs": [alternatives(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }


def _finite(entry: TokenLogprob) -> float | None:
    return entry.logprob if entry.logprob is None or entry.logprob > LEAST_LOGPROB else LEAST_LOGPROB


def _usage(usage: Usage) -> Json:
    totals: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens is not None:
        totals["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return totals
