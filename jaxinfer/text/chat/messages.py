"""Reads the messages and tools of OpenAI's chat protocol, which `LLM.chat` takes too, into a `Conversation`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from jaxinfer.text.chat.conversation import Conversation, Image, Message, PastCall, Role, Tool
from jaxinfer.text.checks import brief, expect, optional, plain, refuse, unicode
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import ChatRequest

_ROLES = get_args(Role)


def read_conversation(request: ChatRequest, pause: Pause) -> Conversation:
    if request.conversation is not None:
        if request.messages or request.tools or request.tool_choice is not None or not request.parallel_tool_calls:
            raise refuse("conversation", "holds the messages and the tools, so neither may be given beside it")
        return request.conversation
    listed = plain(optional(request.tools, list, "tools") or [], "tools")
    tools = [_tool(tool, f"tools[{place}]") for place, tool in enumerate(listed)]
    messages = []
    for place, message in enumerate(expect(request.messages, list, "messages")):
        messages.append(_message(message, f"messages[{place}]"))
        pause()
    conversation = Conversation(messages, tools, parallel_calls=request.parallel_tool_calls, verbatim=True)
    return _with_tool_choice(conversation, "auto" if request.tool_choice is None else request.tool_choice)


def _with_tool_choice(conversation: Conversation, choice: Any) -> Conversation:
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    if kind == "function":
        name = _function_name(choice, "tool_choice")
        return replace(conversation, tool_choice="required", allowed_tools=[name], parallel_calls=False)
    if kind == "allowed_tools":
        where = "tool_choice.allowed_tools"
        allowed = expect(choice.get("allowed_tools"), dict, where)
        names = [
            _function_name(each, f"{where}.tools") for each in expect(allowed.get("tools"), list, f"{where}.tools")
        ]
        conversation, choice = replace(conversation, allowed_tools=names), allowed.get("mode", "auto")
    if choice not in ("none", "auto", "required"):
        raise refuse("tool_choice", f"must be none, auto, required or a function, not {brief(choice)}")
    return replace(conversation, tool_choice=choice)


def _function_name(holder: Any, name: str) -> str:
    function = expect(expect(holder, dict, name).get("function"), dict, f"{name}.function")
    return expect(function.get("name"), str, f"{name}.function.name")


def _tool(tool: Any, name: str) -> Tool:
    if expect(tool, dict, name).get("type") != "function":
        raise refuse(f"{name}.type", f"must be function, not {brief(tool.get('type'))}")
    called, where = _function_name(tool, name), f"{name}.function"
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return Tool(
        called,
        optional(function.get("description"), str, f"{where}.description"),
        optional(function.get("parameters"), dict, f"{where}.parameters"),
        bool(optional(function.get("strict"), bool, f"{where}.strict")),
        listing={**tool, "function": function},
    )


def _message(given: Any, name: str) -> Message:
    if hasattr(given, "model_dump"):  # a reply from the openai package
        given = given.model_dump()
    fields = {key: value for key, value in expect(given, dict, name).items() if value is not None}
    content = fields.pop("content", None)
    fields = plain(fields, name)
    role = fields.pop("role", None)
    if role not in _ROLES:
        raise refuse(f"{name}.role", f"must be one of {', '.join(_ROLES)}, not {brief(role)}")
    if "audio" in fields:
        raise refuse(f"{name}.audio", "is not supported")
    parts: list[str | Image] = []
    if isinstance(content, list | tuple):
        parts = [_part(part, f"{name}.content[{place}]", role) for place, part in enumerate(content)]
    elif content is not None or role != "assistant":
        parts = [plain(expect(content, str, f"{name}.content"), f"{name}.content")]
    call_id = expect(fields.pop("tool_call_id", None), str, f"{name}.tool_call_id") if role == "tool" else None
    thoughts = [optional(fields.pop(key, None), str, f"{name}.{key}") for key in ("reasoning_content", "reasoning")]
    if isinstance(fields.get("thinking"), str):  # gpt-oss's name for it
        thoughts.append(fields.pop("thinking"))
    listed = optional(fields.pop("tool_calls", None), list, f"{name}.tool_calls") or []
    if listed and role != "assistant":
        raise refuse(f"{name}.tool_calls", f"belongs in an assistant's message, not a {role}'s")
    calls = [_call(call, f"{name}.tool_calls[{place}]") for place, call in enumerate(listed)]
    reasoning = next(filter(None, thoughts), "")
    return Message.of_parts(role, parts, reasoning=reasoning, calls=calls, call_id=call_id, extra=fields)


def _part(part: Any, name: str, role: Role) -> str | Image:
    kind = expect(part, dict, name).get("type")
    if kind in ("text", "refusal"):
        return unicode(expect(part.get(kind), str, f"{name}.{kind}"), name)
    if kind in ("image_url", "image") and role in ("user", "tool"):
        image = part.get(kind)
        return Image(image.get("url") if isinstance(image, Mapping) else image)
    raise refuse(f"{name}.type", f"must be text or, in a user's or a tool's message, image_url; not {brief(kind)}")


def _call(call: Any, name: str) -> PastCall:
    called = _function_name(call, name)
    arguments = call["function"].get("arguments") or {}
    if not isinstance(arguments, dict):
        expect(arguments, str, f"{name}.function.arguments")
    return PastCall(optional(call.get("id"), str, f"{name}.id"), called, arguments)
