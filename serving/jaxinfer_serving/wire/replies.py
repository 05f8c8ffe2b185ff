"""Results as OpenAI's reply objects, and deltas as its stream of chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from jaxinfer.text.events import CallArguments, CallBegun, Reasoning, Text
from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, PromptLogprob, Result, TokenLogprob, Usage
from jaxinfer_serving.wire.codec import encode
from jaxinfer_serving.wire.errors import failure
from jaxinfer_serving.wire.writer import Writer

Json = dict[str, Any]

DONE = "data: [DONE]\n\n"
LEAST_LOGPROB = -9999.0  # JSON has no -inf


def event(body: Json) -> str:
    return f"data: {encode(body)}\n\n"


class Reply(Writer):
    """Writes one reply, whole or as events. A subclass gives the shape of its route's choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    plain_choice: str  # what `_chunk` would write for an index and a text alone

    def __init__(self, model: str, include_usage: bool = False) -> None:
        self._include_usage = include_usage
        self._prompts: dict[int, Sequence[int]] | None = None  # by choice, until they are sent
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._shared = {
            "id": self.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }
        # Chunks differ only in their one choice, so the text around it is encoded once.
        self._head = f'data: {encode(self._shared)[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if include_usage else "]}\n\n"

    def add_token_ids(self, prompts: Sequence[Sequence[int]]) -> None:
        """Send each choice's tokens, and its prompt's, beside the text."""
        self._prompts = dict(enumerate(prompts))

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> Json:
        """For `encode`. Each choice is built only then, as are a token's alternatives, so other threads get to run."""

        def choice(result: Result) -> Json:
            pause()
            return {
                "index": result.index,
                **self._whole_part(result),
                "logprobs": None if result.logprobs is None else self._logprobs(result.logprobs),
                **self._ending(result),
                **({} if self._prompts is None else {"token_ids": result.token_ids}),
            }

        choices = [partial(choice, result) for result in results]
        return {**self._shared, "object": self.whole_object, "choices": choices, "usage": _usage(usage)}

    def events(self, delta: Delta) -> str:
        only_text = delta.text and not (delta.reasoning or delta.ordered or delta.logprobs or delta.finish_reason)
        if only_text and self._prompts is None:  # the common case
            return self._head + self.plain_choice % (delta.index, encode(delta.text)) + self._tail
        parts = list(self._new_parts(delta))
        if delta.logprobs:
            parts[0]["logprobs"] = self._logprobs(delta.logprobs)
        if delta.finish_reason:
            parts.append(self._empty_part() | self._ending(delta))
        if self._prompts is not None:
            parts = parts or [self._empty_part()]
            parts[0]["token_ids"] = delta.token_ids
            if delta.index in self._prompts:
                parts[0]["prompt_token_ids"] = list(self._prompts.pop(delta.index))
        return "".join(self._chunk(delta.index, part) for part in parts)

    def closing(self, usage: Usage) -> str:
        return (event({**self._shared, "choices": [], "usage": _usage(usage)}) if self._include_usage else "") + DONE

    def failed(self, error: Exception) -> str:
        return event(failure(error).body) + DONE

    def _chunk(self, index: int, part: Json) -> str:
        return self._head + encode({"index": index, "logprobs": None, "finish_reason": None, **part}) + self._tail

    def _ending(self, last: Result | Delta) -> Json:
        return {"finish_reason": last.finish_reason, "matched_stop": last.matched_stop}

    def _about_prompt(self, result: Result) -> Json:
        about: Json = {} if self._prompts is None else {"prompt_token_ids": list(result.prompt_token_ids)}
        if result.prompt_logprobs is not None:
            about["prompt_logprobs"] = [place and partial(_rivals, place) for place in result.prompt_logprobs]
        return about

    def _whole_part(self, result: Result) -> Json:
        raise NotImplementedError

    def _new_parts(self, delta: Delta) -> Iterator[Json]:
        """A part for each chunk that the delta needs, and at least one if it has logprobs."""
        raise NotImplementedError

    def _empty_part(self) -> Json:
        raise NotImplementedError

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    plain_choice = '{"index":%d,"logprobs":null,"finish_reason":null,"delta":{"content":%s}}'

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> Json:
        return super().whole(results, usage, pause) | self._about_prompt(results[0])

    def opening(self, choices: int) -> str:
        text = "".join(self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(choices))
        if self._prompts:  # the choices share one, so it goes at the top of the first chunk
            prompt, self._prompts = list(self._prompts[0]), {}
            text = f'data: {{"prompt_token_ids":{encode(prompt)},{text.removeprefix("data: {")}'
        return text

    def message(self, result: Result) -> Json:
        message = result.message | {"reasoning_content": result.reasoning, "reasoning": result.reasoning}
        if result.tool_calls and not result.text:
            message["content"] = None
        return message

    def _whole_part(self, result: Result) -> Json:
        return {"message": self.message(result)}

    def _new_parts(self, delta: Delta) -> Iterator[Json]:
        if delta.logprobs and not (delta.text or delta.reasoning or delta.ordered):
            yield {"delta": {"content": ""}}
        for each in delta.events:
            match each:
                case Reasoning(text):
                    yield {"delta": {"reasoning_content": text, "reasoning": text}}
                case Text(text):
                    yield {"delta": {"content": text}}
                case CallBegun(index, call_id, name):
                    yield self._call_part(index, {"name": name, "arguments": ""}, id=call_id, type="function")
                case CallArguments(index, text):
                    yield self._call_part(index, {"arguments": text})

    def _call_part(self, index: int, function: Json, **more: str) -> Json:
        return {"delta": {"tool_calls": [{"index": index, **more, "function": function}]}}

    def _empty_part(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        return {"content": token_logprobs(entries)}


class FunctionReply(ChatReply):
    """To a chat that offers `functions`, and so gets one call at most."""

    def message(self, result: Result) -> Json:
        message = super().message(result)
        if calls := message.pop("tool_calls", None):
            message["function_call"] = calls[0]["function"]
        return message

    def _call_part(self, index: int, function: Json, **more: str) -> Json:
        return {"delta": {"function_call": function}}

    def _ending(self, last: Result | Delta) -> Json:
        called = {"finish_reason": "function_call"} if last.finish_reason == "tool_calls" else {}
        return super()._ending(last) | called


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    plain_choice = '{"index":%d,"logprobs":null,"finish_reason":null,"text":%s}'

    def _whole_part(self, result: Result) -> Json:
        return {"text": result.text, **self._about_prompt(result)}

    def _new_parts(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.logprobs:
            yield {"text": delta.text}

    def _empty_part(self) -> Json:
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
            "top_logprobs": [partial(alternatives, entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }


def token_logprobs(entries: Sequence[TokenLogprob]) -> list[Any]:
    """In a chat's form, for `encode`."""

    def describe(entry: TokenLogprob) -> Json:
        return {"token": entry.token, "logprob": _finite(entry), "bytes": list(entry.raw)}

    def with_alternatives(entry: TokenLogprob) -> Json:
        return describe(entry) | {"top_logprobs": list(map(describe, entry.top))}

    return [partial(with_alternatives, entry) for entry in entries]


def _rivals(place: dict[int, PromptLogprob]) -> Json:
    return {str(token): entry._asdict() | {"logprob": _finite(entry)} for token, entry in place.items()}


def _finite(entry: TokenLogprob | PromptLogprob) -> float | None:
    return entry.logprob if entry.logprob is None or entry.logprob > LEAST_LOGPROB else LEAST_LOGPROB


def _usage(usage: Usage) -> Json:
    totals: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    details: Json = {} if usage.reasoning_tokens is None else {"reasoning_tokens": usage.reasoning_tokens}
    if usage.accepted_drafts or usage.rejected_drafts:
        details["accepted_prediction_tokens"] = usage.accepted_drafts
        details["rejected_prediction_tokens"] = usage.rejected_drafts
    if details:
        totals["completion_tokens_details"] = details
    return totals
