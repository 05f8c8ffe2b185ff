"""The bodies of generation requests. Their fields derive from those of `SamplingParams` and the pipeline's requests."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_type_hints

from pydantic import BeforeValidator, Field, SkipValidation, create_model

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import FIELDS, MAX_LOGPROBS
from jaxinfer.text.body import ALIASES, SYNONYMS, TOKEN_LIMITS, is_blank
from jaxinfer.text.requests import NOT_ON_THE_WIRE, ChatRequest, CompletionRequest, GenerationRequest
from jaxinfer_serving.sessions import SessionParams
from jaxinfer_serving.wire.bodies import HARMLESS, AdaptableBody, Body, Part
from jaxinfer_serving.wire.functions import uses_functions

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# Fields of other servers that would change the answer. To ignore one would be to answer another question.
UNSUPPORTED = {
    "audio": "the output is text",
    "n_probs": "use logprobs",
    "use_beam_search": "sample with n",
    "web_search_options": "offer a search function in tools",
}


def passed_on(kind: Any, default: Any = None, **details: Any) -> Any:
    """A field that the pipeline checks, since it takes the same value from Python. The model only describes it."""
    return Annotated[kind, SkipValidation], Field(default, **details)


def sampling_fields() -> dict[str, Any]:
    """What `SamplingParams.from_wire` reads."""
    other_forms = {"stop": str, "samplers": str, "logit_bias": dict[str, float | bool]}
    return {
        name: passed_on(each.type | other_forms.get(each.name, each.type) | None, description=each.help)
        for each in FIELDS
        for name in (each.name, *each.aliases)
    }


def request_fields(request: type[GenerationRequest], without: tuple[str, ...] = ()) -> dict[str, Any]:
    """What `request.from_wire` reads, with the sampling fields."""
    members, hints = sampling_fields(), get_type_hints(request)
    for field in fields(request):
        if field.name not in NOT_ON_THE_WIRE:
            members[field.name] = passed_on(hints[field.name], field.default)
    other_names = {**ALIASES, **{other: name for name, other in SYNONYMS.items()}}
    members |= {other: members[name] for other, name in other_names.items() if name in members}
    members |= dict.fromkeys(TOKEN_LIMITS, members["max_tokens"])
    members["priority"] = passed_on(int | None, 0, description="Lower is admitted first, and preempts higher.")
    salt = "Cached prefixes are shared only between requests with equal salts."
    for name in ("cache_salt", "extra_key"):
        members[name] = passed_on(str | None, description=salt)
    if request is ChatRequest:
        members["logprobs"] = passed_on(bool, False)
        members["top_logprobs"] = passed_on(int | None, json_schema_extra={"minimum": 0, "maximum": MAX_LOGPROBS})
    members |= {name: passed_on(Any) for name in sorted(request.wire_fields()) if name not in members}
    return {name: member for name, member in members.items() if name not in without}


class StreamOptions(Part, frozen=True):
    include_usage: bool = Field(default=False, description="Send the totals in one more chunk, before [DONE].")


class Envelope(AdaptableBody, frozen=True):
    """What the server itself reads of a chat or a completion."""

    stream: bool = Field(False, description="Reply with server-sent events.")
    stream_options: StreamOptions = StreamOptions()
    best_of: int = Field(1, ge=1, description="At most n.")
    session_params: Annotated[
        SessionParams | None, BeforeValidator(lambda given: None if is_blank(given) else given)
    ] = Field(None, description="Continue a turn of a session. The reply's id is the new turn's rid.")
    return_token_ids: SkipValidation[bool] = Field(False, description="Add the ids of the prompt and of the output.")

    def ignored(self) -> list[str]:
        """An unsupported field that asks for nothing, such as `modalities: ["text"]`, is honoured."""
        names = [name for name in super().ignored() if name not in (*UNSUPPORTED, "modalities")]
        return names + _unusable(vars(self))

    def refuse_unsupported(self) -> None:
        others = self.model_extra or {}
        for name, advice in UNSUPPORTED.items():
            if not is_blank(others.get(name)):
                raise InvalidRequest(f"{name} is not supported; {advice}", name)
        if (modalities := others.get("modalities")) not in (None, ["text"]):
            raise InvalidRequest(f'modalities={modalities!r:.80} is not supported; use ["text"]', "modalities")


class TemplateEnvelope(Body, frozen=True):
    """A chat's body, as `/apply-template` takes it."""

    harmless: ClassVar[frozenset[str]] = HARMLESS | {"stream", "stream_options"}

    model: Any = Field(None, description="Not checked.")

    def ignored(self) -> list[str]:
        uncut = ["truncate_prompt_tokens"] if "truncate_prompt_tokens" in self.model_fields_set else []
        return super().ignored() + _unusable(vars(self)) + uncut


def _unusable(values: dict[str, Any]) -> list[str]:
    """Clients send these to whichever server they have, so a value that cannot be honoured fails nothing."""
    unusable = {
        "return_token_ids": type(values.get("return_token_ids", False)) is not bool,
        "function_call": values.get("function_call") is not None and not uses_functions(values),
    }
    return [name for name, holds in unusable.items() if holds]


def _members(request: type[GenerationRequest], required: str, **more: Any) -> dict[str, Any]:
    return request_fields(request) | {required: passed_on(get_type_hints(request)[required], ...), **more}


_CHAT = _members(
    ChatRequest,
    "messages",
    functions=passed_on(list[dict[str, Any]], description="The older form of tools."),
    function_call=passed_on(str | dict[str, str], description="The older form of tool_choice."),
)
_COMPLETION = _members(CompletionRequest, "prompt", max_tokens=passed_on(int, 16))

if TYPE_CHECKING:
    ChatBody = CompletionBody = Envelope
    TemplateBody = TemplateEnvelope
else:
    ChatBody = create_model("ChatRequest", __base__=Envelope, **_CHAT)
    CompletionBody = create_model("CompletionRequest", __base__=Envelope, **_COMPLETION)
    TemplateBody = create_model("TemplateRequest", __base__=TemplateEnvelope, **_CHAT)
