"""llama.cpp's /completion and /infill."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model

from jaxinfer.sampling import MAX_LOGPROBS
from jaxinfer.text.builder import MAX_CHOICES
from jaxinfer.text.checks import refuse
from jaxinfer.text.choice import StopRule
from jaxinfer.text.infill import OtherFile
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import CompletionRequest
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.native.line_stops import Deadline, Indentation
from jaxinfer_serving.native.llama_cpp_replies import LLAMA_CPP_ERRORS, CompletionWriter, Shape
from jaxinfer_serving.native.shared import OPENAI_ONLY, Asked, read_completion, start
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.wire.bodies import AdaptableBody, Part
from jaxinfer_serving.wire.requests import passed_on, request_fields

MAX_RESPONSE_FIELDS = 64

if TYPE_CHECKING:
    _Sampling = AdaptableBody
else:
    _members = request_fields(CompletionRequest, without=OPENAI_ONLY)
    _members["n_predict"] = passed_on(int, -1, description="-1 is the rest of the context. 0 only fills the cache.")
    _members["n_cmpl"] = _members["n"]
    _Sampling = create_model("Sampling", __base__=AdaptableBody, **_members)


class _Predict(_Sampling, frozen=True):
    stream: bool = Field(False, description="Reply with server-sent events.")
    n_probs: int = Field(0, ge=0, le=MAX_LOGPROBS, description="Report each token's logprob, and this many others'.")
    return_tokens: bool = False
    response_fields: list[str] = Field([], max_length=MAX_RESPONSE_FIELDS, description="Keep only these keys or paths.")
    n_indent: int = Field(0, ge=0, description="Stop at a later line that is indented by less.")
    t_max_predict_ms: float = Field(0, description="If above 0, stop at the first line break after this long.")


class Completion(_Predict, frozen=True):
    prompt: str | list[int | str | list[int | str]] = Field(description="Text, ids, a mix of both, or a list of those.")


class ExtraFile(Part, frozen=True):
    filename: str = "tmp"
    text: str


class Infill(_Predict, frozen=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = Field([], description="Other files, oldest first.")
    prompt: str = Field("", description="Follows the prefix.")


def operations(router: Router, service: Service) -> list[Operation]:
    routes = LlamaCppRoutes(service)
    return [
        router.generating("/completion", Completion, routes.complete, errors=LLAMA_CPP_ERRORS),
        router.generating("/infill", Infill, routes.infill, errors=LLAMA_CPP_ERRORS),
    ]


class LlamaCppRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def complete(self, body: Completion, pause: Pause) -> Generation:
        """Continue one or more prompts, as llama.cpp does."""
        given = body.prompt
        listed = isinstance(given, list) and bool(given) and not any(isinstance(part, int) for part in given)
        if listed and len(given) > MAX_CHOICES:
            raise refuse("prompt", f"holds {len(given)} prompts; the limit is {MAX_CHOICES}")
        request, only_reads = _read(body.given())
        prompts = [self._joined(prompt, request, pause) for prompt in (given if listed else [given])]
        return self._start(body, Asked(replace(request, prompt=prompts), only_reads), listed, pause)

    def infill(self, body: Infill, pause: Pause) -> Generation:
        """Write what belongs between a prefix and a suffix."""
        pipeline, fields = self._service.pipeline, body.given()
        infill = pipeline.builder.infill("input_suffix")
        if isinstance(stages := fields.get("samplers"), list):
            fields["samplers"] = [stage for stage in stages if stage != "infill"]
        elif isinstance(stages, str):
            fields["samplers"] = stages.replace("i", "")
        request, only_reads = _read(fields)
        if request.truncate_prompt_tokens is not None:
            raise refuse("truncate_prompt_tokens", "would cut off the prompt's markers; leave it out")
        tokens = infill.prompt(
            body.input_prefix + body.prompt,
            body.input_suffix,
            [OtherFile(each.filename, each.text) for each in body.input_extra],
            reserve=request.params.max_tokens or pipeline.engine.max_model_len // 4,
            add_bos=request.add_special_tokens is not False,
            pause=pause,
        )
        request = replace(request, prompt=[tokens], params=infill.with_stops(request.params))
        return self._start(body, Asked(request, only_reads), False, pause)

    def _joined(self, prompt: Any, request: CompletionRequest, pause: Pause) -> str | list[int]:
        """A mix of texts and ids, as ids. It gets a BOS only if it starts with text."""
        if isinstance(prompt, str) or not any(isinstance(part, str) for part in prompt):
            return prompt
        pipeline = self._service.pipeline
        tokens: list[int] = []
        for place, part in enumerate(prompt):
            pause()
            add_special = place == 0 and request.add_special_tokens is not False
            tokens += pipeline.builder.encode(part, add_special) if isinstance(part, str) else [part]
            if len(tokens) > pipeline.engine.max_model_len:
                raise pipeline.model.too_long(pipeline.engine.max_model_len, "prompt")
        return tokens

    def _start(self, body: _Predict, asked: Asked, listed: bool, pause: Pause) -> Generation:
        name = self._service.check_name(body.model)
        specs = self._service.pipeline.builder.completion(asked.request, pause)
        decoding = replace(specs[0].decoding, stop_rules=(*specs[0].decoding.stop_rules, *_line_stops(body)))
        specs = self._service.adapted([replace(spec, decoding=decoding) for spec in specs], body)
        shape = Shape(name, listed or len(specs) > 1, asked.only_reads, body.return_tokens, body.response_fields)
        pause()
        return start(self._service, specs, partial(CompletionWriter, shape, time.monotonic()), body.stream)


def _read(fields: dict[str, Any]) -> Asked:
    grammar = fields.get("grammar")
    changes = {"prompt": None, "logprobs": fields.get("n_probs") or None, "grammar": None if grammar == "" else grammar}
    return read_completion(fields | changes, default_limit=None)


def _line_stops(body: _Predict) -> list[Callable[[], StopRule]]:
    rules: list[Callable[[], StopRule]] = []
    if body.n_indent:
        rules.append(partial(Indentation, body.n_indent))
    if body.t_max_predict_ms > 0:
        rules.append(partial(Deadline, body.t_max_predict_ms / 1000))
    return rules
