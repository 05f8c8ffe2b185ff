"""One command on many hosts: process 0 does the work, and the others lend it their devices."""

from __future__ import annotations

import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from jaxinfer.engine.options import EngineOptions
from jaxinfer.parallel.options import ClusterOptions
from jaxinfer_serving.cli.flags import read_options

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline


def on_hosts(args: Namespace, work: Callable[[Callable[[], Pipeline]], None], load: Callable[..., Pipeline]) -> None:
    cluster = read_options(ClusterOptions, args)
    if not cluster.enabled:
        return work(load)

    from jaxinfer.engine import lockstep, startup
    from jaxinfer.parallel import hosts

    startup.configure_jax()
    host = hosts.join(cluster)
    if isinstance(host, hosts.Follower):
        with closing(host):
            return lockstep.follow(host, args.model, read_options(EngineOptions, args))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the followers are told
    failure = None
    try:
        work(partial(load, leader=host))
    except Exception as error:
        failure = str(error)
        raise
    finally:
        host.close(failure)
