"""The OpenAPI document, derived from the table of routes and from the classes that validate requests."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from jaxinfer_serving import version
from jaxinfer_serving.http.routing import Operation
from jaxinfer_serving.wire.replies import Json

References = dict[Any, Json]  # to each model's schema


class Upload(BaseModel):
    file: bytes
    purpose: Literal["batch"]


def document(operations: Sequence[Operation], secured: bool, public: Sequence[str]) -> Json:
    used: list[Any] = [model for each in operations for model in (each.body, each.reply, each.errors.model) if model]
    listed: list[Any] = [(model, "validation") for model in dict.fromkeys(used)]
    by_mode, schemas = models_json_schema(listed, ref_template="#/components/schemas/{model}")
    references = {model: reference for (model, _), reference in by_mode.items()}
    paths: dict[str, Json] = {}
    for each in operations:
        security: Json = {"security": [{"key": []}]} if secured and each.path not in public else {}
        paths.setdefault(each.path.replace(":path", ""), {})[each.method.lower()] = (
            _describe(each, references) | security
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxinfer", "version": version()},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(operation: Operation, references: References) -> Json:
    query = operation.query.model_json_schema()["properties"] if operation.query else {}
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    if "{id" in operation.path:
        parameters.append({"name": "id", "in": "path", "required": True, "schema": {"type": "string"}})
    responses = {
        "200": {"description": "Success", **(_content(operation.reply, references) if operation.reply else {})},
        "default": {"description": "Failure", **_content(operation.errors.model, references)},
    }
    body = {"requestBody": {"required": True, **_content(operation.body, references)}} if operation.body else {}
    return {"summary": operation.endpoint.__doc__, "parameters": parameters, **body, "responses": responses}


def _content(model: type[BaseModel], references: References) -> Json:
    media_type = "multipart/form-data" if model is Upload else "application/json"
    return {"content": {media_type: {"schema": references[model]}}}
