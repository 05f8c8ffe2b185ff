"""Checks the tools that a conversation offers, and describes them where the chat template cannot."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.text.chat.conversation import Conversation, Message, Tool
from jaxinfer.text.checks import brief, plain, refuse
from jaxinfer.text.parsing.calls import write_calls
from jaxinfer.text.parsing.formats import NAME_CHARACTER, CallSyntax
from jaxinfer.text.parsing.parameters import alternatives

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Function:
    name: str
    schema: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class ToolSet:
    tools: list[Any]  # as templates expect them
    functions: list[Function]  # those that may be called
    required: bool  # the answer must be a call
    parallel: bool

    @property
    def restricted(self) -> bool:
        """Whether the model is shown functions that it may not call."""
        return len(self.functions) < len(self.tools)


def read_toolset(conversation: Conversation) -> ToolSet | None:
    """None unless the model may call something."""
    listings = plain([_listing(tool) for tool in conversation.tools], "tools")
    functions = {}
    for place, (tool, listing) in enumerate(zip(conversation.tools, listings, strict=True)):
        if not re.fullmatch(NAME_CHARACTER + "+", tool.name):
            problem = f"must be named by a word without spaces, quotes or brackets, not {brief(tool.name)}"
            raise refuse(f"tools[{place}]", problem)
        if tool.name in functions:
            raise refuse("tools", f"offer the function {brief(tool.name)} twice")
        schema = {"type": "object", **listing["function"]["parameters"]} if tool.parameters else _NO_PARAMETERS
        functions[tool.name] = Function(tool.name, schema, tool.strict)
    allowed = dict.fromkeys(functions if conversation.allowed_tools is None else conversation.allowed_tools)
    for name in allowed:
        if name not in functions:
            raise refuse("tool_choice", f"names {brief(name)}, which is not in tools")
    required = conversation.tool_choice == "required"
    if required and not allowed:
        raise refuse("tool_choice", "is required, but there are no tools")
    if conversation.tool_choice == "none" or not allowed:
        return None
    return ToolSet(listings, [functions[name] for name in allowed], required, conversation.parallel_calls)


def _listing(tool: Tool) -> Mapping[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: value for key, value in fields.items() if value is not None}
    return tool.listing or {"type": "function", "function": function}


def complete_listing(tool: Mapping[str, Any]) -> dict[str, Any]:
    """With all that some templates take for granted: descriptions, parameters, and a type for each of those."""
    function = tool["function"]
    schema = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}

    def complete(entry: Any) -> dict[str, Any]:
        kinds = (option["type"] for option in alternatives(schema, entry) if option.get("type") not in (None, "null"))
        given = entry if isinstance(entry, Mapping) else {}
        return {"type": next(kinds, "string"), **given, "description": given.get("description") or ""}

    if isinstance(schema["properties"], Mapping):
        schema["properties"] = {key: complete(entry) for key, entry in schema["properties"].items()}
    return {**tool, "function": {**function, "description": function.get("description", ""), "parameters": schema}}


def describe_tools(messages: list[Message], tools: list[Any], syntax: CallSyntax) -> list[Message]:
    """Add the tools to the system message."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = write_calls(syntax, [("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
    text = (
        f"You can call these functions when they would help you to answer:\n<tools>\n{listing}\n</tools>\n\n"
        f"Write each call in exactly this form:\n{example}"
    )
    if messages and messages[0].role in ("system", "developer"):
        return [replace(messages[0], text=f"{messages[0].text}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]
