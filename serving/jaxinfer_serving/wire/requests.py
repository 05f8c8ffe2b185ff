"""The part of a generation request that the server reads. `ChatRequest` and `CompletionRequest` read the rest."""

from typing import Any

from pydantic import BaseModel, Field

from jaxinfer.errors import InvalidRequest
from jaxinfer_serving.wire.codec import validate

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# Fields of other servers that would change the answer. To ignore one would be to answer another question.
UNSUPPORTED = {
    "audio": "the output is text",
    "functions": "use tools",
    "guided_choice": "use regex",
    "guided_grammar": "use ebnf",
    "guided_json": "use json_schema",
    "guided_regex": "use regex",
    "n_probs": "use logprobs",
    "prompt_logprobs": "use echo with logprobs, on /v1/completions",
    "session_params": "send the whole conversation, and the prefix cache will reuse what it has seen",
    "structured_outputs": "use response_format, regex or ebnf",
    "suffix": "write the model's fill-in-the-middle tokens into the prompt",
    "use_beam_search": "sample with n",
    "web_search_options": "offer a search function in tools",
}


class StreamOptions(BaseModel, frozen=True, strict=True):
    include_usage: bool | None = Field(default=None, description="Send the totals in one more chunk, before [DONE].")


class Envelope(BaseModel, frozen=True, strict=True):
    model: str | None = Field(None, description="A name from /v1/models. Absent: the served model.")
    stream: bool = Field(False, description="Reply with server-sent events.")
    stream_options: StreamOptions = StreamOptions()
    best_of: int = Field(1, ge=1, description="At most n.")


def read_envelope(body: dict[str, Any]) -> Envelope:
    for name, advice in UNSUPPORTED.items():
        if body.get(name) not in (None, False, "", [], {}):
            raise InvalidRequest(f"{name} is not supported; {advice}", name)
    if body.get("modalities") not in (None, ["text"]):
        raise InvalidRequest(f'modalities={body["modalities"]!r:.80} is not supported; use ["text"]', "modalities")
    adapters = body.get("lora_path")
    for adapter in adapters if isinstance(adapters, list) else [adapters]:
        if adapter is not None:
            raise InvalidRequest(f"lora_path={adapter!r:.80} names no loaded adapter; leave it out", "lora_path")
    return validate(Envelope, body)
