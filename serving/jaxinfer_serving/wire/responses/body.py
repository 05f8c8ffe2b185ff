"""The body of `POST /v1/responses`, as a chat request."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import MAX_LOGPROBS
from jaxinfer.text.body import TOKEN_LIMITS
from jaxinfer.text.chat.conversation import Conversation, Message
from jaxinfer.text.requests import ChatRequest
from jaxinfer_serving.wire.bodies import HARMLESS, Part
from jaxinfer_serving.wire.responses.items import Input, WholeItem, read_items
from jaxinfer_serving.wire.responses.tools import AnyTool, HostedTool, ToolChoice, offers, with_tool_choice
from jaxinfer_serving.wire.translation import ChatLikeBody, Json

RESPONSES = "/v1/responses"
OWN_NAMES = {"messages": "input", "prompt": "input", "response_format": "text.format"}

_LOGPROBS = "message.output_text.logprobs"
_UNSUPPORTED = {
    "background": "use stream, or a batch",
    "conversation": "use previous_response_id",
    "prompt": "no templates are stored here, so use instructions",
}


class ReasoningOptions(Part, frozen=True, extra="allow"):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class TextFormat(Part, frozen=True, extra="allow"):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False

    def in_chats_form(self) -> Json | None:
        if self.type == "json_schema":
            return {"type": self.type, "json_schema": {"schema": self.json_schema, "strict": self.strict}}
        return {"type": self.type} if self.type == "json_object" else None


class TextOptions(Part, frozen=True, extra="allow"):
    format: TextFormat = TextFormat()


class ResponseRequest(ChatLikeBody, frozen=True):
    harmless: ClassVar[frozenset[str]] = HARMLESS | {"client_metadata", "stream_options", *_UNSUPPORTED}

    input: Input = Field([], description="A user's message, or a list of items.")
    instructions: str | None = Field(None, description="A leading system message. Later responses do not inherit it.")
    previous_response_id: str | None = Field(None, description="A stored response, whose items go before `input`.")
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = Field([], fail_fast=True, description=f"Only {_LOGPROBS} has an effect.")
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    truncation: Literal["auto", "disabled"] = Field("disabled", description="A prompt that is too long is refused.")
    metadata: dict[str, Any] = Field({})

    def ignored(self) -> list[str]:
        hosted = [f"tools.{tool.type}" for tool in self.tools if isinstance(tool, HostedTool)]
        return [*super().ignored(), *hosted, *(["truncation"] if self.truncation == "auto" else [])]

    def refuse_unsupported(self) -> None:
        for name, advice in _UNSUPPORTED.items():
            if (self.model_extra or {}).get(name):
                raise InvalidRequest(f"{name} is not supported; {advice}", name)

    def chat(self, items: Sequence[WholeItem], strict: bool) -> ChatRequest:
        """`items` are those of earlier responses, and then the input's."""
        system = [Message("system", self.instructions)] if self.instructions else []
        tools = [offer.tool for offer in offers(self.tools)]
        conversation = Conversation([*system, *read_items(items)], tools, parallel_calls=self.parallel_tool_calls)
        wants_logprobs = _LOGPROBS in self.include or self.top_logprobs > 0
        return self.as_chat(
            with_tool_choice(conversation, self.tool_choice),
            strict,
            **dict.fromkeys(TOKEN_LIMITS, self.max_output_tokens),
            reasoning_effort=self.reasoning.effort,
            response_format=self.text.format.in_chats_form(),
            logprobs=wants_logprobs,
            top_logprobs=self.top_logprobs if wants_logprobs else None,
        )

    def repeated(self) -> Json:
        """The fields that a reply repeats."""
        plain = (
            "instructions",
            "previous_response_id",
            "store",
            "max_output_tokens",
            "parallel_tool_calls",
            "metadata",
        )
        nested = self.model_dump(
            include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True, exclude_unset=True
        )
        defaults: Json = {"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}, "reasoning": None}
        return {name: getattr(self, name) for name in plain} | defaults | nested
