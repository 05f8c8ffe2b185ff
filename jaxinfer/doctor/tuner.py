"""Search for faster tiles, by changing one size at a time and keeping what is both faster and right."""

import math
import os
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxinfer.doctor.findings import Tuned
from jaxinfer.doctor.stopwatch import Stopwatch
from jaxinfer.engine.selfcheck import check
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.base import Trial
from jaxinfer.kernels.tiles import Candidates, Entries, Shape, TileTable, Tiling, entry_key

LEAST_GAIN = 0.02  # anything smaller may be noise
CPU_LEAST_GAIN, CPU_REMATCHES = 0.05, 7  # a CPU shares its caches and its memory, so its speed drifts


class Change(NamedTuple):
    key: str  # of an entry in the table
    name: str
    value: Any


class Timed(NamedTuple):
    seconds: float
    program: jax.stages.Compiled | None = None


class Question(NamedTuple):
    """What a kernel asked of the table."""

    entry: dict[str, Any]  # the values that it got, where they are not its defaults
    alternatives: list[Change]


def tune(
    trial: Trial, memory: int | None, settled: Collection[str] = (), deadline: float | None = None
) -> Tuned | None:
    """None if no tiles work, or there are none to tune but the `settled` keys. `deadline` is by `time.monotonic`."""
    asked = _questions(trial, trial.kernels.hardware.tiles.entries)
    if not (open_keys := asked.keys() - set(settled)):
        return None
    stopwatch = Stopwatch(trial, memory)
    entries = {**trial.kernels.hardware.tiles.entries, **{key: question.entry for key, question in asked.items()}}
    tried: set[str] = set()
    [first] = _time_all(stopwatch, [trial.kernels], tried)
    best, on_cpu = first, trial.kernels.native_cpu
    changes = [change for key in open_keys for change in asked[key].alternatives]

    while changes and (deadline is None or time.monotonic() < deadline):
        tables = [_changed(entries, change) for change in changes]
        timed = _time_all(stopwatch, [trial.kernels.with_tiles(table) for table in tables], tried)
        fastest_first = sorted(range(len(timed)), key=lambda index: timed[index].seconds)
        faster = [index for index in fastest_first if timed[index].seconds < best.seconds * (1 - LEAST_GAIN)]
        if on_cpu:
            faster = [index for index in faster if _wins_in_turns(stopwatch, timed[index], best)]
        winner = next((index for index in faster if _is_right(trial, tables[index])), None)
        if winner is None:
            break
        entries, best = tables[winner], timed[winner]

        # The next round tries the other gains on top of this one, and any question that this choice has raised.
        promising = [changes[index] for index in faster if changes[index][:2] != changes[winner][:2]]
        raised = {key: each for key, each in _questions(trial, entries).items() if key not in {*open_keys, *settled}}
        changes = promising + [change for question in raised.values() for change in question.alternatives]
        entries |= {key: question.entry for key, question in raised.items()}
        open_keys |= raised.keys()

    if best.program is None:
        return None
    tiles = {key: dict(entries[key]) for key in sorted(open_keys)}
    earlier = first.seconds if first.program else None
    return Tuned(trial.probe.operation, trial.probe.label, trial.probe.tokens, earlier, best.seconds, tiles)


def _changed(entries: Entries, change: Change) -> dict[str, Any]:
    return {**entries, change.key: {**entries.get(change.key, {}), change.name: change.value}}


def _time_all(stopwatch: Stopwatch, choices: list[Kernels], tried: set[str]) -> list[Timed]:
    """Tiles that do not fit the chip count as endlessly slow. So do those that give a program already `tried`."""
    compiling: dict[int, Future[jax.stages.Compiled]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for index, kernels in enumerate(choices):
            with suppress(Exception):  # Pallas refuses some tiles even before the compiler sees them
                lowered = stopwatch.lower(kernels)
                if (text := lowered.as_text()) not in tried:
                    tried.add(text)
                    compiling[index] = threads.submit(lowered.compile)
    programs = {index: each.result() for index, each in compiling.items() if not each.exception()}
    timed = {index: Timed(stopwatch.seconds(program), program) for index, program in programs.items()}
    return [timed.get(index, Timed(math.inf)) for index in range(len(choices))]


def _wins_in_turns(stopwatch: Stopwatch, challenger: Timed, holder: Timed) -> bool:
    """Whether it is clearly faster in most of several matches, in each of which both meet the same machine."""
    if challenger.program is None or holder.program is None:
        return holder.program is None
    losses = 0
    for _ in range(CPU_REMATCHES):
        losses += stopwatch.seconds(challenger.program) > stopwatch.seconds(holder.program) * (1 - CPU_LEAST_GAIN)
        if losses > CPU_REMATCHES // 3:
            return False
    return True


def _is_right(trial: Trial, entries: Entries) -> bool:
    _, fault = check(replace(trial, kernels=trial.kernels.with_tiles(entries)))
    return fault is None


def _questions(trial: Trial, entries: Entries) -> dict[str, Question]:
    table = _ListeningTable(entries)
    kernels = replace(trial.kernels, hardware=replace(trial.kernels.hardware, tiles=table))
    jax.eval_shape(partial(trial.probe.run, kernels), *trial.abstract_arguments)
    return table.questions


@dataclass(frozen=True)
class _ListeningTable(TileTable):
    questions: dict[str, Question] = field(default_factory=dict, hash=False)

    def choose(self, kernel: str, shape: Shape, default: Tiling, candidates: Candidates) -> Tiling:
        key, chosen = entry_key(kernel, shape), super().choose(kernel, shape, default, candidates)
        now = chosen._asdict()
        entry = {name: value for name, value in now.items() if value != getattr(default, name)}
        others = [Change(key, name, value) for name in candidates for value in candidates[name] if value != now[name]]
        self.questions[key] = Question(entry, others)
        return chosen
