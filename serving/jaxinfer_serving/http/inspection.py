"""Routes that describe the model and its tokenizer, and generate nothing."""

import asyncio

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from jaxinfer.text.requests import ChatRequest
from jaxinfer_serving import version
from jaxinfer_serving.http.messages import json_response, read_json
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.codec import validate
from jaxinfer_serving.wire.replies import Json


class Tokenize(BaseModel, frozen=True, strict=True):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(BaseModel, frozen=True, strict=True):
    tokens: list[int] = Field(fail_fast=True)


class InspectionRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, request: Request) -> Response:
        """200 when the server can generate; 503 while it loads, or after the engine has failed."""
        _ = self._service.pipeline
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        """List the names of the served model."""
        return json_response({"object": "list", "data": [self._card(name) for name in self._service.names]})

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
        text = self._service.metrics.render(self._service.pipeline.engine.stats())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def tokenize(self, request: Request) -> Response:
        """Turn text into token ids."""
        return await asyncio.to_thread(self._tokenize, await read_json(request))

    async def detokenize(self, request: Request) -> Response:
        """Turn token ids into text."""
        tokens = validate(Detokenize, await read_json(request)).tokens
        return json_response({"content": await asyncio.to_thread(self._service.pipeline.detokenize, tokens)})

    async def apply_template(self, request: Request) -> Response:
        """The text that the chat route would tokenize."""
        chat = await asyncio.to_thread(ChatRequest.from_wire, await read_json(request))
        return json_response({"prompt": await asyncio.to_thread(self._service.pipeline.render, chat)})

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._service.created, "owned_by": "jaxinfer"}
        return card | {"max_model_len": self._service.pipeline.engine.max_model_len}

    def _tokenize(self, body: Json) -> Response:
        pipeline, asked = self._service.pipeline, validate(Tokenize, body)
        tokens = pipeline.tokenize(asked.content, asked.add_special, asked.parse_special)
        if not asked.with_pieces:
            return json_response({"tokens": tokens})
        pieces = {token: {"id": token, "piece": _piece(pipeline.token_bytes(token))} for token in set(tokens)}
        return json_response({"tokens": [pieces[token] for token in tokens]})


def _piece(raw: bytes) -> str | list[int]:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
