"""Routes that record a trace for XProf or Perfetto."""

import threading
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from jaxinfer_serving.http.messages import json_response
from jaxinfer_serving.http.routing import Operation
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.errors import StatusError


class ProfileRoutes:
    """They block, so Starlette runs them in a thread."""

    def __init__(self, service: Service, folder: str | None) -> None:
        self._service, self._folder = service, folder
        self._recording, self._lock = False, threading.Lock()

    def operations(self) -> list[Operation]:
        return [Operation("POST", "/start_profile", self.start), Operation("POST", "/stop_profile", self.stop)]

    def start(self, request: Request) -> Response:
        """Start recording a trace. Needs --profile-dir."""
        with self._lock:
            self._check(recording=False)
            import jax

            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # following every call would slow the host more than a step takes
            jax.profiler.start_trace(Path(str(self._folder)).expanduser(), profiler_options=options)
            self._recording = True
        return json_response({"status": "recording"})

    def stop(self, request: Request) -> Response:
        """Write the trace to --profile-dir."""
        with self._lock:
            self._check(recording=True)
            self.finish()
        return json_response({"status": "written"})

    def finish(self) -> None:
        if self._recording:
            import jax

            self._recording = False
            jax.profiler.stop_trace()

    def _check(self, recording: bool) -> None:
        if self._folder is None:
            raise StatusError(404, "profiling is off; start the server with --profile-dir DIR")
        _ = self._service.pipeline
        if self._recording != recording:
            raise StatusError(409, "no trace is being recorded" if recording else "a trace is being recorded already")
