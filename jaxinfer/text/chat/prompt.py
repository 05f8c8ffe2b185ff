"""Renders a chat request as text, and cuts that text into tokens and images."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from jaxinfer.engine.request import Image
from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat.messages import IMAGE, IMAGE_SPELLING, SEAM, Message, read_conversation
from jaxinfer.text.chat.template import Template
from jaxinfer.text.chat.tools import Offer, describe_tools, spell_out_calls
from jaxinfer.text.checks import optional, plain, refuse, unicode
from jaxinfer.text.model import TextModel
from jaxinfer.text.parsing.formats import TOOL_FORMATS
from jaxinfer.text.requests import ChatRequest

if TYPE_CHECKING:
    from jaxinfer.layers.config import VisionConfig

_RESERVED = ("messages", "tools", "add_generation_prompt", "chat_template")
_BREAKS = re.compile(f"([{IMAGE}{SEAM}])")


@dataclass(frozen=True)
class ChatPrompt:
    marked: str  # holds IMAGE and SEAM
    turn: str  # the end of it, after the last finished message; worked out only for models that reason
    images: list[Any]

    @property
    def text(self) -> str:
        return unicode(self.marked.replace(SEAM, "").replace(IMAGE, IMAGE_SPELLING), "messages")


def render_chat(model: TextModel, request: ChatRequest, offer: Offer | None, vision: bool) -> ChatPrompt:
    template = model.template(with_tools=offer is not None)
    conversation = read_conversation(request.messages, vision)
    messages, prefix = conversation.messages, ""
    if request.continue_final_message:
        if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            raise refuse("continue_final_message", "needs the last message to be an assistant's text")
        messages, prefix = messages[:-1], messages[-1]["content"]
    variables = _variables(request)

    def render(messages: list[Message]) -> str:
        if template.knows_tools:
            return template.render(messages, offer.tools if offer else None, variables)
        return _render_with_own_tools(model, template, messages, offer, variables)

    text = turn = render(messages)
    if messages and model.reads_turn:
        # Markers inside messages must not count. Only what follows the last one is unmoved when that one grows.
        probe = render([*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + SEAM}])
        turn = commonprefix([text[::-1], probe[::-1]])[::-1]  # noqa: RUF071
    return ChatPrompt(text + prefix, turn + prefix, conversation.images)


def _variables(request: ChatRequest) -> dict[str, Any]:
    given = plain(optional(request.chat_template_kwargs, dict, "chat_template_kwargs") or {}, "chat_template_kwargs")
    for name in _RESERVED:
        if name in given:
            raise refuse("chat_template_kwargs", f"may not replace {name}")
    effort = plain(optional(request.reasoning_effort, str, "reasoning_effort"), "reasoning_effort")
    if effort is None:
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none", **given}


def _render_with_own_tools(
    model: TextModel, template: Template, messages: list[Message], offer: Offer | None, variables: Mapping[str, Any]
) -> str:
    syntax = (model.tool_format or TOOL_FORMATS["hermes"]).syntaxes[0]
    messages = spell_out_calls(messages, syntax, keep_results=model.style.tool_role)
    if offer is None:
        return template.render(messages, None, variables)
    described = describe_tools(messages, offer.tools, syntax)
    try:
        return template.render(described, None, variables)
    except InvalidRequest:  # some templates take no system message
        if len(described) == len(messages) or not messages:
            raise
        system, first, *rest = described
        first = {**first, "content": f"{system['content']}\n\n{first['content']}"}
        return template.render([first, *rest], None, variables)


def encode_chat(
    model: TextModel, prompt: ChatPrompt, limit: int, vision: VisionConfig | None, local_images: bool
) -> tuple[list[int], tuple[Image, ...]]:
    """Id 0 holds the place of each image embedding."""
    if prompt.marked.count(IMAGE) != len(prompt.images):
        raise refuse("messages", "hold images that the chat template left out or repeated")
    tokens: list[int] = []
    starts = []
    for place, part in enumerate(_BREAKS.split(prompt.marked)):
        if part == IMAGE and vision:
            starts.append(len(tokens))
            tokens += [0] * vision.tokens
        elif part != SEAM:
            tokens += model.encode(part, limit, "messages", add_special=place == 0 and model.style.add_bos)
        if len(tokens) > limit:
            raise model.too_long(limit, "messages")
    if not starts or vision is None:
        return tokens, ()
    from jaxinfer.text.chat.images import read_pixels

    pixels = (read_pixels(source, vision, local_images) for source in prompt.images)
    return tokens, tuple(map(Image, starts, pixels))
