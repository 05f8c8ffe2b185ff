"""What sampling costs beside a decode step.

python -m benchmarks sampler [MODEL] [--batch 1 16]    # on this machine's devices
"""

import argparse
import queue
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import jax
import numpy as np
from jaxinfer_convert import resolve

from jaxinfer import sampling
from jaxinfer.engine import startup
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request, Update
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.sizes import bucket_for
from jaxinfer.sampling import SamplingParams, Vocabulary
from jaxinfer.text.tokenizer import load_tokenizer

MAX_LEN = 8192
USUAL = SamplingParams(temperature=0.8, top_k=40, top_p=0.95)
FULL = USUAL.replace(
    repeat_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1, dry_multiplier=0.8, min_p=0.05, xtc_probability=0.5
)
CASES = {  # with the share of a step that each must stay under
    "greedy": (SamplingParams(temperature=0), 0.02),
    "temperature, top-k, top-p": (USUAL, 0.06),
    "plus penalties, DRY, min-p, XTC": (FULL, 0.15),
    "a plain draw": (SamplingParams(), None),
    "top-p 0.95 with no top-k": (SamplingParams(top_p=0.95), None),
    "greedy with logprobs": (SamplingParams(temperature=0, logprobs=20), None),
}


def step_seconds(engine: Engine, prompt: list[int], params: SamplingParams, batch: int, tokens: int) -> float:
    """The median time between two tokens of a choice. The first half, which holds the prefills, is left out."""
    news: queue.SimpleQueue[tuple[Update, float]] = queue.SimpleQueue()
    requests = [Request(prompt, params.replace(max_tokens=tokens, seed=0), choice) for choice in range(batch)]
    engine.submit(requests, lambda update: news.put((update, time.perf_counter())))
    times = []
    for _ in range(batch * tokens):
        update, when = news.get()
        if update.error:
            raise update.error
        times += [when] * (update.index == 0)
    return float(np.median(np.diff(times[tokens // 2 :])))


@contextmanager
def timed_sampler(runner: Runner) -> Iterator[list[float]]:
    """Time each call where it stands, dispatch included: on real logits, with caches that the model has emptied."""
    original, seconds = runner.sample, []

    def sample(*inputs: np.ndarray | None) -> list[sampling.Sampled]:
        jax.block_until_ready((runner.sampler_state, runner._logits))
        start = time.perf_counter()
        sampled = jax.block_until_ready(original(*inputs))
        seconds.append(time.perf_counter() - start)
        return sampled

    runner.sample = sample
    try:
        yield seconds
    finally:
        del runner.sample


def seconds_after(
    runner: Runner, vocabulary: Vocabulary, history: np.ndarray, params: SamplingParams, batch: int
) -> float:
    """The sampler alone, on the last step's logits, for rows that have this history. The engine must be idle."""
    settings = jax.tree.leaves(
        sampling.prepare(params, 0, runner.programs.engine_config.model_config.vocab_size, (), vocabulary)
    )
    slots = np.arange(bucket_for(batch, runner.programs.sizes.row_buckets), dtype=np.int32)
    runner.head(np.zeros_like(slots))
    with timed_sampler(runner) as seconds:
        for _ in range(25):
            for slot in range(batch):
                runner.admit(
                    slots[slot : slot + 1], history, np.int32(len(history)), np.zeros(2, np.float32), *settings
                )
            runner.sample(np.where(slots < batch, slots, -1), None, None)
    return statistics.median(seconds)


def dry_scratch_bytes(batch: int, vocab_size: int, window: int) -> int:
    shapes = [((batch, vocab_size), "float32"), ((batch, window), "int32"), ((batch,), "int32")]
    dry = jax.jit(lambda *arrays: sampling.dry(*arrays, multiplier=0.8, last_n=window))
    return dry.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile().memory_analysis().temp_size_in_bytes


def measure(model: str, batches: list[int], tokens: int) -> None:
    folder = resolve(model, progress=True)
    options = EngineOptions(max_num_seqs=max(batches), max_model_len=MAX_LEN)
    runner, tokenizer = (
        startup.load_runner(folder, options, startup.open_devices(options), False),
        load_tokenizer(folder),
    )
    prompt = tokenizer.encode_plain("The old keeper climbed the stairs and")
    prose = np.resize(np.int32(tokenizer.encode_plain(Path(argparse.__file__).read_text())), 8000)
    histories = {
        "windows of 64, after 100 tokens": (prose[-100:], FULL),
        "windows of 64, after 8,000 tokens": (prose, FULL),
        "DRY over 8,192, after 8,000 tokens": (prose, FULL.replace(dry_penalty_last_n=MAX_LEN)),
        "the same, all of them one token": (np.full_like(prose, prompt[0]), FULL.replace(dry_penalty_last_n=MAX_LEN)),
    }
    with closing(Engine(runner, vocabulary=tokenizer)) as engine:
        print(f"{model}: {engine.summary}; JAX {jax.__version__}")
        for batch in batches:
            step = step_seconds(engine, prompt, CASES["greedy"][0], batch, tokens)
            print(f"\nbatch {batch}: a greedy step takes {step * 1e3:.1f} ms")
            for name, (params, budget) in CASES.items():
                with timed_sampler(runner) as seconds:
                    step_seconds(engine, prompt, params, batch, tokens)
                cost = statistics.mean(seconds[tokens // 2 : tokens])
                print(f"  {name:36}{cost * 1e3:7.2f} ms {cost / step:6.1%}", f"(under {budget:.0%})" if budget else "")
            for name, (history, params) in histories.items():
                print(f"  {name:36}{seconds_after(runner, tokenizer, history, params, batch) * 1e3:7.2f} ms")
        print(f"\nDRY's scratch memory at batch {max(batches)}")
        for window in (64, 1024, MAX_LEN):
            print(f"  window {window:<29}{dry_scratch_bytes(max(batches), engine.vocab_size, window) / 1e6:7.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=80, help="to generate for each figure")
    args = parser.parse_args()
    measure(args.model, args.batch, args.tokens)


if __name__ == "__main__":
    main()
