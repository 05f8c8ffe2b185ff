"""The bodies of SGLang's requests."""

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, create_model

from jaxinfer.sampling import MAX_LOGPROBS
from jaxinfer.text.requests import CompletionRequest
from jaxinfer_serving.native.shared import OPENAI_ONLY
from jaxinfer_serving.sessions import MAX_ID_LENGTH, SessionParams
from jaxinfer_serving.wire.bodies import HARMLESS, AdaptableBody, Body
from jaxinfer_serving.wire.requests import passed_on, request_fields

DEFAULT_LIMIT = 128

Id = Annotated[str, Field(max_length=MAX_ID_LENGTH)]

if TYPE_CHECKING:
    Sampling = Body
else:
    _members = request_fields(CompletionRequest, without=(*OPENAI_ONLY, "priority", "cache_salt", "extra_key"))
    _members["max_new_tokens"] = passed_on(int, DEFAULT_LIMIT, description="0 only reads the prompt.")
    Sampling = create_model("SamplingParams", __base__=Body, **_members)


class Generate(AdaptableBody, frozen=True):
    harmless: ClassVar = HARMLESS | {"log_metrics"}

    text: str | list[str] | None = Field(None, description="One prompt or several. Give this or input_ids.")
    input_ids: list[int] | list[list[int]] | None = None
    sampling_params: Sampling | list[Sampling] = Field(
        Sampling(model=None), description="For all the prompts, or for each."
    )
    stream: bool = Field(False, description="Reply with server-sent events, each with all the output so far.")
    rid: Id | list[Id] | None = Field(None, description="The reply's id, or one for each prompt.")
    session_params: SessionParams | None = None
    return_logprob: bool = False
    top_logprobs_num: int = Field(0, ge=0, le=MAX_LOGPROBS)
    logprob_start_len: int = Field(-1, ge=-1, description="The first prompt token to report. -1: only the output.")
    return_text_in_logprobs: bool = False
    priority: int = Field(0, description="Higher goes first.")
    cache_salt: str | None = Field(None, description="Cached prefixes are shared only under equal salts.")
    extra_key: str | None = Field(None, description="Acts as cache_salt.")

    @property
    def samplings(self) -> list[Sampling]:
        return self.sampling_params if isinstance(self.sampling_params, list) else [self.sampling_params]

    def ignored(self) -> list[str]:
        inner = dict.fromkeys(f"sampling_params.{name}" for each in self.samplings for name in each.ignored())
        return [*super().ignored(), *inner]


class OpenSession(Body, frozen=True):
    harmless: ClassVar = HARMLESS | {"capacity_of_str_len"}

    session_id: Id | None = Field(None, description="Absent: one is made up.")
    timeout: float | None = Field(None, gt=0, description="Idle seconds after which the session closes.")


class CloseSession(Body, frozen=True):
    session_id: str
