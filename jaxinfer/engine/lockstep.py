"""One engine over several hosts. Process 0 has the schedulers; every process has a runner for its own devices.

The start has five stages: check, download, compare a stored head, test the kernels and load. The hosts go through each
side by side and then report to process 0, so one that fails or differs ends the job before the next stage begins.
"""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from jaxinfer_convert import ModelFiles, is_hub_id, locate

from jaxinfer.engine import preflight, startup, warmup
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.runner import COMMANDS, Runner
from jaxinfer.errors import EngineError, InvalidOption
from jaxinfer.kernels.tiles import Entries
from jaxinfer.models.loading import Folder, has_own_head, read_config
from jaxinfer.parallel.hosts import Follower, Leader, meet

log = logging.getLogger(__name__)

Facts = dict[str, str]
"""What must be the same on every host, by name."""


def lead_download(leader: Leader, files: ModelFiles, options: EngineOptions, progress: bool) -> ModelFiles:
    """Bring to every host what it cannot read in place, from the commit that this one found."""
    files = replace(files, in_place=jax.process_count() > 1)
    preflight.check_download(files, options)
    leader.send("check", commit=files.commit)
    _expect(leader, _flags(options))
    leader.send("download")
    _download(files, progress)
    _expect(leader, {})
    return files


def lead(leader: Leader, folder: Folder, options: EngineOptions, progress: bool) -> Runner:
    """Load on every host, after `lead_download`, and return a runner whose commands reach them all."""
    memories: list[Any] = [startup.open_devices(options), *leader.greetings]
    memory = None if None in memories else min(memories)
    leader.send("compare")
    own_head = any([_compare_heads(folder, 0), *_expect(leader, {})])
    loader = startup.Loader(folder, options, memory, progress, own_head=own_head)
    leader.send("test", memory=memory, tiles=loader.kernels.hardware.tiles.entries, own_head=own_head)
    rejected = loader.check_kernels()
    for theirs in _expect(leader, {}):  # a kernel that fails on any host is used on none
        rejected = theirs | rejected
    leader.send("load", rejected=rejected)
    runner = loader.load(rejected)
    _expect(leader, _identity(runner))
    leader.send("meet")
    meet(runner.programs.mesh)
    runner.relay = leader.send
    return runner


def follow(follower: Follower, model: str, options: EngineOptions, on_ready: Callable[[], None]) -> None:
    """Run what process 0 sends until it says to stop. `on_ready` is called before the hosts first compute together."""
    follower.report(startup.open_devices(options))
    start = _FollowerStart(model, options, follower.process_id)
    stages: dict[str, Callable[..., Facts]] = {
        "check": start.check,
        "download": start.download,
        "compare": start.compare,
        "test": start.test,
        "load": start.load,
    }
    compilation: warmup.Compilation | None = None
    while True:
        name, arrays, details = follower.receive()
        if name == "stop":
            break
        if name in stages:
            try:
                follower.report({"process": follower.process_id, "facts": stages[name](**details)})
            except (ValueError, OSError) as error:
                follower.report({"process": follower.process_id, "error": str(error)})
        elif name == "meet":
            on_ready()
            meet(start.runner.programs.mesh)
            log.info("Process %d is ready, and follows process 0", follower.process_id)
        elif name == "compile":
            compilation = warmup.Compilation.of(
                start.runner.programs
            ).start()  # meanwhile, this host can be told to stop
        elif name in COMMANDS:
            if compilation:
                compilation.wait(progress=False)
                compilation = None
            getattr(start.runner, name)(*arrays)
    if details["error"]:
        raise EngineError(f"process 0 failed: {details['error']}")


class _FollowerStart:
    """A follower's side of each stage. Process 0 asks for one only if the one before went well."""

    files: ModelFiles  # after `check`
    loader: startup.Loader  # after `test`
    runner: Runner  # after `load`

    def __init__(self, model: str, options: EngineOptions, process_id: int) -> None:
        self._model, self._options, self._process_id = model, options, process_id

    def check(self, commit: str | None) -> Facts:
        # A branch may have moved since process 0 looked, or be at an older commit in this host's cache.
        revision = commit if commit and is_hub_id(self._model) else self._options.revision
        self.files = replace(locate(self._model, revision, self._options.base_model), in_place=True)
        preflight.check_download(self.files, self._options)
        return _flags(self._options)

    def download(self) -> Facts:
        _download(self.files, progress=True)
        return {}

    def compare(self) -> Facts:
        return _compare_heads(self.files, self._process_id)

    def test(self, memory: int | None, tiles: Entries, own_head: bool) -> Facts:
        self.loader = startup.Loader(self.files, self._options, memory, progress=True, tiles=tiles, own_head=own_head)
        return self.loader.check_kernels()

    def load(self, rejected: dict[str, str]) -> Facts:
        self.runner = self.loader.load(rejected)
        return _identity(self.runner)


def _download(files: ModelFiles, progress: bool) -> None:
    files.download(progress)
    if files.headers:  # reading them now lets a store's refusal end this stage
        log.info("This host reads its own slices of %s in place, and keeps no copy", files.name)


def _compare_heads(folder: Folder, process_id: int) -> Facts:
    """Empty unless a stored head differs from the table that it is tied to. Each host reads its share of the rows."""
    config = read_config(folder, own_head=False)
    return {"head": "differs"} if has_own_head(folder, config, process_id, jax.process_count()) else {}


def _expect(leader: Leader, ours: Facts) -> list[Facts]:
    """Wait until every follower has finished the stage, and refuse one that failed or differs from this host."""
    reports = leader.gather()
    for report in reports:
        if "error" in report:
            raise InvalidOption(f"process {report['process']} could not load: {report['error']}")
        for name, value in ours.items():
            if report["facts"].get(name) != value:
                raise InvalidOption(f"process {report['process']} has another {name}; run the same command everywhere")
    return [report["facts"] for report in reports]


def _flags(options: EngineOptions) -> Facts:
    return {name: repr(value) for name, value in asdict(options).items()}


def _identity(runner: Runner) -> Facts:
    """The last norm, which each host holds whole, tells fine-tunes apart."""
    norm = np.asarray(runner.params["head"]["norm"]["weight"].addressable_data(0))
    facts = {"model": repr(runner.programs.engine_config.model_config).encode() + norm.tobytes()}
    if runner.drafter_arrays:  # hosts that drew different drafts would check different tokens
        whole = (
            each
            for each in jax.tree.leaves(runner.drafter_arrays.params)
            if each.ndim == 1 and each.is_fully_replicated
        )
        facts["drafter"] = b"".join(np.asarray(each.addressable_data(0)).tobytes() for each in whole)
    return {name: hashlib.sha256(data).hexdigest() for name, data in facts.items()}
