"""The OpenAPI document, derived from the table of routes and from the classes that validate requests."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from jaxinfer.sampling import FIELDS, MAX_LOGPROBS
from jaxinfer.text.requests import ChatRequest, Generation
from jaxinfer_serving import version
from jaxinfer_serving.wire.replies import Json
from jaxinfer_serving.wire.requests import Envelope


@dataclass(frozen=True)
class Operation:
    """A route. Its endpoint's docstring is its summary."""

    method: str
    path: str
    endpoint: Callable[..., Any]
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    reply: type[BaseModel] | None = None


class Upload(BaseModel):
    file: bytes
    purpose: Literal["batch"]


class ErrorDetail(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error", "unavailable_error"]
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


@cache
def generation_body(request: type[Generation]) -> type[BaseModel]:
    """A model of everything that a generation route reads. It only describes: the pipeline validates."""
    other_forms = {"stop": str, "samplers": str, "logit_bias": dict[str, float | bool]}
    members: Json = {}
    for each in FIELDS:
        kind = each.type | other_forms.get(each.name, each.type) | None
        members |= {name: (kind, Field(None, description=each.help)) for name in (each.name, *each.aliases)}
    for field in fields(request):
        if field.name in ("messages", "prompt"):
            members[field.name] = (field.type, ...)
        elif field.default is not MISSING and field.name != "local_images":
            members[field.name] = (field.type, field.default)
    if request is ChatRequest:
        members["max_completion_tokens"] = members["max_tokens"]
        members["logprobs"] = (bool, False)
        members["top_logprobs"] = (int | None, Field(None, ge=0, le=MAX_LOGPROBS))
    else:
        members["max_tokens"] = members["n_predict"] = (int, Field(16, ge=-1))
    return create_model(request.__name__, __base__=Envelope, **members)


def document(operations: Sequence[Operation], secured: bool, public: Sequence[str]) -> Json:
    used: list[Any] = [model for each in operations for model in (each.body, each.reply) if model]
    models = dict.fromkeys([*used, Error])
    _, schemas = models_json_schema([(m, "validation") for m in models], ref_template="#/components/schemas/{model}")
    paths: dict[str, Json] = {}
    for each in operations:
        security: Json = {"security": [{"key": []}]} if secured and each.path not in public else {}
        paths.setdefault(each.path.replace(":path", ""), {})[each.method.lower()] = _describe(each) | security
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxinfer", "version": version()},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(operation: Operation) -> Json:
    query = operation.query.model_json_schema()["properties"] if operation.query else {}
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    if "{id" in operation.path:
        parameters.append({"name": "id", "in": "path", "required": True, "schema": {"type": "string"}})
    responses = {
        "200": {"description": "Success", **(_content(operation.reply) if operation.reply else {})},
        "default": {"description": "Failure", **_content(Error)},
    }
    body = {"requestBody": {"required": True, **_content(operation.body)}} if operation.body else {}
    return {"summary": operation.endpoint.__doc__, "parameters": parameters, **body, "responses": responses}


def _content(model: type[BaseModel]) -> Json:
    media_type = "multipart/form-data" if model is Upload else "application/json"
    return {"content": {media_type: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}}
