"""Compiling every shape before the first request: side by side from abstract arrays, then one run of each."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer import exiting, sampling
from jaxinfer.engine.compiled import Shape
from jaxinfer.engine.inputs import Read, pack_new_pages, packed_size
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.request import MAX_LABELS
from jaxinfer.engine.runner import Runner
from jaxinfer.layers.vision.mrope import MOST_IMAGES
from jaxinfer.progress import track
from jaxinfer.sampling import SamplingParams

MOST_THREADS = 8  # tracing holds the interpreter's lock, and XLA has threads of its own

_STAGES = SamplingParams(
    samplers="etdtskypmxa",  # a temperature that is not a row's first stage has a program of its own
    repeat_penalty=1.1,
    dry_multiplier=1,
    dry_sequence_breakers=[],
    temperature=0.5,
    top_n_sigma=1,
    top_k=1,
    typical_p=0.5,
    top_p=0.5,
    min_p=0.5,
    xtc_probability=1,
    adaptive_target=0.5,
)
EVERY_SAMPLER_PROGRAM = (  # between them, these requests run every one
    SamplingParams(temperature=0),
    SamplingParams(temperature=0, logprobs=0),
    _STAGES,
    SamplingParams(dynatemp_range=0.5, min_tokens=1),
    SamplingParams(mirostat=1),
    SamplingParams(top_k=1),
)


class Compilation:
    """Fills JAX's caches, in threads of its own. It touches no array.

    The caller's thread only waits, so Ctrl-C reaches it at once. A `ThreadPoolExecutor` would then hold up the exit.
    """

    def __init__(self, list_jobs: Callable[[], list[list[Shape]]]) -> None:
        """The shapes of one job are compiled in order, and the jobs side by side."""
        self._list_jobs = list_jobs
        self._total: futures.Future[int] = futures.Future()
        self._jobs: queue.SimpleQueue[list[Shape]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._stopped = False
        helpers = [self._work] * (min(MOST_THREADS, os.cpu_count() or 1) - 1)
        self._threads = [
            threading.Thread(target=target, name="jaxinfer-compile", daemon=True) for target in (self._lead, *helpers)
        ]

    @classmethod
    def of(cls, programs: Programs) -> Self:
        return cls(lambda: jobs(list(programs.shapes()), programs.mesh))

    def start(self) -> Self:
        exiting.prepare()
        atexit.register(self._join)  # JAX aborts if the interpreter ends under a compilation
        for thread in self._threads:
            thread.start()
        return self

    def wait(self, progress: bool, label: str = "Compiling") -> None:
        """After an error or an interrupt, each thread ends when it has finished its shape."""
        try:
            total = self._total.result()
            for error in track((self._outcomes.get() for _ in range(total)), total, label, progress):
                if error:
                    raise error
        finally:
            self._stopped = True
        self._join()
        atexit.unregister(self._join)

    def _join(self) -> None:
        self._stopped = True
        for thread in self._threads:
            if thread.is_alive() and not exiting.wait_for(thread):
                return

    def _lead(self) -> None:
        try:
            listed = self._list_jobs()
        except Exception as error:
            return self._total.set_exception(error)
        for job in listed:
            self._jobs.put(job)
        self._total.set_result(sum(map(len, listed)))
        self._work()

    def _work(self) -> None:
        futures.wait([self._total])
        with suppress(queue.Empty):
            while True:
                for shape in self._jobs.get_nowait():
                    if self._stopped:
                        return
                    self._outcomes.put(_failure_of(shape))


def jobs(shapes: list[Shape], mesh: Mesh) -> list[list[Shape]]:
    if mesh.devices.flat[0].platform != "gpu":
        return [[shape] for shape in shapes]
    if mesh.is_multi_process:  # the processes share out each program's tuning, so all must keep to one order
        return [shapes]
    # Tuning takes scratch copies of the weights, and the cache leaves room for few.
    return [[shape for shape in shapes if shape.tuned], *([shape] for shape in shapes if not shape.tuned)]


def rehearsals(runner: Runner) -> list[Callable[[], None]]:
    """Calls like a request's, which load each program onto the devices. They change only the spare slot."""
    config, sizes = runner.programs.engine_config.model_config, runner.programs.sizes

    def filled(size: int, value: int = 0) -> np.ndarray:
        return np.full(runner.ranks * size, value, np.int32)

    spare, one = filled(1, sizes.max_num_seqs), np.zeros(1, np.int32)

    def draw(rows: int, drafts: int) -> None:
        runner.head(filled(rows * (1 + drafts)))
        slots = np.tile(np.pad(spare[:1], (0, rows - 1), constant_values=-1), runner.ranks)
        for params in EVERY_SAMPLER_PROGRAM:
            settings = sampling.prepare(params, 0, config.vocab_size, (), None)
            runner.admit(spare, one, np.array(1, np.int32), np.zeros(2, np.float32), *jax.tree.leaves(settings))
            runner.sample(slots, None, filled(rows, drafts) if drafts else None)
            if drafts:
                runner.draft(slots, filled(rows, 1), None, None)
        if drafts:
            runner.drafts(slots)
            runner.follow(slots)

    def forward(bucket: int) -> None:
        runner.forward(filled(packed_size(bucket, sizes)))
        if sizes.drafter:
            runner.follow(None)

    def show(side: int, bucket: int) -> None:
        """The tower runs once, and its embeddings are kept up to the last bucket."""
        pixels = None if runner.has_seen(one.tobytes()) else np.zeros((side, side, 3), np.uint8)
        runner.splice(one, pixels, filled(3), np.array(bucket < sizes.max_step_tokens))
        forward(bucket)

    def read(bucket: int) -> None:
        no_reads = np.zeros((runner.ranks * bucket, len(Read._fields)), np.int32)
        runner.draft(filled(1, -1), filled(1), no_reads, pack_new_pages([[]] * runner.ranks, sizes))

    def finish(call: Callable[[], object]) -> None:
        jax.block_until_ready((call(), runner.cache, runner.sampler_state, runner.drafter_arrays))

    no_labels = np.zeros((runner.ranks * sizes.score_rows, MAX_LABELS), np.int32)
    calls: list[Callable[[], object]] = [
        partial(runner.set_pages, spare, np.zeros((1, sizes.groups.tables), np.int32)),
        partial(runner.feedback, spare),
        *(partial(forward, bucket) for bucket in sizes.token_buckets),
        *(partial(read, bucket) for bucket in sizes.read_buckets if sizes.drafter),
        *(partial(draw, rows, drafts) for rows in sizes.row_buckets for drafts in {0, *sizes.draft_lengths}),
        partial(runner.score, filled(sizes.score_rows), filled(sizes.score_rows)),
        partial(runner.logits, filled(sizes.score_rows)),
        partial(runner.pool, filled(sizes.max_step_tokens)),
        partial(runner.score_labels, filled(sizes.score_rows), no_labels),
    ]
    if runner.programs.engine_config.model.expert_layers:
        calls.append(runner.expert_counts)
    if sizes.snapshots:
        calls.append(partial(runner.copy_state, filled(2, sizes.max_num_seqs)))
    if vision := config.vision:  # only the smallest view, since the largest can take minutes
        calls += [partial(show, vision.image_size or vision.block_size, b) for b in runner.programs.vision.step_buckets]
        calls += [partial(runner.set_grids, spare, np.zeros((MOST_IMAGES, 3), np.int32))] * bool(vision.rope_axes)
    return [partial(finish, call) for call in calls]


def _failure_of(shape: Shape) -> Exception | None:
    try:
        shape.compile()
    except Exception as error:
        error.add_note(f"while compiling: {shape.name}")
        return error
    return None
