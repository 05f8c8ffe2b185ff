"""Does cost follow the work? Decode beside a large cache, prefill's memory, and streams beside a long prompt.

python -m benchmarks scaling [MODEL]      # Linux; on a CPU, so that the process's memory is the device's
"""

import argparse
import queue
import random
import statistics
import time
from contextlib import closing
from itertools import pairwise

from jaxinfer_convert import resolve

from benchmarks.support.memory import peak_bytes, reset_peak
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.sampling import SamplingParams

SHORT, LONG, ROUNDS = 800, 8000, 15


def request(length: int, tokens: int) -> Request:
    return Request(random.choices(range(1000), k=length), SamplingParams(temperature=0, max_tokens=tokens))


def arrivals(engine: Engine, length: int, tokens: int) -> list[float]:
    times: queue.SimpleQueue[float] = queue.SimpleQueue()
    engine.submit([request(length, tokens)], lambda update: times.put(time.perf_counter()))
    return [times.get() for _ in range(tokens)]


def decode(*engines: Engine) -> None:
    gaps: list[list[float]] = [[] for _ in engines]
    for _ in range(ROUNDS):  # in turns, so that a change in the machine's speed falls on both
        for engine, own in zip(engines, gaps, strict=True):
            own += [late - early for early, late in pairwise(arrivals(engine, 90, 20))]
    for engine, own in zip(engines, gaps, strict=True):
        sizes = f"context {engine.max_model_len}, cache {engine.sizes.kv_cache_tokens}"
        print(f"Decode at 100 tokens, {sizes}: {1e3 * statistics.median(own):.2f} ms a token")


def prefill(engine: Engine, length: int) -> None:
    stream: list[float] = []
    ticket = engine.submit([request(8, 200)], lambda update: stream.append(time.perf_counter()))
    while not stream:
        time.sleep(0.01)
    reset_peak()
    start = time.perf_counter()
    (end,) = arrivals(engine, length, 1)
    ticket.cancel()
    pauses = [late - early for early, late in pairwise(stream) if start < late <= end]
    chunks = -(-length // (engine.sizes.max_step_tokens - 1))
    print(
        f"Prefill of {length} tokens: {end - start:.1f} s in {chunks} chunks, peak memory {peak_bytes() / 1e6:.0f} MB; "
        f"a stream beside it got {len(pauses)} tokens, and its longest pause was {max(pauses):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = resolve(parser.parse_args().model, progress=True)

    def load(context: int) -> Engine:
        return Engine.load(folder, EngineOptions(max_model_len=context, kv_cache_tokens=4 * context))

    with closing(load(LONG + 100)) as large:
        large.warm_up()
        with closing(load((LONG + 100) // 10)) as small:
            decode(small, large)
        for length in (SHORT, LONG):
            prefill(large, length)


if __name__ == "__main__":
    main()
