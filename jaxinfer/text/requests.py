"""What a front end asks of the pipeline. Fields have the names and shapes of OpenAI's protocol and its extensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jaxinfer.sampling import SamplingParams
from jaxinfer.text.checks import expect, optional, refuse

Prompt = str | Sequence[int]
Json = Mapping[str, Any]

TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
_ALIASES = {"no_stop_trim": "include_stop_str_in_output", "ebnf": "grammar"}
_NOT_ON_THE_WIRE = ("params", "local_images")


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What chats and completions share. At most one of the last four fields may constrain the output."""

    params: SamplingParams = field(default_factory=SamplingParams)
    no_stop_trim: bool = False  # keep the stop string or the stop token's text
    skip_special_tokens: bool = True
    response_format: Json | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.params, SamplingParams):
            raise refuse("params", f"must be a SamplingParams, not {type(self.params).__name__}")
        for flag in fields(self):
            if flag.type is bool:
                expect(getattr(self, flag.name), bool, flag.name)

    @classmethod
    def _from_wire(cls, body: Json, **sampling: Any) -> Self:
        given: dict[str, Any] = {}
        for name in (each.name for each in fields(cls) if each.name not in _NOT_ON_THE_WIRE):
            value, alias = body.get(name), body.get(_ALIASES.get(name, name))
            if value is not None and alias is not None and value is not alias and value != alias:
                raise refuse(name, f"and its alias {_ALIASES[name]} differ; send one of them")
            if value is not None or alias is not None:
                given[name] = alias if value is None else value
        return cls(params=SamplingParams.from_wire({**body, **sampling}), **given)


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Generation):
    messages: Sequence[Json] = ()
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    local_images: bool = False  # images may be paths or PIL images; never set this for input from the network

    @classmethod
    def from_wire(cls, body: Json) -> Self:
        """Read a chat completion's JSON body, sampling fields included. Unknown fields are ignored."""
        logprobs = optional(body.get("logprobs"), bool, "logprobs")
        top = optional(body.get("top_logprobs"), int, "top_logprobs")
        if top is not None and not logprobs:
            raise refuse("top_logprobs", "needs logprobs to be true")
        if top is not None and not 0 <= top <= 20:
            raise refuse("top_logprobs", f"must be from 0 to 20, not {top}")
        if body.get("echo"):
            raise refuse("echo", "is not supported in a chat; use /v1/completions")
        if body.get("add_generation_prompt") is False and not body.get("continue_final_message"):
            raise refuse("add_generation_prompt", "cannot be false, except with continue_final_message")
        limit = _token_limit(body, TOKEN_LIMITS, least=1, default=None)
        return cls._from_wire(body, max_tokens=limit, logprobs=(top or 0) if logprobs else None)


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(Generation):
    prompt: Prompt | Sequence[Prompt] = ()
    echo: bool = False  # put the prompt in front of the text and the logprobs; allows `max_tokens=0`

    @classmethod
    def from_wire(cls, body: Json) -> Self:
        """Read a completion's JSON body, sampling fields included. Unknown fields are ignored."""
        return cls._from_wire(body, max_tokens=_token_limit(body, ("max_tokens", *TOKEN_LIMITS), least=0, default=16))


def _token_limit(body: Json, names: Sequence[str], least: int, default: int | None) -> int | None:
    """The first of the fields that is present. None is the rest of the context."""
    for name in names:
        if (limit := optional(body.get(name), int, name)) is not None:
            if limit < least and limit != -1:
                raise refuse(name, f"must be at least {least}, or -1 for the rest of the context, not {limit}")
            return None if limit == -1 else limit
    return default
