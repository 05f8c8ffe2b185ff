"""The life of a server: bind, answer 503 while the model loads, serve, drain."""

from __future__ import annotations

import errno
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from starlette.applications import Starlette

from jaxinfer.errors import InvalidOption
from jaxinfer_serving import monitor
from jaxinfer_serving.batch.store import Store
from jaxinfer_serving.http.app import create_app
from jaxinfer_serving.http.options import ServerOptions
from jaxinfer_serving.service import Service, favour_the_engine

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline

logger = logging.getLogger(__name__)

BACKLOG = 4096
LAST_WORDS_SECONDS = 3  # for requests that were cut off to send their errors


class Server:
    """Listens from construction to `close`, on a thread of its own. The caller's thread is free to load the model."""

    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._service, self._drain_seconds = service, options.drain_seconds
        with ExitStack() as resources:
            listener = resources.enter_context(_listen(options.host, options.port))
            port = listener.getsockname()[1]
            host = f"[{options.host}]" if ":" in options.host else options.host
            self.url = f"{'https' if options.ssl_certfile else 'http'}://{host}:{port}"
            self.store = resources.enter_context(closing(_open_store(options.file_storage_path, port)))
            _check_profile_dir(options.profile_dir)
            self._uvicorn = uvicorn.Server(_configure(create_app(service, self.store, options), options))
            self._resources = resources.pop_all()
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Until the server stops, logging the engine's load meanwhile."""
        engine = self._service.pipeline.engine
        stats, since = engine.stats(), time.monotonic()
        while self._thread.is_alive():
            time.sleep(0.2)  # not `join`: interrupting that can leave a live thread marked as stopped
            if (seconds := time.monotonic() - since) >= monitor.PERIOD_SECONDS:
                before, stats, since = stats, engine.stats(), since + seconds
                monitor.log_load(before, stats, seconds)

    def close(self) -> None:
        """Stop listening, give running requests their time, and end the rest with an error."""
        self._uvicorn.should_exit = True
        with suppress(KeyboardInterrupt):  # a second signal cuts the wait short
            self._thread.join(self._drain_seconds)
        self._service.close()
        self._thread.join(2 * LAST_WORDS_SECONDS)
        self._resources.close()


def serve(service: Service, options: ServerOptions, load: Callable[[], Pipeline]) -> None:
    """Serve until SIGTERM or Ctrl-C. What can fail quickly does so before `load` is called."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(ValueError, OSError):  # each client needs a descriptor, and the usual soft limit is 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with closing(Server(service, options)) as server:
        try:
            logger.info("Listening on %s, with files in %s. Loading %s", server.url, server.store.root, service.model)
            service.attach(load())
            favour_the_engine()
            logger.info("Ready: chat at %s/, OpenAI's API at %s/v1", server.url, server.url)
            server.wait()
            raise OSError("the HTTP server stopped by itself; see the log above")
        except KeyboardInterrupt:
            logger.info("Stopping; running requests have %g s to finish", options.drain_seconds)


def _configure(app: Starlette, options: ServerOptions) -> uvicorn.Config:
    # The idle timeout is longer than any usual client's, so the server never closes a connection being reused.
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_keep_alive=75)
    config.backlog, config.timeout_graceful_shutdown = BACKLOG, int(options.drain_seconds) + LAST_WORDS_SECONDS
    config.loop = "asyncio"  # it lets the engine's thread run during each write, which uvloop does not
    config.ssl_certfile, config.ssl_keyfile = options.ssl_certfile, options.ssl_keyfile
    try:
        config.load()
    except OSError as error:
        files = " and ".join(filter(None, [options.ssl_certfile, options.ssl_keyfile]))
        raise InvalidOption(f"cannot read a certificate and its key, in PEM, from {files}: {error}") from None
    return config


def _check_profile_dir(path: str | None) -> None:
    try:
        if path is not None:
            Path(path).expanduser().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidOption(f"cannot keep traces in {path}: {error.strerror}; choose a --profile-dir") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidOption(f"port {port} is in use; stop what listens there, or choose another --port") from None
        raise InvalidOption(f"cannot listen on {host}:{port}: {error.strerror}; check --host and --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    return listener


def _open_store(path: str | None, port: int) -> Store:
    # A folder for each port lets servers run side by side, and lets the same command find its batches again.
    root = Path(path or Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "jaxinfer", f"port-{port}"))
    try:
        return Store(root.expanduser())
    except OSError as error:
        raise InvalidOption(f"cannot keep files in {root}: {error.strerror}; choose a --file-storage-path") from None
