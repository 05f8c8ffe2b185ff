"""The Starlette app: the table of routes, the API key, CORS and the chat page."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer_serving.batch.manager import BatchManager, NewBatch
from jaxinfer_serving.batch.store import Batch, File, Store
from jaxinfer_serving.http.generation import GenerationRoutes
from jaxinfer_serving.http.inspection import Detokenize, InspectionRoutes, Tokenize
from jaxinfer_serving.http.messages import error_response, json_response
from jaxinfer_serving.http.openapi import Operation, Upload, document, generation_body
from jaxinfer_serving.http.options import ServerOptions
from jaxinfer_serving.http.storage import BatchQuery, FileQuery, StorageRoutes
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.errors import Refused
from jaxinfer_serving.wire.requests import CHAT, COMPLETIONS

STATIC = Path(__file__).parent.parent / "static"
HEALTH = ("/health", "/v1/health")


def create_app(service: Service, store: Store, options: ServerOptions) -> Starlette:
    batches = BatchManager(service, store)
    operations = _operations(GenerationRoutes(service), InspectionRoutes(service), StorageRoutes(store, batches))

    def openapi(request: Request) -> Response:
        return json_response(document(operations, secured=options.api_key is not None, public=HEALTH))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        batches.resume()
        yield
        await batches.pause()

    middleware = []
    if options.allowed_origins:
        origins = options.allowed_origins
        middleware.append(Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]))
    if options.api_key is not None:
        middleware.append(Middleware(RequireKey, key=options.api_key))
    routes = [
        *(Route(each.path, each.endpoint, methods=[each.method]) for each in operations),
        Route("/openapi.json", openapi),
        Route("/", _chat_page),
        Mount("/static", StaticFiles(directory=STATIC)),
    ]
    # Starlette's own handler for `Exception` lies outside CORS, and closes the connection.
    middleware.append(Middleware(ExceptionMiddleware, handlers={Exception: _on_error}))
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _on_error}, lifespan=lifespan
    )


def _operations(generation: GenerationRoutes, inspection: InspectionRoutes, storage: StorageRoutes) -> list[Operation]:
    chat_body = generation_body(ChatRequest)
    return [
        Operation("POST", CHAT, generation.chat, body=chat_body),
        Operation("POST", COMPLETIONS, generation.complete, body=generation_body(CompletionRequest)),
        *(Operation("GET", path, inspection.health) for path in HEALTH),
        Operation("GET", "/v1/models", inspection.models),
        Operation("GET", "/v1/models/{id:path}", inspection.model),
        Operation("GET", "/props", inspection.props),
        Operation("GET", "/metrics", inspection.metrics),
        Operation("POST", "/tokenize", inspection.tokenize, body=Tokenize),
        Operation("POST", "/detokenize", inspection.detokenize, body=Detokenize),
        Operation("POST", "/apply-template", inspection.apply_template, body=chat_body),
        Operation("POST", "/v1/files", storage.upload, body=Upload, reply=File),
        Operation("GET", "/v1/files", storage.files, query=FileQuery),
        Operation("GET", "/v1/files/{id}", storage.file, reply=File),
        Operation("GET", "/v1/files/{id}/content", storage.content),
        Operation("DELETE", "/v1/files/{id}", storage.delete_file),
        Operation("POST", "/v1/batches", storage.create_batch, body=NewBatch, reply=Batch),
        Operation("GET", "/v1/batches", storage.batches, query=BatchQuery),
        Operation("GET", "/v1/batches/{id}", storage.batch, reply=Batch),
        Operation("POST", "/v1/batches/{id}/cancel", storage.cancel_batch, reply=Batch),
    ]


async def _chat_page(request: Request) -> Response:
    policy = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": policy})


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = Refused(400, "the connection closed before the body was sent")
    elif isinstance(error, HTTPException):
        advice = "; /openapi.json lists the routes" if error.status_code in (404, 405) else ""
        error = Refused(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}{advice}")
    return error_response(error)


class RequireKey:
    """Pure ASGI, because `BaseHTTPMiddleware` would hide disconnects from the generation routes."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope["path"], Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            await error_response(Refused(401, message, code="invalid_api_key"))(scope, receive, send)

    def _admits(self, path: str, headers: Headers) -> bool:
        # A browser cannot send a key until it has the page, which asks for one. The page's files hold no data.
        if path in HEALTH or path.startswith("/static/") or (path == "/" and "text/html" in headers.get("accept", "")):
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode("latin-1"), self._key)
