"""SGLang's /generate, its sessions, and the routes that its front end calls."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from jaxinfer.text.builder import MAX_CHOICES
from jaxinfer.text.checks import refuse
from jaxinfer.text.choice import ChoiceSpec
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import CompletionRequest
from jaxinfer_serving.http.messages import json_response
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.native.sglang_bodies import DEFAULT_LIMIT, CloseSession, Generate, OpenSession, Sampling
from jaxinfer_serving.native.sglang_replies import GenerateWriter, Output
from jaxinfer_serving.native.shared import Asked, read_completion, start
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.sessions import Turn
from jaxinfer_serving.wire.errors import renaming

# To ignore one of these would be to answer another question.
UNSUPPORTED = {
    "image_data": "send images to /v1/chat/completions",
    "audio_data": "the input is text",
    "video_data": "the input is text",
    "input_embeds": "send text or input_ids",
}


def operations(router: Router, service: Service) -> list[Operation]:
    routes = SglangRoutes(service)
    return [
        router.generating("/generate", Generate, routes.generate),
        router.computing("/open_session", OpenSession, routes.open_session),
        router.computing("/close_session", CloseSession, routes.close_session),
        *(Operation(method, "/flush_cache", routes.flush_cache) for method in ("GET", "POST")),
        *(Operation("GET", path, routes.model_info) for path in ("/model_info", "/get_model_info")),
    ]


class SglangRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def generate(self, body: Generate, pause: Pause) -> Generation:
        """Continue one or more prompts, as SGLang does."""
        self._service.check_name(body.model)
        for name, advice in UNSUPPORTED.items():
            given = (body.model_extra or {}).get(name)
            if any(given if isinstance(given, list) else [given]):  # a list has an entry for each prompt
                raise refuse(name, f"is not supported; {advice}")
        with renaming({"prompt": "input_ids" if body.text is None else "text"}):
            return self._start(body, pause)

    def _start(self, body: Generate, pause: Pause) -> Generation:
        arrived = time.monotonic()
        prompts, listed = _prompts(body)
        turn = None
        specs: list[ChoiceSpec] = []
        outputs: list[Output] = []
        for own_prompts, sampling in _by_sampling(body, prompts):
            request, only_reads = _read(body, own_prompts, sampling)
            if len(specs) + len(own_prompts) * request.params.n > MAX_CHOICES:
                raise refuse("sampling_params", f"ask for more than the limit of {MAX_CHOICES} choices")
            if body.session_params:
                turn, request = self._in_session(body, request, listed)
            new = self._service.pipeline.builder.completion(request, pause)
            specs += new
            outputs += [Output(only_reads) for _ in new]
        if body.return_logprob and any(body.logprob_start_len > len(spec.request.prompt) for spec in specs):
            raise refuse("logprob_start_len", f"is {body.logprob_start_len}, which is past the end of the prompt")
        ids = [turn.rid] if turn else _ids(body.rid, len(prompts), specs)
        pause()
        writer = partial(GenerateWriter, body, outputs, ids, listed or len(specs) > 1, arrived, turn, self._spell)
        generation = start(self._service, self._service.adapted(specs, body), writer, body.stream)
        if turn:
            turn.start(specs[0].request.prompt, generation.job.abort)
        return generation

    def open_session(self, body: OpenSession, pause: Pause) -> str:
        """Open a session, whose turns `session_params` can continue. The reply is its id."""
        return self._service.sessions.open(body.session_id, body.timeout)

    def close_session(self, body: CloseSession, pause: Pause) -> Response:
        """Forget a session."""
        self._service.sessions.close(body.session_id)
        return Response()

    def flush_cache(self, request: Request) -> Response:
        """Forget every cached prefix. Running requests go on."""
        self._service.pipeline.engine.flush_cache()
        return PlainTextResponse("The prefix cache is empty.\n")

    async def model_info(self, request: Request) -> Response:
        """The served model, as SGLang describes one."""
        generates, path = self._service.pipeline.engine.config.generates, self._service.model
        return json_response({"model_path": path, "tokenizer_path": path, "is_generation": generates})

    def _in_session(self, body: Generate, request: CompletionRequest, listed: bool) -> tuple[Turn, CompletionRequest]:
        assert body.session_params
        if listed or request.params.n > 1 or isinstance(body.rid, list):
            raise refuse("session_params", "need one prompt, one rid and n = 1")
        pipeline = self._service.pipeline
        turn = self._service.sessions.begin(body.session_params, body.rid or uuid.uuid4().hex)
        new = pipeline.builder.encode(request.prompt[0], add_special=request.add_special_tokens is not False)
        return turn, replace(request, prompt=[turn.after_history(new, pipeline.model.tokenizer.bos_eos.bos)])

    def _spell(self, token: int) -> str:
        return self._service.pipeline.token_bytes(token).decode(errors="replace")


def _prompts(body: Generate) -> tuple[list[Any], bool]:
    """And whether they came as a list."""
    if (body.text is None) == (body.input_ids is None):
        raise refuse("text", "or input_ids is required, and not both")
    given: Any = body.input_ids if body.text is None else body.text
    if given == [] and body.text is not None:
        raise refuse("text", "must not be an empty list")
    listed = isinstance(given, list) and bool(given) and not isinstance(given[0], int)
    return given if listed else [given], listed


def _by_sampling(body: Generate, prompts: list[Any]) -> Iterator[tuple[list[Any], Sampling]]:
    if not isinstance(body.sampling_params, list):
        return iter([(prompts, body.sampling_params)])
    if len(body.sampling_params) != len(prompts):
        raise refuse("sampling_params", f"has {len(body.sampling_params)} entries for {len(prompts)} prompts")
    return zip(([prompt] for prompt in prompts), body.sampling_params, strict=True)


def _read(body: Generate, prompts: list[Any], sampling: Sampling) -> Asked:
    fields = {"prompt": prompts, "priority": -body.priority, "cache_salt": body.cache_salt, "extra_key": body.extra_key}
    if body.return_logprob:
        fields["logprobs"] = body.top_logprobs_num
        fields["prompt_logprobs"] = body.top_logprobs_num if body.logprob_start_len >= 0 else None
    return read_completion(sampling.given() | fields, DEFAULT_LIMIT)


def _ids(rid: str | list[str] | None, prompts: int, specs: list[ChoiceSpec]) -> list[str]:
    """One for each choice."""
    if not isinstance(rid, list):
        if not rid:
            return [uuid.uuid4().hex for _ in specs]
        return [rid] if len(specs) == 1 else [f"{rid}_{index}" for index in range(len(specs))]
    if len(rid) != prompts:
        raise refuse("rid", f"has {len(rid)} entries for {prompts} prompts")
    firsts = [spec for spec in specs if spec.request.choice == 0]
    return [own for own, first in zip(rid, firsts, strict=True) for _ in range(first.request.params.n)]
