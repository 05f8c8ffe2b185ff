"""From a folder to a runner that is ready: process settings, loading and warming up."""

import ctypes
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np

from jaxinfer import sampling
from jaxinfer.engine.blueprint import GPU_MEMORY_SHARE, Blueprint
from jaxinfer.engine.inputs import packed_size
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.params import load_params
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.sizes import SCORE_ROWS
from jaxinfer.engine.step import Step
from jaxinfer.models import open_weights, read_config
from jaxinfer.parallel.mesh import DATA
from jaxinfer.progress import track

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def configure_jax() -> None:
    """Defaults that suit an engine. Whatever the user has set stays."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both spellings
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))  # read when a GPU is opened
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxinfer"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def free_memory() -> int | None:
    """The bytes that the fullest local device has left, if that can be known."""
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        reports = [device.memory_stats() for device in devices]
        return min(report["bytes_limit"] - report["bytes_in_use"] for report in reports) if all(reports) else None
    with suppress(AttributeError, ValueError):  # only Unix says
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(devices)
    return None


def load_runner(
    folder: Path,
    options: EngineOptions,
    memory: int | None,
    progress: bool,
    logits_fn: sampling.LogitsFunction | None = None,
) -> Runner:
    config = read_config(folder)
    step = Step(Blueprint.draw(config, open_weights(folder, config), options, jax.devices(), memory), logits_fn)
    if not options.max_model_len and (context := step.sizes.max_model_len) < config.max_positions:
        log.warning(f"The cache holds {context} tokens, so the context is cut to that from {config.max_positions}.")
    runner = Runner(step, load_params(step.lazy_params, step.mesh, progress))
    if step.blueprint.kernels.platform == "cpu":
        _keep_freed_memory()
    return runner


def warm_up(runner: Runner, progress: bool) -> None:
    """Compile every shape, through the calls that requests make. The inputs are padding, so no state changes."""
    config, sizes, ranks = runner.step.blueprint.config, runner.step.sizes, runner.step.mesh.shape[DATA]

    def filled(size: int, value: int = 0) -> np.ndarray:
        return np.full(ranks * size, value, np.int32)

    def draw(rows: int) -> None:
        runner.head(filled(rows))
        for mask in (None, runner.full_mask(ranks * rows)):
            runner.sample(filled(rows, -1), mask)

    spare, one = filled(1, sizes.max_num_seqs), np.zeros(1, np.int32)
    calls: list[Callable[[], object]] = [
        partial(runner.admit, spare, one, *jax.tree.leaves(sampling.blank(config.vocab_size))),
        partial(runner.set_pages, spare, one),
        *(partial(runner.forward, filled(packed_size(bucket, sizes))) for bucket in sizes.token_buckets),
        *(partial(draw, rows) for rows in sizes.row_buckets),
        partial(runner.score, filled(SCORE_ROWS), filled(SCORE_ROWS)),
        partial(runner.logits, filled(SCORE_ROWS)),
    ]
    if vision := config.vision:
        pixels = np.zeros((vision.image_size, vision.image_size, 3), np.float32)
        calls.append(partial(runner.splice, one, pixels, filled(sizes.max_step_tokens, -1)))
    for call in track(calls, len(calls), "Compiling", progress):
        call()
    jax.block_until_ready((runner.cache, runner.draws))


def _keep_freed_memory() -> None:
    """XLA takes each call's scratch memory from malloc, which by default hands it back and faults it in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting, size in ((M_MMAP_THRESHOLD, 32 << 20), (M_TRIM_THRESHOLD, 128 << 20), (M_TOP_PAD, 64 << 20)):
            mallopt(setting, size)
