"""A request's tools and its choice among them. The model sees each one that it can call as a function."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat.conversation import Conversation, Tool
from jaxinfer_serving.wire.bodies import Part, by_type

CUSTOM_INPUT = "input"  # the one parameter of a custom tool's function
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


def offered_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Part, frozen=True, extra="allow"):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def read(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class CustomFormat(Part, frozen=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Part, frozen=True, extra="allow"):
    """Takes free text. Its grammar is shown to the model, and not enforced."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomFormat | None = None

    def read(self) -> Tool:
        description = self.description
        if self.format and self.format.type == "grammar":
            description += f"\n\nThe input must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(self.name, description.strip() or None, _CUSTOM_PARAMETERS)


class Namespace(Part, frozen=True, extra="allow"):
    type: Literal["namespace"]
    name: str = Field(max_length=256)
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(fail_fast=True)


class HostedTool(Part, frozen=True, extra="allow"):
    """One that the provider would run, or that has its own kind of item. The model is not offered it."""

    type: str


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("other")],
    by_type(("function", "custom", "namespace")),
]


class Offer(NamedTuple):
    """A function that the model sees, and how the client knows it."""

    tool: Tool
    name: str
    namespace: str | None = None
    custom: bool = False


def offers(tools: Sequence[AnyTool]) -> Iterator[Offer]:
    for each in tools:
        if isinstance(each, FunctionTool | CustomTool):
            yield Offer(each.read(), each.name, custom=each.type == "custom")
        elif isinstance(each, Namespace):
            for place, member in enumerate(each.tools):
                tool = replace(member.read(), name=offered_name(each.name, member.name))
                if place == 0 and each.description:  # said once for them all
                    tool = replace(tool, description=f"{each.description}\n\n{tool.description or ''}".strip())
                yield Offer(tool, member.name, each.name, member.type == "custom")


class NamedTool(Part, frozen=True, extra="allow"):
    type: str
    name: str = ""
    namespace: str | None = None

    @property
    def offered(self) -> str | None:
        return offered_name(self.namespace, self.name) if self.type in ("function", "custom") else None


class AllowedTools(Part, frozen=True):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(fail_fast=True)


def _kind_of_choice(given: Any) -> str:
    if isinstance(given, dict | Part):
        return "allowed_tools" if dict(given).get("type") == "allowed_tools" else "named"
    return "mode"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[AllowedTools, Tag("allowed_tools")]
    | Annotated[NamedTool, Tag("named")],
    Discriminator(_kind_of_choice),
]


def with_tool_choice(conversation: Conversation, choice: ToolChoice) -> Conversation:
    if isinstance(choice, AllowedTools):
        allowed = [tool.offered for tool in choice.tools if tool.offered is not None]
        return replace(conversation, tool_choice=choice.mode, allowed_tools=allowed)
    if not isinstance(choice, NamedTool):
        return replace(conversation, tool_choice=choice)
    if choice.offered is None:
        message = (
            f"tool_choice forces a tool of type {choice.type!r:.80}, but only function and custom tools are offered"
        )
        raise InvalidRequest(message, "tool_choice")
    return replace(conversation, tool_choice="required", allowed_tools=[choice.offered], parallel_calls=False)
