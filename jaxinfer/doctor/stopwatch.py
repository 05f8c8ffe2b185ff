"""Time a kernel as a step runs it: many launches in a row, each on data that is in no cache."""

import math
from functools import partial
from typing import Any

import jax

from jaxinfer.engine.roofline import seconds
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.base import Trial, total_bytes

STREAM_BYTES = 512 * 2**20  # several times any chip's cache, and long enough to hide the host's dispatch
MOST_COPIES = 32
SECONDS_A_ROUND, ROUNDS = 0.02, 3


class Stopwatch:
    """Holds copies of one probe's data, on which any choice of tiles can be timed."""

    def __init__(self, trial: Trial, memory: int | None) -> None:
        held = total_bytes(trial.abstract_arguments)
        wanted = math.ceil(STREAM_BYTES / trial.probe.cost(trial.kernels).bytes)
        most = 1 if trial.kernels.hardware.interpret else MOST_COPIES
        self._trial, self._copies = trial, max(1, min(wanted, most, memory // 3 // held if memory else 1))
        # An accelerator gets all the launches in one program. A CPU's dispatch costs it little, and compiling more.
        self._in_program = 1 if trial.kernels.hardware.runs_on_cpu else self._copies
        data = trial.prepare()[:2]
        copies = [data, *(jax.device_put(data, trial.device, may_alias=False) for _ in range(self._copies - 1))]
        self._states, self._inputs = [state for state, _ in copies], [inputs for _, inputs in copies]

    def lower(self, kernels: Kernels) -> jax.stages.Lowered:
        once = jax.jit(partial(self._trial.probe.run, kernels))

        def launches(states: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = list(map(once, states, inputs))
            return [out for out, _ in results], [state for _, state in results]

        state, inputs = self._trial.abstract_arguments
        return self._trial.jit(launches).lower([state] * self._in_program, [inputs] * self._in_program)

    def seconds(self, program: jax.stages.Compiled) -> float:
        """Of one launch, in the best of a few rounds."""

        def every_copy() -> Any:
            for first in range(0, self._copies, self._in_program):
                some = slice(first, first + self._in_program)
                outs, self._states[some] = program(self._states[some], self._inputs[some])
            return outs[-1]

        estimate = seconds(every_copy, 1)
        if estimate > ROUNDS * SECONDS_A_ROUND:
            return estimate / self._copies
        repeats = math.ceil(SECONDS_A_ROUND / estimate)
        return min(seconds(every_copy, repeats) for _ in range(ROUNDS)) / self._copies
