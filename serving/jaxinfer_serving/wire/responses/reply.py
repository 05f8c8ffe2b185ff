"""Output as a response's items, and as the events that build them."""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count

from jaxinfer.text.events import CallArguments, CallBegun, Event, Finished, Reasoning, Text
from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, Result, TokenLogprob, Usage
from jaxinfer_serving.wire.codec import encode, splice
from jaxinfer_serving.wire.errors import failure
from jaxinfer_serving.wire.responses.output import (
    CustomCall,
    FunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    encode_logprobs,
    numbered_event,
)
from jaxinfer_serving.wire.responses.tools import Offer
from jaxinfer_serving.wire.translation import Json
from jaxinfer_serving.wire.writer import Writer

Keep = Callable[[str, bytes, Mapping[str, str]], None]
"""Stores a finished response: its id, its JSON, and that of each item by id."""


class ResponseReply(Writer):
    """A whole reply is what the last event of its stream would hold, so the two cannot differ."""

    def __init__(self, echo: Json, offers: Mapping[str, Offer], keep: Keep | None) -> None:
        self._id, self._offers, self._keep = f"resp_{uuid.uuid4().hex}", offers, keep
        self._head = encode({"id": self._id, "object": "response", "created_at": int(time.time()), **echo})[:-1]
        self._numbers = count()
        self._output: dict[str, str] = {}  # each finished item's JSON, by id
        self._open: OutputItem | None = None
        self._logprobs: list[str] = []  # they wait for a text to go with
        self._status = "completed"

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> bytes:
        (result,) = results
        self._add(result.events, result.logprobs)
        pause()
        return self._finished(usage).encode()

    def opening(self, choices: int) -> str:
        return self._about("created", self._response("in_progress")) + self.waiting()

    def events(self, delta: Delta) -> str:
        only_text = not (delta.reasoning or delta.ordered or delta.logprobs or delta.finish_reason)
        if only_text and type(self._open) is OutputMessage and not self._logprobs:  # the common case
            return self._open.add(delta.text)
        return self._add(delta.events, delta.logprobs)

    def closing(self, usage: Usage) -> str:
        return self._about(self._status, self._finished(usage))

    def failed(self, error: Exception) -> str:
        status, body = failure(error)
        cause = {"code": "invalid_prompt" if status < 500 else "server_error", "message": body["error"]["message"]}
        self._status = "failed"
        return self._close("incomplete") + self._about("failed", self._finished(None, cause))

    def waiting(self) -> str:
        """An event, since Codex does not take a comment as a sign of life."""
        return self._about("in_progress", self._response("in_progress"))

    def _add(self, events: Iterable[Event], logprobs: Sequence[TokenLogprob] | None) -> str:
        self._logprobs += encode_logprobs(logprobs or ())
        return "".join(map(self._write, events))

    def _write(self, event: Event) -> str:
        match event, self._open:
            case Text(text), OutputMessage() as message:
                logprobs, self._logprobs = self._logprobs, []
                return message.add(text, logprobs)
            case (Reasoning(text), OutputReasoning() as item) | (CallArguments(text=text), FunctionCall() as item):
                return item.add(text)
            case Text(), _:
                return self._begin(OutputMessage) + self._write(event)
            case Reasoning(), _:
                return self._begin(OutputReasoning) + self._write(event)
            case CallBegun(id=call_id, name=name), _:
                offer = self._offers.get(name)
                named = {"call_id": call_id, "name": offer.name if offer else name}
                named |= {"namespace": offer.namespace} if offer and offer.namespace else {}
                return self._begin(CustomCall if offer and offer.custom else FunctionCall, **named)
            case Finished(reason), _:
                self._status = "incomplete" if reason == "length" else "completed"
                return self._close(self._status)
        raise AssertionError(f"{event} is out of order")

    def _begin(self, kind: type[OutputItem], **fields: str) -> str:
        closed = self._close("completed")
        self._open = kind(len(self._output), self._numbers, fields)
        return closed + self._open.begin()

    def _close(self, status: str) -> str:
        if self._open is None:
            return ""
        last = self._write(Text("")) if self._logprobs and isinstance(self._open, OutputMessage) else ""
        self._output[self._open.id], events = self._open.end(status)
        self._open = None
        return last + events

    def _finished(self, usage: Usage | None, error: Json | None = None) -> str:
        response = self._response(self._status, self._output.values(), usage, error)
        if self._keep:
            self._keep(self._id, response.encode(), self._output)
        return response

    def _response(
        self, status: str, output: Iterable[str] = (), usage: Usage | None = None, error: Json | None = None
    ) -> str:
        incomplete = {"reason": "max_output_tokens"} if status == "incomplete" else None
        state = {"status": status, "error": error, "incomplete_details": incomplete, "usage": usage and _usage(usage)}
        rest = splice(state, output=f"[{','.join(output)}]")
        return f"{self._head},{rest[1:]}"

    def _about(self, kind: str, response: str) -> str:
        return numbered_event(kind, self._numbers, {}, response=response)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.total_tokens,
    }
