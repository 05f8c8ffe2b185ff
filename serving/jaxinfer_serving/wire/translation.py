"""What the Responses and Messages protocols share. Each is a translation to a chat of one choice."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model
from pydantic_core import from_json

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat.conversation import Conversation, Message
from jaxinfer.text.requests import ChatRequest
from jaxinfer_serving.wire.bodies import AdaptableBody
from jaxinfer_serving.wire.codec import encode
from jaxinfer_serving.wire.requests import request_fields

Json = dict[str, Any]

_IN_CHATS_FORM = ("messages", "tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs")
_NO_PLACE_IN_THE_REPLY = ("n", "n_cmpl", "prompt_logprobs")
_EXTENSIONS = request_fields(ChatRequest, without=(*_IN_CHATS_FORM, *_NO_PLACE_IN_THE_REPLY))

if TYPE_CHECKING:
    _Extensions = AdaptableBody
else:
    _Extensions = create_model("Extensions", __base__=AdaptableBody, **_EXTENSIONS)


class ChatLikeBody(_Extensions, frozen=True):
    """Takes the chat route's sampling fields and extensions, beside a protocol's own."""

    stream: bool = Field(False, description="Reply with server-sent events.")

    def as_chat(self, conversation: Conversation, strict: bool, **translated: Any) -> ChatRequest:
        """`translated` holds the protocol's own fields, under the chat route's names."""
        if conversation.tool_choice == "required":  # agents send their final format with every request
            translated.pop("response_format", None)
        fields = {name: value for name, value in self.given().items() if name in _EXTENSIONS}
        for name, value in translated.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise InvalidRequest(f"{name} differs from what this protocol's own fields ask for; leave it out")
        request = ChatRequest.from_wire(fields | {"n": 1}, strict)
        return replace(request, conversation=conversation)


def assistants_turn(pieces: Sequence[Message]) -> Message:
    """One message of all the reasoning, texts and calls of neighbouring ones."""
    return Message(
        "assistant",
        text="\n\n".join(piece.text for piece in pieces if piece.text),
        reasoning="\n\n".join(piece.reasoning for piece in pieces if piece.reasoning),
        calls=[call for piece in pieces for call in piece.calls],
    )


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {encode({'type': kind, **fields})}\n\n"


def read_arguments(text: str) -> Json:
    """A call's arguments, or as much of them as was written. A number too large for a float stays text."""
    try:
        return json.loads(text, parse_float=lambda digits: float(digits) if math.isfinite(float(digits)) else digits)
    except (ValueError, RecursionError):
        try:
            return from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return {}
