"""Noticing that a host is lost, and ending every other with a line that says which.

The threads that do the work may then be stuck in a collective, so each process watches from a thread and a socket of
its own. ZeroMQ exchanges heartbeats outside Python, so a busy process is not taken for a silent one, and it drops a
connection that closes or falls silent. Followers watch process 0, which watches them all and passes on what it sees.
"""

import ctypes
import hmac
import logging
import os
import signal
import socket
import threading
from abc import ABC, abstractmethod
from typing import NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

log = logging.getLogger(__name__)

SILENCE_SECONDS = 20  # after which a host counts as lost
POLL_MILLISECONDS, LINGER_MILLISECONDS = 100, 1000


class Watch(ABC):
    def __init__(self, channel: zmq.Socket) -> None:
        """`channel` must not be bound or connected yet."""
        self._channel = channel
        channel.heartbeat_ivl, channel.heartbeat_timeout = 1000, 1000 * SILENCE_SECONDS
        self._drops = channel.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="jaxinfer-watch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def end(self, wait: float) -> None:
        """An error in this process may come of a lost host, so `wait` gives that news some seconds to arrive."""
        self._thread.join(wait)
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        poller = zmq.Poller()
        for each in (self._channel, self._drops):
            poller.register(each, zmq.POLLIN)
        while not self._ended.is_set():
            poller.poll(POLL_MILLISECONDS)
            dropped = self._drops.poll(0)
            if self._channel.poll(0):  # a peer's last message comes before the news that it has gone
                self._receive()
            elif dropped and (host := self._host_at(int(recv_monitor_message(self._drops)["value"]))):
                self._exit(host)
        self._close(lost="")

    def _exit(self, host: str) -> NoReturn:
        log.error("jaxinfer: lost %s: it ended, or was silent for %d s. Every host stops", host, SILENCE_SECONDS)
        self._close(lost=host)
        os._exit(1)

    def _close(self, lost: str) -> None:
        self._channel.disable_monitor()  # or ZeroMQ could wait for ever to report a drop
        self._channel.context.destroy(linger=LINGER_MILLISECONDS)

    @abstractmethod
    def _receive(self) -> None: ...

    @abstractmethod
    def _host_at(self, descriptor: int) -> str | None:
        """Who was at the other end of a connection that has been dropped. None for a stranger."""


class LeaderWatch(Watch):
    def __init__(self, channel: zmq.Socket, token: bytes) -> None:
        super().__init__(channel)
        self._token = token
        self._peers: list[bytes] = []
        self._hosts: dict[int, str] = {}  # by the file descriptor of the connection

    def _receive(self) -> None:
        peer, *frames = self._channel.recv_multipart(copy=False)
        if len(frames) == 2 and hmac.compare_digest(frames[0].bytes, self._token):
            self._peers.append(peer.bytes)
            self._hosts[int(frames[1].get(zmq.SRCFD))] = frames[1].bytes.decode()

    def _host_at(self, descriptor: int) -> str | None:
        return self._hosts.get(descriptor)

    def _close(self, lost: str) -> None:
        for peer in self._peers:
            self._channel.send_multipart([peer, lost.encode()])
        super()._close(lost)


class FollowerWatch(Watch):
    def __init__(self, channel: zmq.Socket, leader_host: str) -> None:
        super().__init__(channel)
        self._leader_host = leader_host

    def greet(self, token: bytes, process_id: int) -> None:
        self._channel.send_multipart([token, f"process {process_id}, on {socket.gethostname()}".encode()])

    def start(self) -> None:
        _delay_aborts()
        super().start()

    def _receive(self) -> None:
        """Process 0 sends one message: the host that is lost, or nothing when the job ends in order."""
        if lost := self._channel.recv().decode():
            self._exit(lost)
        self._ended.set()

    def _host_at(self, descriptor: int) -> str:
        return f"process 0, on {self._leader_host}"


def _delay_aborts() -> None:
    """JAX aborts the instant that process 0 dies, from C++, which would leave the watch no time to say why.

    With C's `sleep` as the handler, the aborting thread first sleeps for the signal's number of seconds, which is 6.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGABRT, libc.sleep)
