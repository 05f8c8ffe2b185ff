"""Loading and unloading adapters while the server runs. The routes exist only with `--lora-folder`."""

import os
from pathlib import Path
from typing import Any

from jaxinfer_convert import CheckpointError
from jaxinfer_convert.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.text.checks import refuse
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.bodies import Body
from jaxinfer_serving.wire.errors import StatusError
from jaxinfer_serving.workers import Pool


class UnloadAdapter(Body, frozen=True):
    lora_name: str


class LoadAdapter(UnloadAdapter, frozen=True):
    lora_path: str = Field(max_length=4096, description="A folder inside --lora-folder, absolute or relative to it.")
    load_inplace: bool = Field(False, description="Replace an adapter of the same name.")


def operations(router: Router, service: Service, folder: str | None) -> list[Operation]:
    if folder is None:
        return []
    routes = AdapterRoutes(service, Path(folder).expanduser().resolve())
    return [
        *(router.awaiting(f"{root}/load_lora_adapter", LoadAdapter, routes.load) for root in ("/v1", "")),
        *(router.awaiting(f"{root}/unload_lora_adapter", UnloadAdapter, routes.unload) for root in ("/v1", "")),
    ]


class AdapterRoutes:
    """Both may take long, so they leave the pool to the requests that generate."""

    def __init__(self, service: Service, folder: Path) -> None:
        self._service, self._folder = service, folder

    async def load(self, body: LoadAdapter, pool: Pool) -> dict[str, Any]:
        """Load a LoRA adapter, which requests may then name."""
        if body.lora_name in self._service.names:
            raise refuse("lora_name", "is a name of the model itself; choose another")
        await run_in_threadpool(self._load, body)
        return self._loaded()

    async def unload(self, body: UnloadAdapter, pool: Pool) -> dict[str, Any]:
        """Unload a LoRA adapter. The reply comes when its requests have finished."""
        if body.lora_name not in self._service.adapters:
            raise StatusError(404, f"no adapter is called {body.lora_name!r:.200}", "lora_name", "model_not_found")
        await run_in_threadpool(self._service.pipeline.engine.unload_adapter, body.lora_name)
        return self._loaded()

    def _load(self, body: LoadAdapter) -> None:
        try:
            self._service.pipeline.engine.adapters.load(body.lora_name, self._inside(body.lora_path), body.load_inplace)
        except CheckpointError as error:
            raise InvalidRequest(str(error), "lora_path") from None
        except InvalidOption as error:
            raise InvalidRequest(str(error), "lora_name") from None

    def _inside(self, given: str) -> Path:
        """What is absent and what lies outside get the same answer, which tells nothing of the server's other files."""
        needed = ADAPTER_CONFIG, ADAPTER_WEIGHTS[0]
        if given.isprintable():
            folder = Path(os.path.realpath(self._folder / given))
            files = [Path(os.path.realpath(folder / name)) for name in needed]
            if all(path.is_relative_to(self._folder) for path in (folder, *files)) and all(map(os.path.isfile, files)):
                return folder
        raise refuse("lora_path", f"must be a folder inside --lora-folder that holds {' and '.join(needed)}")

    def _loaded(self) -> dict[str, Any]:
        return {"success": True, "loaded_adapters": self._service.adapters}
