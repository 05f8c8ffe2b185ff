"""The items of a request's `input`, and the messages that they make."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, FailFast, Field, model_validator

from jaxinfer.text.chat.conversation import Image, Message, PastCall
from jaxinfer_serving.wire.bodies import Part, or_string
from jaxinfer_serving.wire.responses.tools import CUSTOM_INPUT, offered_name
from jaxinfer_serving.wire.translation import assistants_turn


class TextPart(Part, frozen=True):
    type: Literal["input_text", "output_text"]
    text: str

    def read(self) -> str:
        return self.text


class RefusalPart(Part, frozen=True):
    type: Literal["refusal"]
    refusal: str

    def read(self) -> str:
        return self.refusal


class ImagePart(Part, frozen=True):
    type: Literal["input_image"]
    image_url: str = Field(description="A data: URL.")

    def read(self) -> Image:
        return Image(self.image_url)


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
Content = Annotated[
    list[ContentPart], FailFast(), or_string(ContentPart, lambda text: {"type": "input_text", "text": text})
]


class MessageItem(Part, frozen=True):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @model_validator(mode="after")
    def _only_users_show_images(self) -> Self:
        if self.role != "user" and any(isinstance(part, ImagePart) for part in self.content):
            raise ValueError("an input_image belongs in a user's message or a call's output")
        return self

    def read(self) -> Message:
        return Message.of_parts(self.role, (part.read() for part in self.content))


class Thought(Part, frozen=True):
    text: str = ""


class ReasoningItem(Part, frozen=True):
    type: Literal["reasoning"]
    content: list[Thought] = Field([], fail_fast=True)
    summary: list[Thought] = Field([], fail_fast=True)

    def read(self) -> Message | None:
        for parts in (self.content, self.summary):
            if text := "\n\n".join(part.text for part in parts if part.text):
                return Message("assistant", reasoning=text)
        return None


class FunctionCallItem(Part, frozen=True):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def read(self) -> Message:
        call = PastCall(self.call_id, offered_name(self.namespace, self.name), self.arguments or {})
        return Message("assistant", calls=[call])


class CustomCallItem(Part, frozen=True):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def read(self) -> Message:
        call = PastCall(self.call_id, offered_name(self.namespace, self.name), {CUSTOM_INPUT: self.input})
        return Message("assistant", calls=[call])


class CallOutputItem(Part, frozen=True):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def read(self) -> Message:
        return Message.of_parts("tool", (part.read() for part in self.output), call_id=self.call_id)


class ItemReference(Part, frozen=True):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _with_type(given: Any) -> Any:
    if type(given) is dict and given.get("type") is None:
        return given | {"type": "item_reference" if "id" in given and "role" not in given else "message"}
    return given


WholeItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
Item = Annotated[WholeItem | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)]
Input = Annotated[list[Item], FailFast(), or_string(Item, lambda text: {"role": "user", "content": text})]


def read_items(items: Iterable[WholeItem]) -> list[Message]:
    messages: list[Message] = []
    pieces = filter(None, (item.read() for item in items))
    for role, run in groupby(pieces, lambda message: message.role):
        alike = list(run)
        messages += [assistants_turn(alike)] if role == "assistant" else alike
    return messages
