"""Renders a conversation as text, and cuts that text into tokens."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from os.path import commonprefix
from typing import Any

from jaxinfer.engine.request import Image
from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat.conversation import IMAGE, IMAGE_SPELLING, SEAM, Conversation, Message, PastCall
from jaxinfer.text.chat.fitting import FittedTemplate
from jaxinfer.text.chat.images import ImageReader, View
from jaxinfer.text.chat.template import decode_arguments, template_variables
from jaxinfer.text.chat.tools import ToolSet
from jaxinfer.text.checks import expect, optional, plain, refuse, unicode
from jaxinfer.text.model import TextModel
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import ChatRequest
from jaxinfer.text.tokenizer.guard import guard, unguard

Guard = Callable[[Any, Container[str]], Any]
"""Makes a client's JSON value safe to render, but for the special tokens that are exempt."""


@dataclass(frozen=True)
class ChatPrompt:
    marked: str  # holds IMAGE, SEAM and guards
    turn: str  # the end of it, after the last finished message; worked out only for models that reason
    images: list[Any]  # not yet decoded
    marker: str = IMAGE  # stands in the text for each

    @property
    def text(self) -> str:
        return unicode(unguard(self.marked).replace(SEAM, "").replace(IMAGE, IMAGE_SPELLING), "messages")


def render_chat(
    model: TextModel,
    request: ChatRequest,
    conversation: Conversation,
    toolset: ToolSet | None,
    reader: ImageReader,
    pause: Pause,
) -> ChatPrompt:
    shows_images = reader.vision is not None and any(message.images for message in conversation.messages)
    template = model.template(with_tools=toolset is not None, with_images=shows_images)
    if not conversation.messages:
        raise refuse("messages", "must not be empty")
    parse_special = optional(request.parse_special, bool, "parse_special")
    parse_special = model.parse_special if parse_special is None else parse_special

    def protect(value: Any, exempt: Container[str] = ()) -> Any:
        return value if parse_special else guard(value, model.tokenizer.special_pattern, exempt)

    messages, prefix = list(conversation.messages), ""
    if request.continue_final_message:
        if messages[-1].role != "assistant" or messages[-1].calls:
            raise refuse("continue_final_message", "needs the last message to be an assistant's text")
        prefix = protect(unicode(messages.pop().text, "messages"), model.marker_tokens)
    # An assistant's text holds markers if its reasoning was not separated. gpt-oss's would open another role's turn.
    own_markers = () if model.harmony else model.marker_tokens
    vision, marker = reader.vision is not None, reader.vision and reader.vision.marker
    for place, message in enumerate(messages):
        message = message.arranged(own_lines=not marker or message.role == "tool")
        messages[place] = _protected(message, protect, own_markers if message.role == "assistant" else ())
        pause()
    messages = list(_without_images_in_results(messages, vision, own_lines=not marker))
    images = [image.source for message in messages for image in message.images]
    reader.check_count(len(images))
    if not marker:  # the template is given text alone, which holds IMAGE
        messages = [replace(message, images=()) if message.images else message for message in messages]
    tools = protect(toolset.tools) if toolset else None
    given = {**model.variables, **_variables(request), **_documents(request, template)}
    variables = {name: value if name.endswith("_token") else protect(value) for name, value in given.items()}
    variables["add_generation_prompt"] = request.add_generation_prompt or request.continue_final_message

    def render(messages: list[Message]) -> str:
        pause()
        try:
            return template.render(messages, tools, variables, conversation.verbatim)
        except InvalidRequest as error:
            if not request.documents:
                raise
            template.render(messages, tools, variables | {"documents": None}, conversation.verbatim)
            raise refuse("documents", f"cannot be shown: {error}") from None

    text = turn = render(messages)
    if messages and model.reads_turn:
        # Markers inside messages must not count. Only what follows the last one is unmoved when that one grows.
        probe = render([*messages[:-1], replace(messages[-1], text=messages[-1].text + SEAM)])
        turn = commonprefix([text[::-1], probe[::-1]])[::-1]  # noqa: RUF071
    return ChatPrompt(text + prefix, turn + prefix, images, marker if marker and images else IMAGE)


def _protected(message: Message, protect: Guard, exempt: Container[str]) -> Message:
    def checked(value: Any) -> Any:
        return protect(plain(value, "messages"), ())

    def checked_call(call: PastCall) -> PastCall:
        decoded = plain(decode_arguments(call.arguments), "messages")  # JSON's escapes could hide a spelling
        arguments = checked(call.arguments if protect(decoded, ()) == decoded else decoded)
        return PastCall(checked(call.id), checked(call.name), arguments)

    unicode(message.text.replace(IMAGE, "", len(message.images)), "messages")
    return replace(
        message,
        text=protect(message.text, exempt),
        reasoning=checked(message.reasoning),
        calls=[checked_call(call) for call in message.calls],
        call_id=checked(message.call_id),
        extra=checked(message.extra),
    )


def _without_images_in_results(messages: list[Message], vision: bool, own_lines: bool) -> Iterator[Message]:
    """Models see images only in a user's message, so they follow the results in one."""
    note = "[an image, shown below]" if vision else "[an image, which this model cannot see]"
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        images = [image for message in run for image in message.images] if role == "tool" else []
        yield from (replace(each, text=each.text.replace(IMAGE, note), images=()) if images else each for each in run)
        if images and vision:
            yield Message.of_parts("user", images).arranged(own_lines)


def _variables(request: ChatRequest) -> dict[str, Any]:
    given = template_variables(request.chat_template_kwargs, "chat_template_kwargs")
    effort = plain(optional(request.reasoning_effort, str, "reasoning_effort"), "reasoning_effort")
    if effort is None:
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none", **given}


def _documents(request: ChatRequest, template: FittedTemplate) -> dict[str, Any]:
    if not (documents := plain(optional(request.documents, list, "documents"), "documents")):
        return {}
    if not template.knows_documents:
        raise refuse("documents", "cannot be shown by this chat template; put them in a message")
    if "documents" in (request.chat_template_kwargs or ()):
        raise refuse("documents", "are in chat_template_kwargs too; send them once")
    return {"documents": [expect(each, dict, f"documents[{place}]") for place, each in enumerate(documents)]}


def encode_chat(
    model: TextModel, prompt: ChatPrompt, limit: int, add_special: bool, read: Callable[[Any], list[str | View]]
) -> tuple[list[int], list[Image]]:
    """`read` says what replaces each image. Its texts are tokenized together with their neighbours."""
    first, *texts = prompt.marked.split(prompt.marker)
    if len(texts) != len(prompt.images):
        raise refuse("messages", "hold images that the chat template left out or repeated")
    tokens: list[int] = []
    images: list[Image] = []

    def add_text(text: str) -> None:
        for place, part in enumerate(text.split(SEAM)):
            opens = place == 0 and not images
            tokens.extend(model.encode(part, limit, "messages", opens and (add_special or model.style.add_bos)))
            if len(tokens) > limit:
                raise model.too_long(limit, "messages")

    pending = first
    for source, text in zip(prompt.images, texts, strict=True):
        for piece in [*read(source), text]:
            if isinstance(piece, str):
                pending += piece
                continue
            add_text(pending)
            images.append(Image(len(tokens), piece.pixels))
            tokens += piece.placeholders
            pending = ""
    add_text(pending)
    return tokens, images
