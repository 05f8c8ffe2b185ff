"""Several hosts in lock-step: process 0 sends commands, and the others obey them.

Commands go host to host, since a broadcast between devices would queue behind the running step. A message is a JSON
header and the bytes of its arrays, so nothing received is ever unpickled.

Processes are numbered as the job numbers them: by `--process-id`, Slurm's task or the TPU worker. JAX runs its
coordinator in process 0, so that is a host which all the others can reach. `jax.process_index()` would not do: on a TPU
pod it follows the chips' topology.
"""

import hmac
import ipaddress
import json
import logging
import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import zmq
from jax._src.distributed import global_state  # the only place that says what JAX detected
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxinfer.errors import EngineError, InvalidOption
from jaxinfer.parallel.mesh import DATA, MODEL
from jaxinfer.parallel.options import ClusterOptions
from jaxinfer.parallel.watch import FollowerWatch, LeaderWatch

log = logging.getLogger(__name__)

ABORT_SECONDS = 45  # of a host's silence, after which JAX aborts the others. The watch comes first, and says why
SHUTDOWN_SECONDS = 20
LEADER_NEWS_SECONDS, FOLLOWER_NEWS_SECONDS = 1, 5  # that a process which fails waits to hear of a lost host
GREETING_SECONDS = 120
TOKEN_BYTES = 32
REPORT_BYTES = 1 << 20

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def join(options: ClusterOptions) -> "Leader | Follower":
    """Meet the other processes. This must come before anything asks JAX for a device."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    explicit: dict[str, Any] = {}
    if options.coordinator:
        _resolve(options.coordinator)  # JAX would try a misspelt name for five minutes
        explicit = {
            "coordinator_address": options.coordinator,
            "num_processes": options.num_processes,
            "process_id": options.process_id,
            "cluster_detection_method": None if options.distributed else "deactivate",
            "coordinator_bind_address": options.coordinator if _names_loopback(options.coordinator) else None,
        }
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=ABORT_SECONDS, shutdown_timeout_seconds=SHUTDOWN_SECONDS, **explicit
        )
    except ValueError as error:
        message = f"found no TPU pod or Slurm job ({error}); give --coordinator, --num-processes and --process-id"
        raise InvalidOption(message) from error
    _compile_together()
    coordinator, process_id = str(global_state.coordinator_address), global_state.process_id
    address = _resolve(coordinator)
    if process_id == 0:
        return Leader(address, one_machine=_names_loopback(coordinator))
    log.info("This is process %d; process 0 runs on %s", process_id, _host(coordinator))
    return Follower(address, _host(coordinator), process_id)


def _compile_together() -> None:
    """GPU processes each tune a share of a program's kernels, and wait for the other shares in mid-compilation.

    A process that finds the program in the cache never sends its share, and only process 0 writes the cache. Tuning
    apart is no way out: the processes could choose differently, order their collectives differently, and deadlock.
    """
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)  # JAX reads this once, at its first compilation
        log.info("The compilation cache is off, since GPU processes must all compile each program together")


def meet(mesh: Mesh) -> None:
    """Open every group's connections while the hosts are in step. Gloo gives a late peer only 30 s, the first time."""
    for axes in (DATA, MODEL):
        total = jax.shard_map(partial(jax.lax.psum, axis_name=axes), mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P())
        jax.jit(lambda total=total: total(jax.numpy.arange(mesh.size)))().block_until_ready()


class Leader:
    def __init__(self, address: Address, one_machine: bool) -> None:
        self._socket, watched = _socket(zmq.ROUTER, address), _socket(zmq.ROUTER, address)
        self._sending = threading.RLock()  # a signal can make the main thread close while the engine's thread sends
        self._socket.maxmsgsize = watched.maxmsgsize = REPORT_BYTES
        self._token = secrets.token_bytes(TOKEN_BYTES)
        self._watch = LeaderWatch(watched, self._token)
        interface = _url(address) if one_machine else "tcp://*"
        port, watch_port = self._socket.bind_to_random_port(interface), watched.bind_to_random_port(interface)
        self._watch.start()
        _agree(port, watch_port, self._token, is_leader=True)
        self._peers: list[bytes] = []
        self._socket.rcvtimeo = 1000 * GREETING_SECONDS
        try:
            self.greetings = self.gather()
        except zmq.Again:
            raise OSError(f"not every host reached process 0 on port {port}; check the firewall") from None
        self._socket.rcvtimeo = -1

    def send(self, name: str, arrays: Sequence[np.ndarray | None] = (), **details: Any) -> None:
        shapes = [None if array is None else (array.dtype.str, array.shape) for array in arrays]
        frames = [json.dumps([name, shapes, details]).encode(), *(b"" if a is None else a.tobytes() for a in arrays)]
        with self._sending:
            if self._socket.closed:
                raise EngineError("the other hosts have been told to stop")
            for peer in self._peers:
                self._socket.send_multipart([peer, *frames], copy=False)

    def gather(self) -> list[Any]:
        """One report from each follower, however long that takes. A message without the token is ignored."""
        reports: dict[bytes, Any] = {}
        while len(reports) < jax.process_count() - 1:
            peer, *frames = self._socket.recv_multipart()
            if len(frames) == 2 and hmac.compare_digest(frames[0], self._token):
                reports[peer] = json.loads(frames[1])
        self._peers = list(reports)
        return list(reports.values())

    def close(self, error: str | None = None) -> None:
        self._watch.end(wait=LEADER_NEWS_SECONDS if error else 0)
        with self._sending:
            self.send("stop", error=error)
            self._socket.context.destroy(linger=5000)


class Follower:
    def __init__(self, address: Address, leader_host: str, process_id: int) -> None:
        self.process_id = process_id
        port, watch_port, self._token = _agree(0, 0, bytes(TOKEN_BYTES), is_leader=False)
        self._socket, watched = _socket(zmq.DEALER, address), _socket(zmq.DEALER, address)
        self._watch = FollowerWatch(watched, leader_host)
        self._socket.connect(f"{_url(address)}:{port}")
        watched.connect(f"{_url(address)}:{watch_port}")
        self._watch.greet(self._token, process_id)
        self._watch.start()

    def report(self, report: Any) -> None:
        """The first report is the greeting that the leader waits for."""
        self._socket.send_multipart([self._token, json.dumps(report).encode()])

    def receive(self) -> tuple[str, list[np.ndarray | None], dict[str, Any]]:
        header, *frames = self._socket.recv_multipart()
        name, shapes, details = json.loads(header)
        pairs = zip(frames, shapes, strict=True)
        return name, [shape and np.frombuffer(data, shape[0]).reshape(shape[1]) for data, shape in pairs], details

    def close(self) -> None:
        self._watch.end(wait=FOLLOWER_NEWS_SECONDS)  # at once, if process 0 has said stop
        self._socket.context.destroy(linger=5000)


def _agree(port: int, watch_port: int, token: bytes, is_leader: bool) -> tuple[int, int, bytes]:
    """Process 0's ports and token, for everyone."""
    agreed = multihost_utils.broadcast_one_to_all(np.array([port, watch_port, *token], np.int32), is_source=is_leader)
    return int(agreed[0]), int(agreed[1]), bytes(agreed[2:].tolist())


def _socket(kind: int, address: Address) -> zmq.Socket:
    opened = zmq.Context().socket(kind)
    opened.ipv6 = address.version == 6
    opened.sndhwm = 0  # a full queue would drop commands
    return opened


def _url(address: Address) -> str:
    return f"tcp://[{address}]" if address.version == 6 else f"tcp://{address}"


def _host(coordinator: str) -> str:
    return coordinator.rpartition(":")[0].strip("[]")


def _names_loopback(coordinator: str) -> bool:
    """As written, not as resolved: Debian and Ubuntu resolve a host's own name to 127.0.1.1."""
    host = _host(coordinator)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _resolve(coordinator: str) -> Address:
    host = _host(coordinator)
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    try:
        return ipaddress.ip_address(socket.gethostbyname(host))
    except OSError as error:
        raise InvalidOption(f"the coordinator's host {host} is not known: {error}") from None
