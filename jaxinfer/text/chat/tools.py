"""Checks the tools that a request offers, and describes them where the chat template cannot."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.text.chat.messages import Message, decode_arguments
from jaxinfer.text.checks import brief, expect, optional, plain, refuse
from jaxinfer.text.parsing.calls import write_calls
from jaxinfer.text.parsing.formats import NAME_CHARACTER, CallSyntax
from jaxinfer.text.requests import ChatRequest

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Function:
    name: str
    schema: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class Offer:
    tools: list[Any]  # as the request has them
    functions: list[Function]  # those that may be called
    required: bool  # the answer must be a call
    parallel: bool


def read_offer(request: ChatRequest) -> Offer | None:
    """None unless the model may call something."""
    tools = plain(optional(request.tools, list, "tools") or [], "tools")
    functions = {}
    for place, tool in enumerate(tools):
        function = _function(tool, f"tools[{place}]")
        if function.name in functions:
            raise refuse("tools", f"offer the function {brief(function.name)} twice")
        functions[function.name] = function
    choice = "auto" if request.tool_choice is None else request.tool_choice
    if isinstance(choice, Mapping) and choice.get("type") == "function":
        name = expect(choice.get("function"), dict, "tool_choice.function").get("name")
        if expect(name, str, "tool_choice.function.name") not in functions:
            raise refuse("tool_choice", f"names {brief(name)}, which is not in tools")
        return Offer(tools, [functions[name]], required=True, parallel=False)
    if choice not in ("none", "auto", "required"):
        raise refuse("tool_choice", f"must be none, auto, required or a function, not {brief(choice)}")
    if choice == "required" and not tools:
        raise refuse("tool_choice", "is required, but there are no tools")
    if choice == "none" or not tools:
        return None
    return Offer(tools, list(functions.values()), choice == "required", request.parallel_tool_calls)


def _function(tool: Any, name: str) -> Function:
    if expect(tool, dict, name).get("type") != "function":
        raise refuse(f"{name}.type", f"must be function, not {brief(tool.get('type'))}")
    name += ".function"
    function = expect(tool.get("function"), dict, name)
    if not re.fullmatch(NAME_CHARACTER + "+", expect(function.get("name"), str, f"{name}.name")):
        raise refuse(
            f"{name}.name", f"must be a word without spaces, quotes or brackets, not {brief(function['name'])}"
        )
    optional(function.get("description"), str, f"{name}.description")
    schema = optional(function.get("parameters"), dict, f"{name}.parameters")
    strict = optional(function.get("strict"), bool, f"{name}.strict")
    return Function(function["name"], {"type": "object", **schema} if schema else _NO_PARAMETERS, bool(strict))


def describe_tools(messages: list[Message], tools: list[Any], syntax: CallSyntax) -> list[Message]:
    """Add the tools to the system message."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = write_calls(syntax, [("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
    text = (
        f"You can call these functions when they would help you to answer:\n<tools>\n{listing}\n</tools>\n\n"
        f"Write each call in exactly this form:\n{example}"
    )
    if messages and messages[0]["role"] in ("system", "developer"):
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def spell_out_calls(messages: list[Message], syntax: CallSyntax, keep_results: bool) -> list[Message]:
    """Write past calls into the assistant's text and, unless `keep_results`, their results into a user's."""
    spelled: list[Message] = []
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = write_calls(syntax, [(each["name"], decode_arguments(each["arguments"])) for each in functions])
            message = {**message, "content": f"{message['content']}\n{calls}" if message["content"] else calls}
            del message["tool_calls"]
        elif message["role"] == "tool" and not keep_results:
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            if following and following["role"] == "tool":  # many templates insist that the roles take turns
                continue
            message, results = {"role": "user", "content": "\n".join(results)}, []
        spelled.append(message)
    return spelled
