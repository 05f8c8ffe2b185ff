"""One engine over several hosts. Process 0 has the schedulers; every process has a runner for its own devices."""

import hashlib
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxinfer_convert import resolve

from jaxinfer.engine import startup
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.runner import COMMANDS, Runner
from jaxinfer.errors import EngineError, InvalidOption
from jaxinfer.parallel.hosts import Follower, Leader, meet

log = logging.getLogger(__name__)


def lead(leader: Leader, folder: Path, options: EngineOptions, progress: bool) -> Runner:
    """Load on every host, and return a runner whose commands reach them all."""
    memories: list[Any] = [startup.free_memory(), *leader.greetings]
    memory = None if None in memories else min(memories)
    leader.send("load", memory=memory)
    runner = startup.load_runner(folder, options, memory, progress)
    for report in leader.gather():
        if "error" in report:
            raise InvalidOption(f"process {report['process']} could not load: {report['error']}")
        for name, ours in _identity(runner, options).items():
            if report[name] != ours:
                raise InvalidOption(f"process {report['process']} has another {name}; run the same command everywhere")
    leader.send("meet")
    meet(runner.step.mesh)
    runner.relay = leader.send
    return runner


def follow(follower: Follower, model: str, options: EngineOptions) -> None:
    """Run what process 0 sends until it says to stop."""
    follower.report(startup.free_memory())
    runner = None
    while True:
        name, arrays, details = follower.receive()
        if name == "stop":
            break
        if name == "load":
            try:
                runner = startup.load_runner(resolve(model, True), options, details["memory"], progress=True)
                follower.report({"process": jax.process_index(), **_identity(runner, options)})
            except (ValueError, OSError) as error:
                follower.report({"process": jax.process_index(), "error": str(error)})
        elif runner and name == "meet":
            meet(runner.step.mesh)
            log.info("Process %d is ready, and follows process 0", jax.process_index())
        elif runner and name in COMMANDS:
            getattr(runner, name)(*arrays)
    if details["error"]:
        raise EngineError(f"process 0 failed: {details['error']}")


def _identity(runner: Runner, options: EngineOptions) -> dict[str, str]:
    """What must be the same on every host. The last norm, which each holds whole, tells fine-tunes apart."""
    norm = np.asarray(runner.params["head"]["norm"]["weight"].addressable_data(0))
    model = hashlib.sha256(repr(runner.step.blueprint.config).encode() + norm.tobytes()).hexdigest()
    return {"model": model, **{name: repr(value) for name, value in asdict(options).items()}}
