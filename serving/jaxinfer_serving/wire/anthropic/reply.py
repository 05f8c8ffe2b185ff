"""Output as a message's blocks, and as the events that build them."""

import uuid
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxinfer.text.events import CallArguments, CallBegun, Event, Finished, Reasoning, Text, merge
from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, Result, Usage
from jaxinfer_serving.wire.anthropic.errors import ANTHROPIC_ERRORS
from jaxinfer_serving.wire.codec import encode
from jaxinfer_serving.wire.translation import Json, named_event, read_arguments
from jaxinfer_serving.wire.writer import Writer

SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty
_DELTA = 'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%s:%s}}\n\n'
_TEXT, _THINKING = '"text_delta","text"', '"thinking_delta","thinking"'
_ARGUMENTS, _SIGNATURE = '"input_json_delta","partial_json"', '"signature_delta","signature"'


@dataclass(frozen=True)
class Asked:
    """What the request says about the reply."""

    model: str
    prompt_tokens: int
    stop_sequences: Container[str]
    shows_thinking: bool
    wants_output: bool  # the engine cannot fill its cache without drawing one token, which is then left out


class MessageReply(Writer):
    def __init__(self, asked: Asked) -> None:
        self._asked = asked
        self._message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": asked.model}
        self._index = -1
        self._open: type[Event] | None = None  # the kind of event that began the open block
        self._finished = Finished("length")

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> Json:
        (result,) = results
        content: list[Json] = []
        for event in merge(self._shown(result.events)):
            if isinstance(event, CallArguments):
                content[-1]["input"] = read_arguments(event.text)
            elif isinstance(event, CallBegun):
                content.append(_block(event))
            elif not isinstance(event, Finished):
                content.append(_block(event, event.text, SIGNATURE))
        return {**self._message, "content": content, **self._stop(), "usage": self._usage(usage)}

    def opening(self, choices: int) -> str:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage(Usage(self._asked.prompt_tokens, 0))
        return named_event("message_start", message={**self._message, **empty, "usage": usage})

    def events(self, delta: Delta) -> str:
        if self._open is Text and delta.text and not (delta.reasoning or delta.ordered or delta.finish_reason):
            return self._delta(_TEXT, delta.text)  # the common case
        return "".join(map(self._write, self._shown(delta.events)))

    def closing(self, usage: Usage) -> str:
        ending = named_event("message_delta", delta=self._stop(), usage=self._usage(usage))
        return self._close() + ending + named_event("message_stop")

    def failed(self, error: Exception) -> str:
        return named_event("error", error=ANTHROPIC_ERRORS.write(error).body["error"])

    def waiting(self) -> str:
        return named_event("ping")

    def _shown(self, events: Sequence[Event]) -> Iterator[Event]:
        """The content among the events. Takes note of how they finish."""
        for event in events if self._asked.wants_output else ():
            if isinstance(event, Finished):
                self._finished = event
            elif self._asked.shows_thinking or not isinstance(event, Reasoning):
                yield event

    def _write(self, event: Event) -> str:
        if isinstance(event, CallArguments):
            return self._delta(_ARGUMENTS, event.text)
        if isinstance(event, CallBegun):
            return self._begin(event)
        assert not isinstance(event, Finished)
        begun = "" if self._open is type(event) else self._begin(event)
        return begun + self._delta(_TEXT if isinstance(event, Text) else _THINKING, event.text)

    def _begin(self, event: Text | Reasoning | CallBegun) -> str:
        closed = self._close()
        self._open, self._index = type(event), self._index + 1
        return closed + named_event("content_block_start", index=self._index, content_block=_block(event))

    def _delta(self, kind: str, text: str) -> str:
        return _DELTA % (self._index, kind, encode(text))

    def _close(self) -> str:
        signature = self._delta(_SIGNATURE, SIGNATURE) if self._open is Reasoning else ""
        return signature + named_event("content_block_stop", index=self._index) if self._open else ""

    def _stop(self) -> Json:
        reason, matched = self._finished.reason, self._finished.matched_stop
        if reason == "stop" and matched in self._asked.stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return {"stop_reason": reasons[reason], "stop_sequence": None}

    def _usage(self, usage: Usage) -> Json:
        """Clients add up the three counts of input."""
        usage = usage if self._asked.wants_output else replace(usage, completion_tokens=0)
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _block(event: Text | Reasoning | CallBegun, text: str = "", signature: str = "") -> Json:
    if isinstance(event, CallBegun):
        return {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
    if isinstance(event, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}
