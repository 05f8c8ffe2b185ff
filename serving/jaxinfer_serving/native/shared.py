"""What the two protocols have in common: a token limit that may be 0, and one writer for streams and whole replies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxinfer.text.body import TOKEN_LIMITS, read_token_limit, without_aliases
from jaxinfer.text.choice import ChoiceSpec
from jaxinfer.text.job import Job
from jaxinfer.text.requests import CompletionRequest
from jaxinfer.text.results import Delta, Result
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.wire.replies import LEAST_LOGPROB
from jaxinfer_serving.wire.writer import Writer

# Fields of OpenAI's completions that these protocols spell otherwise, or lack.
OPENAI_ONLY = ("prompt", "suffix", "echo", "logprobs", "prompt_logprobs")


class Asked(NamedTuple):
    request: CompletionRequest
    # The limit was 0. One token is drawn and dropped, since otherwise the engine would score the whole prompt afresh.
    only_reads: bool


def read_completion(fields: dict[str, Any], default_limit: int | None) -> Asked:
    fields = without_aliases(fields)
    limit = read_token_limit(fields, TOKEN_LIMITS, least=0, default=default_limit)
    fields["max_tokens"] = -1 if limit is None else max(limit, 1)
    return Asked(CompletionRequest.from_wire(fields, strict=True), limit == 0)


def start(service: Service, specs: Sequence[ChoiceSpec], writer: Callable[[Job], Writer], stream: bool) -> Generation:
    """For a writer that asks the job about each choice."""
    generation = service.start(specs, Writer(), stream)
    return generation._replace(reply=writer(generation.job))


def as_delta(result: Result) -> Delta:
    return Delta(
        result.index,
        result.text,
        token_ids=result.token_ids,
        logprobs=result.logprobs,
        finish_reason=result.finish_reason,
        matched_stop=result.matched_stop,
    )


def emptied(delta: Delta) -> Delta:
    """The only delta of a choice that `only_reads`."""
    return Delta(delta.index, logprobs=delta.logprobs and (), finish_reason="length")


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LEAST_LOGPROB)
