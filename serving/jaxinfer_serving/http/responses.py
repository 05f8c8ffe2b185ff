"""The routes of OpenAI's Responses protocol."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.pause import Pause
from jaxinfer_serving.http.messages import json_response
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.wire.errors import renaming
from jaxinfer_serving.wire.responses.body import OWN_NAMES, RESPONSES, ResponseRequest
from jaxinfer_serving.wire.responses.reply import ResponseReply
from jaxinfer_serving.wire.responses.store import ResponseStore
from jaxinfer_serving.wire.responses.tools import offers


def operations(router: Router, service: Service) -> list[Operation]:
    routes = ResponseRoutes(service)
    return [
        router.generating(RESPONSES, ResponseRequest, routes.create),
        Operation("GET", RESPONSES + "/{id}", routes.retrieve),
        Operation("DELETE", RESPONSES + "/{id}", routes.delete),
    ]


class ResponseRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._store = service, ResponseStore(service.memory)

    def create(self, body: ResponseRequest, pause: Pause) -> Generation:
        """Answer a conversation, in OpenAI's Responses protocol."""
        body.refuse_unsupported()
        service, name = self._service, self._service.check_name(body.model)
        items = self._store.items(body.previous_response_id, body.input)
        pause()
        with renaming(OWN_NAMES):
            specs = service.pipeline.builder.chat(body.chat(items, service.strict_fields), pause)
            params = specs[0].request.params
            echo = {"model": name, "temperature": params.temperature, "top_p": params.top_p, **body.repeated()}
            keep = partial(self._store.keep, self._store.pack(items)) if body.store else None
            reply = ResponseReply(echo, {offer.tool.name: offer for offer in offers(body.tools)}, keep)
            pause()
            return service.start(service.adapted(specs, body), reply, body.stream)

    async def retrieve(self, request: Request) -> Response:
        """A stored response."""
        if request.query_params.get("stream") == "true":
            raise InvalidRequest("a stored response cannot be streamed again; leave stream out", "stream")
        return json_response(self._store.get(request.path_params["id"]).reply)

    async def delete(self, request: Request) -> Response:
        """Forget a stored response. Those that continue it are kept."""
        self._store.delete(response_id := request.path_params["id"])
        return json_response({"id": response_id, "object": "response", "deleted": True})
