"""Several hosts in lock-step: process 0 sends commands, and the others obey them.

Commands go host to host, since a broadcast between devices would queue behind the running step. A message is a JSON
header and the bytes of its arrays, so nothing received is ever unpickled.
"""

import hmac
import ipaddress
import json
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import zmq
from jax._src.distributed import global_state  # the only place that says which coordinator was detected
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxinfer.errors import InvalidOption
from jaxinfer.parallel.mesh import DATA, MODEL
from jaxinfer.parallel.options import ClusterOptions

SILENCE_SECONDS = 20  # after which a host counts as dead, and JAX aborts the others
GREETING_SECONDS = 120
TOKEN_BYTES = 32
REPORT_BYTES = 1 << 20

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def join(options: ClusterOptions) -> "Leader | Follower":
    """Meet the other processes. This must come before anything asks JAX for a device."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    explicit: dict[str, Any] = {}
    if options.coordinator:
        explicit = {
            "coordinator_address": options.coordinator,
            "num_processes": options.num_processes,
            "process_id": options.process_id,
            "cluster_detection_method": None if options.distributed else "deactivate",
            "coordinator_bind_address": options.coordinator if _resolve(options.coordinator).is_loopback else None,
        }
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=SILENCE_SECONDS, shutdown_timeout_seconds=SILENCE_SECONDS, **explicit
        )
    except ValueError as error:
        message = f"found no TPU pod or Slurm job ({error}); give --coordinator, --num-processes and --process-id"
        raise InvalidOption(message) from error
    address = _resolve(str(global_state.coordinator_address))
    return Leader(address) if jax.process_index() == 0 else Follower(address)


def meet(mesh: Mesh) -> None:
    """Open every group's connections while the hosts are in step. Gloo gives a late peer only 30 s, the first time."""
    for axes in (DATA, MODEL):
        total = jax.shard_map(partial(jax.lax.psum, axis_name=axes), mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P())
        jax.jit(lambda total=total: total(jax.numpy.arange(mesh.size)))().block_until_ready()


class Leader:
    def __init__(self, address: Address) -> None:
        self._socket = _socket(zmq.ROUTER, address)
        self._socket.maxmsgsize = REPORT_BYTES
        self._token = secrets.token_bytes(TOKEN_BYTES)
        port = self._socket.bind_to_random_port(_url(address) if address.is_loopback else "tcp://*")
        _agree(port, self._token)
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
        self.send("stop", error=error)
        self._socket.context.destroy(linger=5000)


class Follower:
    def __init__(self, address: Address) -> None:
        port, self._token = _agree(0, bytes(TOKEN_BYTES))
        self._socket = _socket(zmq.DEALER, address)
        self._socket.connect(f"{_url(address)}:{port}")

    def report(self, report: Any) -> None:
        """The first report is the greeting that the leader waits for."""
        self._socket.send_multipart([self._token, json.dumps(report).encode()])

    def receive(self) -> tuple[str, list[np.ndarray | None], dict[str, Any]]:
        header, *frames = self._socket.recv_multipart()
        name, shapes, details = json.loads(header)
        pairs = zip(frames, shapes, strict=True)
        return name, [shape and np.frombuffer(data, shape[0]).reshape(shape[1]) for data, shape in pairs], details

    def close(self) -> None:
        self._socket.context.destroy(linger=5000)


def _agree(port: int, token: bytes) -> tuple[int, bytes]:
    """Process 0's port and token, for everyone."""
    agreed = multihost_utils.broadcast_one_to_all(np.array([port, *token], np.int32))
    return int(agreed[0]), bytes(agreed[1:].tolist())


def _socket(kind: int, address: Address) -> zmq.Socket:
    opened = zmq.Context().socket(kind)
    opened.ipv6 = address.version == 6
    opened.sndhwm = 0  # a full queue would drop commands
    return opened


def _url(address: Address) -> str:
    return f"tcp://[{address}]" if address.version == 6 else f"tcp://{address}"


def _resolve(coordinator: str) -> Address:
    host = coordinator.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    try:
        return ipaddress.ip_address(socket.gethostbyname(host))
    except OSError as error:
        raise InvalidOption(f"the coordinator's host {host} is not known: {error}") from None
