"""One command on many hosts: process 0 does the work, and the others lend it their devices."""

from __future__ import annotations

import logging
import os
import signal
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from jaxinfer.engine.options import EngineOptions
from jaxinfer.parallel.options import ClusterOptions
from jaxinfer_serving.cli.flags import read_options
from jaxinfer_serving.cli.process import keep_freed_memory

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 20  # after the drain, for process 0 to end its requests, save its results and say stop


def on_hosts(
    args: Namespace,
    work: Callable[[Callable[[], Pipeline]], None],
    load: Callable[..., Pipeline],
    drain_seconds: float = 0,
) -> None:
    """`drain_seconds` is how long `work` may go on computing after SIGTERM."""
    cluster = read_options(ClusterOptions, args)
    if not cluster.enabled:
        return work(load)

    from jaxinfer.engine import lockstep, startup
    from jaxinfer.parallel import hosts

    options = read_options(EngineOptions, args)
    startup.configure_jax(options)
    host = hosts.join(cluster)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that each host takes leave of the others
    if isinstance(host, hosts.Follower):

        def on_ready() -> None:
            keep_freed_memory()
            outlast_signals(drain_seconds + CLOSING_SECONDS)

        with closing(host):
            return lockstep.follow(host, args.model, options, on_ready)
    failure = None
    try:
        work(partial(load, leader=host))
    except Exception as error:
        failure = str(error)
        raise
    finally:
        host.close(failure)


def outlast_signals(seconds: float) -> None:
    """From now on, SIGTERM and Ctrl-C end this process only after `seconds`.

    Slurm and Kubernetes signal every process of a job, and process 0 needs the others' devices while it drains.
    """

    def give_up(number: int) -> None:
        logger.error("Process 0 did not stop within %g s; to stop a job, signal process 0 or all of them", seconds)
        os._exit(128 + number)  # the main thread may be inside a collective, where no exception reaches it

    def wait(number: int, _: object) -> None:
        logger.info("Stopping once process 0 does, in %g s at most", seconds)
        deadline = threading.Timer(seconds, give_up, [number])
        deadline.daemon = True
        deadline.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, wait)
