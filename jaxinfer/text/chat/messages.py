"""Checks a conversation and puts it in the shape that chat templates expect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.text.checks import brief, expect, optional, parse_json, plain, refuse, unicode

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_IMAGES = 16

# Input may hold no lone surrogate, so no client can forge these two.
IMAGE = "\ud800"  # where an image goes
SEAM = "\ud801"  # the text on either side is tokenized apart
IMAGE_SPELLING = "<image_placeholder>"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    images: list[Any]  # not yet decoded; one for each IMAGE in the messages


def read_conversation(messages: Any, vision: bool) -> Conversation:
    if not expect(messages, list, "messages"):
        raise refuse("messages", "must not be empty")
    images: list[Any] = []
    checked = [_message(message, f"messages[{place}]", images) for place, message in enumerate(messages)]
    if images and not vision:
        raise refuse("messages", "hold an image, but this model reads only text")
    if len(images) > MAX_IMAGES:
        raise refuse("messages", f"hold {len(images)} images; the limit is {MAX_IMAGES}")
    return Conversation(checked, images)


def _message(given: Any, name: str, images: list[Any]) -> Message:
    if hasattr(given, "model_dump"):  # a reply from the openai package
        given = given.model_dump()
    fields = {key: value for key, value in expect(given, dict, name).items() if value is not None}
    message = plain({**fields, "content": ""}, name)
    role, content = message.get("role"), fields.get("content")
    if role not in ROLES:
        raise refuse(f"{name}.role", f"must be one of {', '.join(ROLES)}, not {brief(role)}")
    if "audio" in message:
        raise refuse(f"{name}.audio", "is not supported")
    if isinstance(content, list | tuple):
        message["content"] = _join_parts(content, f"{name}.content", images if role == "user" else None)
    elif content is not None or role != "assistant":
        message["content"] = plain(expect(content, str, f"{name}.content"), f"{name}.content")
    if role == "tool":
        expect(message.get("tool_call_id"), str, f"{name}.tool_call_id")
    for key in ("reasoning", "reasoning_content"):
        if reasoning := optional(message.pop(key, None), str, f"{name}.{key}"):
            message["thinking"] = reasoning
    if "thinking" in message:  # gpt-oss's name for it
        message["reasoning_content"] = message["thinking"]
    if calls := optional(message.pop("tool_calls", None), list, f"{name}.tool_calls"):
        if role != "assistant":
            raise refuse(f"{name}.tool_calls", f"belongs in an assistant's message, not a {role}'s")
        message["tool_calls"] = [_call(call, f"{name}.tool_calls[{place}]") for place, call in enumerate(calls)]
    return message


def _join_parts(parts: Any, name: str, images: list[Any] | None) -> str:
    texts = []
    for place, part in enumerate(parts):
        where = f"{name}[{place}]"
        kind = expect(part, dict, where).get("type")
        if kind in ("text", "refusal"):
            texts.append(unicode(expect(part.get(kind), str, f"{where}.{kind}"), where))
        elif kind in ("image_url", "image") and images is not None:
            image = part.get(kind)
            images.append(image.get("url") if isinstance(image, Mapping) else image)
            texts.append(IMAGE)
        else:
            raise refuse(f"{where}.type", f"must be text or, in a user's message, image_url; not {brief(kind)}")
    count, words = texts.count(IMAGE), [text for text in texts if text != IMAGE]
    if count and sum(text.count(IMAGE_SPELLING) for text in words) == count:  # the text says where they go
        return "\n".join(words).replace(IMAGE_SPELLING, IMAGE)
    return "\n".join([IMAGE, *words] if count == 1 else texts)  # the model was trained with its image first


def _call(call: Any, name: str) -> Message:
    function = expect(expect(call, dict, name).get("function"), dict, f"{name}.function")
    expect(function.get("name"), str, f"{name}.function.name")
    optional(call.get("id"), str, f"{name}.id")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        expect(arguments, str, f"{name}.function.arguments")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def decode_arguments(arguments: Any) -> Any:
    """A past call's arguments as an object. Text that is not one stays text, or one bad call would end the chat."""
    try:
        decoded = plain(parse_json(arguments), "messages") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments
    return decoded if isinstance(decoded, dict) else arguments
