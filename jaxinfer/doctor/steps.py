"""Time whole steps through the engine, as requests make them, on random weights."""

import queue
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxinfer_convert.quantized.packed import Packed

from jaxinfer.doctor import findings
from jaxinfer.doctor.findings import Rates, Speed
from jaxinfer.engine.calls import all_calls
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.params import Params, abstract_param, shard_of
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.request import Request, Update
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.sizes import Sizes
from jaxinfer.kernels.probes.attention import Chunk
from jaxinfer.kernels.probes.matmuls import random_weight
from jaxinfer.parallel.mesh import DATA
from jaxinfer.sampling import SamplingParams

SETTLING_STEPS, TIMED_STEPS = 4, 24
TIMED_PROMPTS = 3
LAYER_GAIN = 0.1  # so that a token's embedding outweighs what the layers add, and tokens choose experts independently

_random_weight = jax.jit(random_weight, static_argnums=(1, 2, 3))


def time_steps(
    engine_config: EngineConfig, rates: Rates, batch: int, context: int, prefix_cache: bool
) -> Iterator[findings.Finding]:
    """Decode alone and in a batch, then prefill. `batch` and `context` shrink to what the engine has room for."""
    if engine_config.drafter:
        yield findings.Note("Steps are timed without drafts, since weights are random here; jaxinfer bench uses them.")
        engine_config = engine_config.without_drafter()
    sizes, ranks = engine_config.sizes, engine_config.mesh.shape[DATA]
    batch = min(batch, sizes.max_num_seqs)
    prompt = min(sizes.max_step_tokens, sizes.max_model_len - 1)
    random = np.random.default_rng(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return random.integers(engine_config.model_config.vocab_size, size=(count, length)).tolist()

    def speed(seconds: float, chunks: tuple[Chunk, ...]) -> Speed:
        calls = all_calls(engine_config, sum(chunk.new for chunk in chunks), chunks)
        bytes_read, flops = np.sum([call.cost(engine_config.kernels) for call in calls], axis=0)
        return Speed.of(seconds, bytes_read, flops, rates)

    programs = Programs(engine_config)
    with closing(Engine(Runner(programs, random_params(programs)), prefix_cache)) as engine:
        for seqs in sorted({1, batch}):
            length, outputs = _decode_lengths(sizes, seqs, context)
            if length < 1:
                yield findings.Note(f"The context or the cache is too small to time {seqs} sequences decoding.")
                continue
            seconds = _decode_seconds(engine, prompts(seqs * ranks, length), outputs)
            chunks = (Chunk(length + outputs // 2, 1),) * seqs
            yield findings.StepSpeed("decode", seqs * ranks, length, seqs * ranks / seconds, speed(seconds, chunks))
        _, *times = map(partial(_prefill_seconds, engine), prompts(1 + TIMED_PROMPTS, prompt))
        seconds = statistics.median(times)
        yield findings.StepSpeed("prefill", prompt, 0, prompt / seconds, speed(seconds, (Chunk(0, prompt),)))


def random_params(programs: Programs) -> Params:
    """Made on a device. Every device gets the same share, which costs as much to run as any other."""
    weights, tree = jax.tree.flatten(programs.lazy_params, is_leaf=lambda leaf: isinstance(leaf, Packed))
    seeds = np.random.default_rng(0).integers(2**32, size=len(weights), dtype=np.uint32)

    def everywhere(lazy: Any, share: jax.Array) -> jax.Array:
        whole = abstract_param(lazy, programs.mesh)
        shares = [jax.device_put(share, device) for device in programs.mesh.local_devices]
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, shares)

    def make(index: int, weight: Any) -> Any:
        like = jax.tree.map(partial(shard_of, mesh=programs.mesh), weight)
        inputs = like.shape[-1]
        in_layer = len(like.shape) > 1 and jax.tree.leaves(weight)[0].role != "table"
        share = _random_weight(seeds[index], like, inputs, LAYER_GAIN if in_layer else inputs**0.5)
        return jax.block_until_ready(jax.tree.map(everywhere, weight, share))

    return jax.tree.unflatten(tree, [make(index, weight) for index, weight in enumerate(weights)])


def _decode_lengths(sizes: Sizes, seqs: int, context: int) -> tuple[int, int]:
    """The longest prompt that fits, or 0, and the tokens to ask for.

    The first sequences decode while the prompts of the others are read, and must outlast the timing of the last.
    """
    room = min(sizes.max_model_len, sizes.blocks // (seqs * sizes.groups.tables) * sizes.page_size)
    for length in range(context, 0, -1):
        waiting_steps = -(-(seqs - 1) * length // (sizes.max_step_tokens - seqs + 1))
        if length + (outputs := waiting_steps + SETTLING_STEPS + TIMED_STEPS) <= room:
            return length, outputs
    return 0, 0


def _decode_seconds(engine: Engine, prompts: list[list[int]], outputs: int) -> float:
    """The time between two tokens of the sequence that starts last, while all the others run."""
    wanted = SETTLING_STEPS + TIMED_STEPS
    arrivals = _arrivals(engine, prompts, outputs, wanted)
    return (arrivals[-1] - arrivals[SETTLING_STEPS - 1]) / TIMED_STEPS


def _prefill_seconds(engine: Engine, prompt: list[int]) -> float:
    start = time.perf_counter()
    return _arrivals(engine, [prompt], 1, 1)[0] - start


def _arrivals(engine: Engine, prompts: list[list[int]], outputs: int, wanted: int) -> list[float]:
    """When the last prompt's first `wanted` tokens reach the host."""
    news: queue.SimpleQueue[tuple[float, Update]] = queue.SimpleQueue()

    def sink(update: Update) -> None:
        if update.index == len(prompts) - 1:
            news.put((time.perf_counter(), update))

    params = SamplingParams(temperature=0, max_tokens=outputs, ignore_eos=True)
    ticket = engine.submit([Request(prompt, params) for prompt in prompts], sink)
    arrivals = []
    for _ in range(wanted):
        arrival, update = news.get()
        if update.error:
            raise update.error
        arrivals.append(arrival)
    ticket.cancel()
    return arrivals
