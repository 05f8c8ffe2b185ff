"""The body of `POST /v1/messages`, as a chat request."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Tag

from jaxinfer.text.chat.conversation import Conversation, Tool
from jaxinfer.text.checks import optional, refuse
from jaxinfer.text.requests import ChatRequest
from jaxinfer_serving.wire.anthropic.blocks import System, Turn, read_system, read_turns
from jaxinfer_serving.wire.bodies import HARMLESS, Part, by_type
from jaxinfer_serving.wire.translation import ChatLikeBody

MESSAGES = "/v1/messages"
OWN_NAMES = {"response_format": "output_config.format", "stop": "stop_sequences", "thinking_budget": "thinking"}


class ClientTool(Part, frozen=True):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ServerTool(Part, frozen=True):
    """One that the provider would run, or whose schema only its own models know. The model is not offered it."""

    type: str


AnyTool = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[ServerTool, Tag("other")], by_type(("custom",), absent="custom")
]


class ToolMode(Part, frozen=True):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ForcedTool(Part, frozen=True):
    type: Literal["tool"]
    name: str


class Thinking(Part, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Part, frozen=True):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part, frozen=True, extra="allow"):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class TokenCountRequest(ChatLikeBody, frozen=True):
    harmless: ClassVar[frozenset[str]] = HARMLESS | {"cache_control", "context_management", "inference_geo", "speed"}

    messages: list[Turn] = Field(
        min_length=1, fail_fast=True, description="A last one of the assistant's is continued."
    )
    system: System = Field([])
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: ToolMode | ForcedTool = Field(ToolMode(type="auto"), discriminator="type")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older place of output_config.format.")

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def ignored(self) -> list[str]:
        hosted = [f"tools.{tool.type}" for tool in self.tools if isinstance(tool, ServerTool)]
        unknown = [f"output_config.{name}" for name in self.output_config.model_extra or ()]
        displaced = ["output_format"] if self.output_format and self.output_config.format else []
        return [*super().ignored(), *hosted, *unknown, *displaced]

    def chat(self, model_reasons: bool, strict: bool, max_tokens: int | None = None) -> ChatRequest:
        conversation, output = self._conversation(), self.output_config.format or self.output_format
        if conversation.messages and conversation.messages[-1].calls:
            raise refuse("messages", "must not end with a tool_use; add a user's message with its tool_result")
        request = self.as_chat(
            conversation,
            strict,
            max_completion_tokens=max_tokens,
            n_predict=max_tokens,
            stop=self.stop_sequences,
            continue_final_message=self.messages[-1].role == "assistant" or None,
            thinking_budget=self.thinking.budget_tokens if self.thinks and model_reasons else None,
            reasoning_effort=self.output_config.effort,
            response_format=output and {"type": "json_schema", "json_schema": {"schema": output.json_schema}},
        )
        given = optional(request.chat_template_kwargs, dict, "chat_template_kwargs") or {}
        return replace(request, chat_template_kwargs={"enable_thinking": self.thinks, "thinking": self.thinks, **given})

    def _conversation(self) -> Conversation:
        offered = [tool for tool in self.tools if isinstance(tool, ClientTool)]
        conversation = Conversation(
            [*read_system(self.system), *read_turns(self.messages)],
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in offered],
        )
        choice = self.tool_choice
        if isinstance(choice, ForcedTool):
            return replace(conversation, tool_choice="required", allowed_tools=[choice.name], parallel_calls=False)
        mode: Any = "required" if choice.type == "any" else choice.type
        return replace(conversation, tool_choice=mode, parallel_calls=not choice.disable_parallel_tool_use)


class MessageRequest(TokenCountRequest, frozen=True):
    max_tokens: int = Field(ge=0, description="Cut to fit the context. 0 only fills the prefix cache.")
