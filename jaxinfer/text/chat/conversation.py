"""A chat in no protocol's own shape. Each wire protocol reads its request into a `Conversation`.

A reader checks the types of what it reads. What is wrong in any protocol, such as a repeated tool, is refused later.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, Self

from jaxinfer.text.checks import unicode

Json = Mapping[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]

# Input may hold no lone surrogate, so no client can forge these two.
IMAGE = "\ud800"  # where an image goes
SEAM = "\ud801"  # the text on either side is tokenized apart
IMAGE_SPELLING = "<image_placeholder>"


@dataclass(frozen=True)
class Image:
    source: Any  # a data: URL; or, where the request allows local images, a path or a PIL image


@dataclass(frozen=True)
class PastCall:
    id: str | None
    name: str
    arguments: str | Json  # an object, or its JSON text


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""  # holds an IMAGE for each of `images`
    reasoning: str = ""  # an assistant's
    calls: Sequence[PastCall] = ()  # an assistant's
    call_id: str | None = None  # the call that a tool's message answers
    images: Sequence[Image] = ()  # a user's or a tool's; `of_parts` sets them
    extra: Json = field(default_factory=dict)  # further keys for the template, such as `name`

    @classmethod
    def of_parts(cls, role: Role, parts: Iterable[str | Image], **fields: Any) -> Self:
        """Texts and images, in order. A line break goes between two texts."""
        pieces: list[str] = []
        images = []
        for are_images, run in groupby(parts, lambda part: isinstance(part, Image)):
            alike: list[Any] = list(run)
            pieces.append(IMAGE * len(alike) if are_images else "\n".join(unicode(text, "messages") for text in alike))
            images += alike if are_images else []
        return cls(role, "".join(pieces), images=images, **fields)

    def arranged(self, own_lines: bool) -> Self:
        """With its images where its text asks for them, or else perhaps on lines of their own."""
        words = list(filter(None, self.text.split(IMAGE))) if self.images else []
        if self.images and self.text.count(IMAGE_SPELLING) == len(self.images):
            return replace(self, text="\n".join(words).replace(IMAGE_SPELLING, IMAGE))
        if not (self.images and own_lines):
            return self
        if len(self.images) == 1:  # a model without a template for images was trained with its image first
            return replace(self, text="\n".join([IMAGE, *words]))
        return replace(self, text="\n".join(in_parts(self.text)))


def in_parts(text: str) -> list[str]:
    """Each IMAGE, and the texts between them."""
    return list(filter(None, re.split(f"({IMAGE})", text)))


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    strict: bool = False
    listing: Json | None = None  # what the template is given, if not made of the fields above


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # only these may be called, though the model is shown all
    parallel_calls: bool = True  # to force one function: "required", its name alone allowed, and False here
    # False joins neighbouring messages of one role, and keeps a template from moving a late system message to the top,
    # which would defeat the prefix cache. True does either only where the template would refuse or lose a message.
    verbatim: bool = False
