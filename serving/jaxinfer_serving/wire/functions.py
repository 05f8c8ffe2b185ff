"""OpenAI's older form of tools, `functions` and `function_call`, read as the newer one."""

from typing import Any

from jaxinfer.text.body import is_blank
from jaxinfer.text.checks import brief, expect, refuse

Json = dict[str, Any]

LEGACY_NAMES = {"tools": "functions", "tool_choice": "function_call"}


def uses_functions(fields: Json) -> bool:
    return not is_blank(fields.get("functions"))


def with_tools(fields: Json) -> Json:
    """A chat's fields, with the older form rewritten wherever it is used."""
    if isinstance(fields.get("messages"), list):
        fields = fields | {"messages": _with_tool_calls(fields["messages"])}
    if not uses_functions(fields):
        return fields
    if fields.get("tools"):
        raise refuse("functions", "is the older form of tools; send one of them")
    tools = [{"type": "function", "function": each} for each in expect(fields["functions"], list, "functions")]
    choice = fields.get("function_call", fields.get("tool_choice"))
    if isinstance(fields.get("function_call"), dict):
        choice = {"type": "function", "function": choice}
    elif fields.get("function_call") not in (None, "none", "auto"):
        raise refuse("function_call", f"must be none, auto or an object with a name, not {brief(choice)}")
    return fields | {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}


def _with_tool_calls(messages: list[Any]) -> list[Any]:
    """These calls have no ids, so each is named after its place, and a result answers the latest."""
    rewritten, call_id = [], "call00000"
    for place, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        if role == "assistant" and _is_call(call := message.get("function_call")) and not message.get("tool_calls"):
            call_id = f"call{place:05}"
            calls = [{"id": call_id, "type": "function", "function": call}]
            message = message | {"function_call": None, "tool_calls": calls}
        elif role == "function":
            content = message.get("content")
            message = message | {"role": "tool", "tool_call_id": call_id, "content": "" if content is None else content}
        rewritten.append(message)
    return rewritten


def _is_call(call: Any) -> bool:
    return (
        isinstance(call, dict) and type(call.get("name")) is str and isinstance(call.get("arguments", ""), str | dict)
    )
