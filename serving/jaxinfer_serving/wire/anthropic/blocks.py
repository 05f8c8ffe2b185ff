"""The turns of a request and their blocks, and the messages that they make."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import FailFast, Field, Tag, model_validator

from jaxinfer.text.chat.conversation import Image, Message, PastCall
from jaxinfer_serving.wire.bodies import Part, by_type, or_string
from jaxinfer_serving.wire.translation import assistants_turn

# Claude Code opens its prompt with a block that differs between requests, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _text_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class TextBlock(Part, frozen=True):
    type: Literal["text"]
    text: str

    def read(self) -> str:
        return self.text


class Base64Source(Part, frozen=True):
    type: Literal["base64"]
    media_type: str
    data: str


class ImageBlock(Part, frozen=True):
    type: Literal["image"]
    source: Base64Source

    def read(self) -> Image:
        return Image(f"data:{self.source.media_type};base64,{self.source.data}")


class OtherBlock(Part, frozen=True):
    """In a tool's result, where a refusal would leave an agent with a history that it can never send again."""

    type: str

    def read(self) -> str:
        return f"[a block of type {self.type:.80}, which cannot be shown]"


class ThinkingBlock(Part, frozen=True):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Part, frozen=True):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ResultBlock = Annotated[
    Annotated[TextBlock, Tag("text")] | Annotated[ImageBlock, Tag("image")] | Annotated[OtherBlock, Tag("other")],
    by_type(("text", "image")),
]


class ToolResultBlock(Part, frozen=True):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultBlock], FailFast(), or_string(ResultBlock, _text_block)] = Field([])
    is_error: bool = False

    def read(self) -> Message:
        message = Message.of_parts("tool", (block.read() for block in self.content), call_id=self.tool_use_id)
        return replace(message, text=f"Error: {message.text}") if self.is_error else message


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]
System = Annotated[list[TextBlock], FailFast(), or_string(TextBlock, _text_block)]

_ALLOWED = {
    "system": (TextBlock,),
    "user": (TextBlock, ImageBlock, ToolResultBlock),
    "assistant": (TextBlock, ThinkingBlock, ToolUseBlock),
}


class Turn(Part, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], FailFast(), or_string(Block, _text_block)]

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for block in self.content:
            if not isinstance(block, _ALLOWED[self.role]):
                raise ValueError(f"a block of type {block.type} does not belong in a message of role {self.role}")
        return self


def read_system(blocks: Sequence[TextBlock]) -> list[Message]:
    text = "\n\n".join(block.text for block in blocks if not block.text.startswith(_BILLING_HEADER))
    return [Message("system", text)] if text else []


def read_turns(turns: Sequence[Turn]) -> Iterator[Message]:
    for role, run in groupby(turns, lambda turn: turn.role):
        blocks: list[Any] = [block for turn in run for block in turn.content]
        if role == "system":
            yield from read_system(blocks)
        elif role == "assistant":
            yield assistants_turn([_assistants_piece(block) for block in blocks])
        else:
            results = [block.read() for block in blocks if isinstance(block, ToolResultBlock)]
            rest = [block.read() for block in blocks if not isinstance(block, ToolResultBlock)]
            yield from results
            if rest or not results:
                yield Message.of_parts("user", rest)


def _assistants_piece(block: TextBlock | ThinkingBlock | ToolUseBlock) -> Message:
    if isinstance(block, ToolUseBlock):
        return Message("assistant", calls=[PastCall(block.id, block.name, block.input)])
    if isinstance(block, ThinkingBlock):
        return Message("assistant", reasoning=block.thinking)
    return Message("assistant", block.text)
