"""Routes that describe the model and its tokenizer, and generate nothing."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from jaxinfer.text.body import DROPPABLE, GUIDED, read_what_fits
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import ChatRequest
from jaxinfer_serving import version
from jaxinfer_serving.http.messages import json_response
from jaxinfer_serving.http.routing import WithIgnored
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.bodies import Body
from jaxinfer_serving.wire.errors import Unavailable
from jaxinfer_serving.wire.functions import with_tools
from jaxinfer_serving.wire.replies import Json
from jaxinfer_serving.wire.requests import TemplateEnvelope

ANY_MODEL = "Not checked."
# To show a prompt, even a bad value that the chat route would refuse is only named.
_DROPPABLE = (*DROPPABLE, *GUIDED, "structured_outputs", "prompt_logprobs", "functions", "function_call")


class Tokenize(Body, frozen=True):
    model: Any = Field(None, description=ANY_MODEL)
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body, frozen=True):
    model: Any = Field(None, description=ANY_MODEL)
    tokens: list[int] = Field(fail_fast=True)


class InspectionRoutes:
    def __init__(self, service: Service, step_timeout: float) -> None:
        self._service, self._step_timeout = service, step_timeout

    async def health(self, request: Request) -> Response:
        """200 when the server can generate; 503 while it loads, after the engine has failed, or if a step hangs."""
        if (age := self._service.pipeline.engine.stats().step_age) > self._step_timeout:
            raise Unavailable(f"a step has been running for {age:.0f} s, which is over --step-timeout")
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        """List the names of the served model, and of its adapters."""
        names = dict.fromkeys([*self._service.names, *self._service.adapters])
        return json_response({"object": "list", "data": [self._card(name) for name in names]})

    async def model(self, request: Request) -> Response:
        """Describe the served model."""
        return json_response(self._card(self._service.check_name(request.path_params["id"])))

    async def props(self, request: Request) -> Response:
        """The sampling defaults, context length and chat template in force."""
        pipeline = self._service.pipeline
        settings = {"n_ctx": pipeline.engine.max_model_len, "params": pipeline.defaults.as_dict()}
        return json_response(
            {
                "default_generation_settings": settings,
                "total_slots": pipeline.engine.max_num_seqs,
                "model_path": self._service.model,
                "chat_template": pipeline.chat_template,
                "modalities": {"vision": pipeline.has_vision},
                "build_info": f"jaxinfer {version()}",
            }
        )

    async def metrics(self, request: Request) -> Response:
        """Counters, gauges and histograms in Prometheus's text format."""
        engine = self._service.pipeline.engine
        text = self._service.metrics.render(engine.stats(), engine.adapter_use())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def tokenize(self, body: Tokenize, pause: Pause) -> Json:
        """Turn text into token ids."""
        pipeline = self._service.pipeline
        tokens = pipeline.tokenize(body.content, body.add_special, body.parse_special)
        if not body.with_pieces:
            return {"tokens": tokens}
        pieces = {token: partial(_piece, token, pipeline.token_bytes(token)) for token in set(tokens)}
        return {"tokens": [pieces[token] for token in tokens]}

    def detokenize(self, body: Detokenize, pause: Pause) -> Json:
        """Turn token ids into text."""
        return {"content": self._service.pipeline.detokenize(body.tokens)}

    def apply_template(self, body: TemplateEnvelope, pause: Pause) -> WithIgnored:
        """The text that the chat route would tokenize."""
        service, given = self._service, body.given()

        def render(fields: Mapping[str, Any]) -> str:
            return service.pipeline.render(ChatRequest.from_wire(with_tools(dict(fields)), strict=True), pause)

        droppable = [] if service.strict_fields else [name for name in _DROPPABLE if name in given]
        prompt, dropped = read_what_fits(render, given, droppable)
        service.ignored_fields.log(list(dropped))
        return WithIgnored({"prompt": prompt}, list(dropped))

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._service.created, "owned_by": "jaxinfer"}
        if name not in self._service.names:
            card["parent"] = self._service.names[0]
        return card | {"max_model_len": self._service.pipeline.engine.max_model_len}


def _piece(token: int, raw: bytes) -> Json:
    try:
        return {"id": token, "piece": raw.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(raw)}
