"""From a folder to a runner that is ready: process settings and loading."""

import logging
import os
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path

import jax
from jaxinfer_convert import ModelFiles

from jaxinfer import sampling
from jaxinfer.engine.adapters.library import Library
from jaxinfer.engine.adapters.permanent import beside_packed
from jaxinfer.engine.config import EngineConfig, drafter_builder, select_kernels
from jaxinfer.engine.drivers import unused_accelerator
from jaxinfer.engine.memory import explaining_out_of_memory, memory_budget, size_gpu_pool
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.params import load_params
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.selfcheck import failed_kernels, needs_check
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.tiles import Entries, cache_folder
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.cache_warnings import cache_warnings
from jaxinfer.models.loading import Folder, log_notices
from jaxinfer.speculation.lookup import Lookup

log = logging.getLogger(__name__)

CACHE_THRESHOLD, JAX_CACHE_THRESHOLD = "jax_persistent_cache_min_compile_time_secs", 1.0


def configure_jax(options: EngineOptions) -> None:
    """Defaults that suit an engine, to be set before JAX opens its devices. Whatever the user has set stays."""
    size_gpu_pool(options)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        if jax.config.values[CACHE_THRESHOLD] == JAX_CACHE_THRESHOLD and CACHE_THRESHOLD.upper() not in os.environ:
            jax.config.update(CACHE_THRESHOLD, 0.0)  # a step has many programs that each compile in under a second


def open_devices(options: EngineOptions) -> int | None:
    """Start JAX, and give the bytes that the engine may use on each device, if they can be known."""
    configure_jax(options)
    _warn_of_unused_accelerator()
    return memory_budget(options)


def load_runner(
    folder: Path,
    options: EngineOptions,
    memory: int | None,
    progress: bool,
    logits_fn: sampling.LogitsFunction | None = None,
    drafter: Lookup | None = None,
) -> Runner:
    loader = Loader(folder, options, memory, progress)
    loader.check_adapters()
    return loader.load(loader.check_kernels(), logits_fn, drafter)


class Loader:
    """The two stages of loading. Several hosts must run the same kernels, so they compare notes in between."""

    def __init__(
        self,
        folder: Folder,
        options: EngineOptions,
        memory: int | None,
        progress: bool,
        tiles: Entries | None = None,
        own_head: bool | None = None,
    ) -> None:
        """`tiles` take the place of this host's own table. `own_head` is for `read_config`."""
        self._folder, self._options, self._memory, self._progress = folder, options, memory, progress
        self._config = read_config(folder, own_head)
        kernels = select_kernels(options, jax.local_devices()[0])
        self.kernels = kernels if tiles is None else kernels.with_tiles(tiles)
        self._permanent = beside_packed(folder, self._config, options, self.kernels)
        if self._permanent:
            self._folder, self._config, self._options, _ = self._permanent

    def check_adapters(self) -> None:
        """Refuse one that no slot can hold now, and not after the base has taken minutes to load."""
        for name, path in self._options.adapters.items():
            Library(self._engine_config.adapters).load(name, path)

    @explaining_out_of_memory()
    def check_kernels(self) -> dict[str, str]:
        """The operations whose kernels fail on this host, and why."""
        return failed_kernels(self._engine_config, self._progress) if needs_check(self.kernels) else {}

    @explaining_out_of_memory()
    def load(
        self,
        rejected: Mapping[str, str],
        logits_fn: sampling.LogitsFunction | None = None,
        drafter: Lookup | None = None,
    ) -> Runner:
        engine_config = self._resolve(self.kernels.rejecting(rejected)) if rejected else self._engine_config
        if drafter:  # the caller's own, all of whose drafts are checked
            engine_config = engine_config.with_drafter(drafter, (drafter.max_drafts,))
        programs = Programs(engine_config, logits_fn)
        context, longest = programs.sizes.max_model_len, self._config.max_positions
        if context < longest and not self._options.max_model_len:
            log.warning(f"The cache holds {context} tokens, so the context is cut to that from {longest}.")
        if self.kernels.hardware.interpret:
            name = self.kernels.name.upper()
            log.warning(f"The {name} kernels run under an interpreter on this CPU, which checks them and is very slow.")
        for warning in programs.engine_config.fallbacks + cache_warnings(programs.engine_config.model, self.kernels):
            log.warning(warning)
        params = load_params(programs.lazy_params, programs.mesh, self._progress)
        draft_params = load_params(programs.drafter.lazy_params, programs.mesh) if programs.drafter else None
        if isinstance(self._folder, ModelFiles):
            self._folder.check_unchanged()
        return Runner(programs, params, draft_params)

    @cached_property
    def _engine_config(self) -> EngineConfig:
        """With every kernel. Resolving one reads the header of each file of weights."""
        return self._resolve(self.kernels)

    def _resolve(self, kernels: Kernels) -> EngineConfig:
        config, options = self._config, self._options
        build_drafter = drafter_builder(config, options, self._folder, self._progress)
        weights = open_weights(self._folder, config)
        resolved = EngineConfig.resolve(config, weights, options, jax.devices(), self._memory, kernels, build_drafter)
        if kernels is self.kernels:  # and not again without those that fail
            log_notices(config, weights)
        return resolved.with_permanent_adapter(self._permanent.adapter) if self._permanent else resolved


@cache
def _warn_of_unused_accelerator() -> None:
    """JAX falls back to the CPU when a plugin is missing or does not start."""
    asked_for_cpu = jax.config.values["jax_platforms"] == "cpu"
    if jax.default_backend() == "cpu" and not asked_for_cpu and (problem := unused_accelerator()):
        log.warning(f"Running on the CPU. {problem}")
