"""The doctor's round, which gives each finding as soon as it is made."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
from jaxinfer_convert import resolve

from jaxinfer.doctor.findings import Finding, Kernel, Model, Note, Problem, Rates, Speed
from jaxinfer.doctor.machine import examine_machine
from jaxinfer.doctor.steps import time_steps
from jaxinfer.doctor.stopwatch import Stopwatch
from jaxinfer.doctor.tuner import tune
from jaxinfer.engine.calls import distinct_calls, main_buckets
from jaxinfer.engine.config import DoesNotFit, EngineConfig, drafter_builder, select_kernels, weight_bytes
from jaxinfer.engine.drivers import has_tpu
from jaxinfer.engine.memory import explaining_out_of_memory, memory_budget
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.roofline import ACCELERATOR_SIZES, CPU_SIZES, CeilingSizes, measure_ceilings
from jaxinfer.engine.selfcheck import check, compile_trials, describe_fault
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.base import Probe, Trial
from jaxinfer.kernels.tiles import save_entries, table_path
from jaxinfer.models import ModelConfig, abstract_weights, read_config
from jaxinfer.models.families import qwen3_moe
from jaxinfer.models.fields import Fields


@dataclass(frozen=True)
class Scale:
    """How much work to give a device."""

    batch: int
    context: int
    ceiling_sizes: CeilingSizes
    sample_model: dict[str, int]  # the sizes of the model to examine if none is named


def _sample(layers: int, hidden: int, heads: int, experts: int, width: int, vocab: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocab}
    return sizes | {"num_key_value_heads": heads // 4, "num_experts": experts, "moe_intermediate_size": width}


ACCELERATOR = Scale(64, 1024, ACCELERATOR_SIZES, _sample(4, 2048, 32, 64, 768, 65536))
CPU = Scale(8, 128, CPU_SIZES, _sample(2, 1024, 8, 32, 512, 16384))
INTERPRETER = Scale(2, 16, CeilingSizes(2**24, 256), _sample(1, 128, 4, 16, 64, 512))

CPU_BYTES = 4 * 10**9  # of weights at most, since a CPU shares its memory, and more layers would tell nothing new


def examine(model: str | None, options: EngineOptions, tuning: bool = False) -> Iterator[Finding]:
    """Reads only the model's config."""
    if model is None and options.revision:
        raise InvalidOption(f"revision={options.revision!r} needs a model")
    config = (
        read_config(resolve(model, weights=False, revision=options.revision, base_model=options.base_model))
        if model
        else None
    )
    if has_tpu():
        yield Note("On a TPU pod, run this on every worker at once: the chips start only when all the hosts have come.")
    machine, remarks = examine_machine(options)
    yield machine
    yield from remarks
    if machine.platform is None:
        return
    try:
        with explaining_out_of_memory():
            examination = Examination(config, options)
            yield examination.rates
            yield from examination.describe(model or "a sample MoE")
            yield from examination.check_kernels()
            if tuning:
                yield from examination.tune_kernels()
            yield from examination.time_steps()
    except InvalidOption as error:  # what was found until then still stands
        yield Problem(str(error))


class Examination:
    """Of one model on this host's devices. A wrong kernel, or a faster tile, changes what is done afterwards."""

    def __init__(self, config: ModelConfig | None, options: EngineOptions) -> None:
        self._options, self._device = options, jax.local_devices()[0]
        self._memory = memory_budget(options)
        kernels = select_kernels(options, self._device)
        self.scale = INTERPRETER if kernels.hardware.interpret else CPU if kernels.native_cpu else ACCELERATOR
        self._whole = config or _sample_config(self.scale)
        self._build_drafter = drafter_builder(self._whole, options)  # a head may read layers that are left out below
        self.engine_config = self._fit(self._whole, kernels)
        self._whole_fits = self.engine_config.model_config.layers == self._whole.layers
        if kernels.hardware.runs_on_cpu:
            self.engine_config = self._lighten(self.engine_config)

    @cached_property
    def rates(self) -> Rates:
        ceilings = measure_ceilings(self._device, self.scale.ceiling_sizes)
        return Rates(ceilings.bandwidth, ceilings.flops)

    def describe(self, name: str) -> Iterator[Finding]:
        engine_config, kernels = self.engine_config, self.engine_config.kernels
        yield Model(
            name=name,
            layers=engine_config.model_config.layers,
            all_layers=self._whole.layers,
            dtype=np.dtype(kernels.dtype).name,
            kv_cache_dtype=self._options.kv_cache_dtype,
            mesh={str(axis): size for axis, size in engine_config.mesh.shape.items()},
            kernels={operation: choice.backend for operation, choice in engine_config.choices.items()},
            interpreted=kernels.hardware.interpret,
        )
        if not self._whole_fits:
            yield Problem(f"The whole of {name} does not fit; try --quantize int8 or int4, or more devices.")
        if kernels.hardware.interpret:
            yield Note("The kernels run under an interpreter, so their times say nothing about any accelerator.")
        yield from map(Note, engine_config.fallbacks)

    def check_kernels(self) -> Iterator[Finding]:
        kernels = self.engine_config.kernels
        rejected: dict[str, str] = {}
        probes = self._probes(main_buckets(self.engine_config, self.scale.batch))
        trials = [Trial(probe, kernels, self._device) for probe in probes]
        compile_trials(trials)
        for probe, trial in zip(probes, trials, strict=True):
            backend = probe.backend(kernels)
            error, fault = check(trial)
            speed = None if fault else self._time(trial)
            error = None if error is None or math.isinf(error) else error
            yield Kernel(probe.operation, backend, probe.label, probe.tokens, not fault, error, speed)
            if fault:
                reason = describe_fault(trial, fault)
                rejected.setdefault(probe.operation, reason)
                remedy = "Try another version of JAX" if backend == "xla" else "An engine will use XLA for it instead"
                yield Problem(f"{probe.operation.capitalize()}: {reason}. {remedy}.")
        if rejected:
            self.engine_config = self._fit(self.engine_config.model_config, kernels.rejecting(rejected))

    def tune_kernels(self, seconds: float | None = None) -> Iterator[Finding]:
        """The sizes of step that matter most come first. The table is saved after each kernel."""
        deadline = None if seconds is None else time.monotonic() + seconds
        kernels, buckets = self.engine_config.kernels, main_buckets(self.engine_config, self.scale.batch)
        settled: set[str] = set()
        for probe in self._probes([*buckets, *self.engine_config.sizes.token_buckets]):
            if deadline and time.monotonic() > deadline:
                break
            if tuned := tune(Trial(probe, kernels, self._device), self._memory, settled, deadline):
                save_entries(kernels.hardware.chip, tuned.tiles)
                kernels = kernels.with_tiles({**kernels.hardware.tiles.entries, **tuned.tiles})
                settled.update(tuned.tiles)
                yield tuned
        if settled:
            self.engine_config = self._fit(self.engine_config.model_config, kernels)
            yield Note(f"Later starts will use the tiles in {table_path(kernels.hardware.chip)}.")
        else:
            yield Note("Nothing was tuned: these kernels have no tiles.")

    def time_steps(self) -> Iterator[Finding]:
        batch, context = self.scale.batch, self.scale.context
        return time_steps(self.engine_config, self.rates, batch, context, self._options.prefix_cache)

    def _probes(self, buckets: list[int]) -> list[Probe]:
        probes: list[Probe] = []
        for tokens in buckets:
            probes += distinct_calls(self.engine_config, tokens, self.scale.context)
        return list(dict.fromkeys(probes))

    def _time(self, trial: Trial) -> Speed:
        stopwatch = Stopwatch(trial, self._memory)
        seconds = stopwatch.seconds(stopwatch.lower(trial.kernels).compile())
        return Speed.of(seconds, *trial.probe.cost(trial.kernels), self.rates)

    def _lighten(self, engine_config: EngineConfig) -> EngineConfig:
        """With no more layers than take CPU_BYTES."""
        held = weight_bytes(engine_config.model, engine_config.mesh) * engine_config.mesh.size
        if held <= CPU_BYTES:
            return engine_config
        config = engine_config.model_config
        layers = max(_fewest_layers(config), config.layers * CPU_BYTES // held)
        return self._fit(replace(config, layers=layers), engine_config.kernels)

    def _fit(self, config: ModelConfig, kernels: Kernels) -> EngineConfig:
        """With as many of the model's layers as fit."""
        try:
            weights, devices, drafter = abstract_weights(config), jax.local_devices(), self._build_drafter
            return EngineConfig.resolve(config, weights, self._options, devices, self._memory, kernels, drafter)
        except DoesNotFit:
            if config.layers == (fewest := _fewest_layers(config)):
                raise
            return self._fit(replace(config, layers=max(fewest, config.layers * 3 // 4)), kernels)


def _fewest_layers(config: ModelConfig) -> int:
    """An engine needs one with attention."""
    return 1 + min(set(range(config.layers)) - set(config.layers_without_attention))


def _sample_config(scale: Scale) -> ModelConfig:
    fixed = {"head_dim": 128, "num_experts_per_tok": 8, "intermediate_size": 1024, "max_position_embeddings": 8192}
    return replace(qwen3_moe.read(Fields(fixed | scale.sample_model, Path("sample"))), family="qwen3_moe")
