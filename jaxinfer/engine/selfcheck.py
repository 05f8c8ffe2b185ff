"""Check the tuned kernels on the device, at the model's own shapes, before its weights are loaded."""

from contextlib import suppress

from jaxinfer.engine.calls import distinct_calls, main_buckets
from jaxinfer.engine.compiled import Shape
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.memory import is_out_of_memory
from jaxinfer.engine.warmup import Compilation
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.base import Trial

CONTEXT = 256  # a few blocks of keys


def needs_check(kernels: Kernels) -> bool:
    return kernels.name != "xla" and not kernels.hardware.interpret


def failed_kernels(engine_config: EngineConfig, progress: bool = False) -> dict[str, str]:
    """The operations that must be left to XLA, and why."""
    trials = kernel_trials(engine_config)
    compile_trials(trials, progress)
    failures: dict[str, str] = {}
    for trial in trials:
        if trial.probe.operation not in failures and (fault := check(trial)[1]):
            failures[trial.probe.operation] = describe_fault(trial, fault)
    return failures


def kernel_trials(engine_config: EngineConfig) -> list[Trial]:
    """Of the calls that launch a tuned kernel."""
    kernels, device = engine_config.kernels, engine_config.mesh.local_devices[0]
    probes = [
        probe for tokens in main_buckets(engine_config) for probe in distinct_calls(engine_config, tokens, CONTEXT)
    ]
    return [trial for probe in probes if _has_kernel(trial := Trial(probe, kernels, device))]


def compile_trials(trials: list[Trial], progress: bool = False) -> None:
    """Side by side, ahead of `check`, which meets any failure again and reports it."""
    with suppress(Exception):
        jobs = [[Shape(trial.probe.label, *program)] for trial in trials for program in trial.programs()]
        Compilation(lambda: jobs).start().wait(progress, "Checking kernels")


def check(trial: Trial) -> tuple[float | None, str | None]:
    """The kernel's error if it runs, and what is wrong with it if anything is."""
    try:
        error = trial.error()
    except Exception as failure:  # Pallas and the compilers raise every kind
        if is_out_of_memory(failure):
            raise
        first_line = str(failure).strip().partition("\n")[0][:300]  # a compiler's message can run to pages
        return None, f"fails with {type(failure).__name__}: {first_line}"
    return error, None if error <= trial.tolerance else f"differs from its reference by {error:.2%}"


def describe_fault(trial: Trial, fault: str) -> str:
    return f"for {trial.probe.label} in a step of {trial.probe.tokens}, its kernel {fault}"


def _has_kernel(trial: Trial) -> bool:
    if trial.probe.backend(trial.kernels) == "xla":
        return False
    try:
        return trial.has_kernel
    except Exception:  # one that cannot even be traced is for `check` to report
        return True
