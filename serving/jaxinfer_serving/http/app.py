"""The Starlette app: the table of routes, the API key, CORS and the chat page."""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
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

from jaxinfer_serving.batch.manager import BatchManager, NewBatch
from jaxinfer_serving.batch.store import Batch, File, Store
from jaxinfer_serving.completions import CompletionRoutes
from jaxinfer_serving.http import adapters, anthropic, responses
from jaxinfer_serving.http.inspection import Detokenize, InspectionRoutes, Tokenize
from jaxinfer_serving.http.messages import error_response, json_response
from jaxinfer_serving.http.openapi import Upload, document
from jaxinfer_serving.http.options import ServerOptions
from jaxinfer_serving.http.origins import RefuseOtherSites
from jaxinfer_serving.http.pooling import PoolingRoutes
from jaxinfer_serving.http.profiling import ProfileRoutes
from jaxinfer_serving.http.request_log import ID_HEADER, RequestLog
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.http.storage import BatchQuery, FileQuery, StorageRoutes
from jaxinfer_serving.native import llama_cpp, sglang, weights
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.bodies import IGNORED_HEADER
from jaxinfer_serving.wire.error_shapes import OPENAI_ERRORS, ErrorShape
from jaxinfer_serving.wire.errors import StatusError
from jaxinfer_serving.wire.requests import CHAT, COMPLETIONS, ChatBody, CompletionBody, TemplateBody

STATIC = Path(__file__).parent.parent / "static"
HEALTH = ("/health", "/v1/health")


def create_app(service: Service, store: Store, options: ServerOptions) -> Starlette:
    batches = BatchManager(service, store)
    profiles = ProfileRoutes(service, options.profile_dir)
    operations = [*_operations(service, StorageRoutes(store, batches), options), *profiles.operations()]
    public = (*HEALTH, "/metrics") if options.public_metrics else HEALTH
    operations += adapters.operations(Router(service), service, options.lora_folder)
    errors_of = partial(_error_shape, operations)
    on_error = partial(_on_error, errors_of)

    def openapi(request: Request) -> Response:
        return json_response(document(operations, secured=options.api_key is not None, public=public))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        batches.resume()
        yield
        await batches.pause()
        profiles.finish()

    middleware = [Middleware(RequestLog, polled=(*HEALTH, "/metrics", "/v1/models"))]
    if options.allowed_origins:
        allowed = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": [IGNORED_HEADER, ID_HEADER]}
        middleware.append(Middleware(CORSMiddleware, allow_origins=options.allowed_origins, **allowed))  # type: ignore[arg-type]
    if options.api_key is not None:
        middleware.append(Middleware(RequireKey, key=options.api_key, public=public, errors_of=errors_of))
    else:
        middleware.append(Middleware(RefuseOtherSites, allowed=options.allowed_origins, errors_of=errors_of))
    routes = [
        *(Route(each.path, each.endpoint, methods=[each.method]) for each in operations),
        Route("/openapi.json", openapi),
        Route("/", _chat_page),
        Mount("/static", StaticFiles(directory=STATIC)),
    ]
    # Starlette's own handler for `Exception` lies outside CORS, and closes the connection.
    middleware.append(Middleware(ExceptionMiddleware, handlers={Exception: on_error}))
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: on_error}, lifespan=lifespan
    )


def _operations(service: Service, storage: StorageRoutes, options: ServerOptions) -> list[Operation]:
    router, completions = Router(service), CompletionRoutes(service)
    inspection = InspectionRoutes(service, options.step_timeout)
    return [
        router.generating(CHAT, ChatBody, completions.chat),
        router.generating(COMPLETIONS, CompletionBody, completions.complete),
        *responses.operations(router, service),
        *anthropic.operations(router, service),
        *sglang.operations(router, service),
        *llama_cpp.operations(router, service),
        *weights.operations(router, service, options.weights_root),
        *(Operation("GET", path, inspection.health) for path in HEALTH),
        Operation("GET", "/v1/models", inspection.models),
        Operation("GET", "/v1/models/{id:path}", inspection.model),
        Operation("GET", "/props", inspection.props),
        Operation("GET", "/metrics", inspection.metrics),
        router.computing("/tokenize", Tokenize, inspection.tokenize),
        router.computing("/detokenize", Detokenize, inspection.detokenize),
        router.computing("/apply-template", TemplateBody, inspection.apply_template),
        *PoolingRoutes(service).operations(router),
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


def _error_shape(operations: Sequence[Operation], path: str) -> ErrorShape:
    """That of the route at `path`, or above it."""
    return next((each.errors for each in operations if f"{path}/".startswith(f"{each.path}/")), OPENAI_ERRORS)


async def _on_error(errors_of: Callable[[str], ErrorShape], request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = StatusError(400, "the connection closed before the body was sent")
    elif isinstance(error, HTTPException):
        advice = "; /openapi.json lists the routes" if error.status_code in (404, 405) else ""
        error = StatusError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}{advice}")
    return error_response(error, errors_of(request.scope["path"]))


class RequireKey:
    """Pure ASGI, because `BaseHTTPMiddleware` would hide disconnects from the generation routes."""

    def __init__(self, app: ASGIApp, key: str, public: Sequence[str], errors_of: Callable[[str], ErrorShape]) -> None:
        self._app, self._key, self._public, self._errors_of = app, key.encode(), public, errors_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope["path"], Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            refusal = StatusError(401, message, code="invalid_api_key")
            await error_response(refusal, self._errors_of(scope["path"]))(scope, receive, send)

    def _admits(self, path: str, headers: Headers) -> bool:
        # A browser cannot send a key until it has the page, which asks for one. The page's files hold no data.
        is_page = path.startswith("/static/") or (path == "/" and "text/html" in headers.get("accept", ""))
        if is_page or path in self._public:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        return any(secrets.compare_digest(key.strip().encode("latin-1"), self._key) for key in offered)
