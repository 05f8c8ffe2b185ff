"""SGLang's route for changing the weights. It exists only with `--weights-root`."""

import os
import threading
from pathlib import Path

from pydantic import BaseModel, Field
from starlette.responses import Response

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.checks import refuse
from jaxinfer.text.pause import Pause
from jaxinfer_serving.http.messages import json_response
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.bodies import Body
from jaxinfer_serving.wire.errors import failure


class UpdateWeights(Body, frozen=True):
    model_path: str = Field(max_length=4096, description="A folder inside --weights-root, absolute or relative to it.")


class WeightsUpdate(BaseModel):
    success: bool
    message: str
    num_paused_requests: int = Field(default=0, description="Sequences that waited for the new weights.")


def operations(router: Router, service: Service, root: str | None) -> list[Operation]:
    if root is None:
        return []
    routes = WeightRoutes(service, _resolved(Path(root).expanduser()))
    return [router.computing("/update_weights_from_disk", UpdateWeights, routes.update, reply=WeightsUpdate)]


class WeightRoutes:
    def __init__(self, service: Service, root: Path) -> None:
        self._service, self._root = service, root
        self._one_at_a_time = threading.Lock()  # each update holds a copy of the weights on the host

    def update(self, body: UpdateWeights, pause: Pause) -> Response:
        """Serve the weights in another folder, once the running requests have finished."""
        try:
            with self._one_at_a_time:
                pause()
                held = self._service.pipeline.engine.load_weights(self._confined(body.model_path))
        except (ValueError, OSError) as error:
            refusal = failure(InvalidRequest(str(error), "model_path"))
            return json_response(WeightsUpdate(success=False, message=str(error)).model_dump() | refusal.body, 400)
        message = f"The weights of {body.model_path} are now served."
        return json_response(WeightsUpdate(success=True, message=message, num_paused_requests=held).model_dump())

    def _confined(self, path: str) -> Path:
        """What lies outside gets the same answer whether or not it exists."""
        folder = _resolved(self._root / path)
        if not folder.is_relative_to(self._root) or not os.path.isdir(folder):
            raise refuse("model_path", "must be a folder inside --weights-root")
        seen, waiting = {folder}, [folder]
        while waiting:
            for entry in waiting.pop().iterdir():
                target = _resolved(entry)
                if not target.is_relative_to(self._root):
                    raise refuse("model_path", f"holds {entry.name}, a link that leads out of --weights-root")
                if os.path.isdir(target) and target not in seen:
                    seen.add(target)
                    waiting.append(target)
        return folder


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
