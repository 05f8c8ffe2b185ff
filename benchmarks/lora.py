"""What a batch pays for its adapters.

python -m benchmarks lora [MODEL] [--batch 16] [--adapters 4] [--rank 16] [--targets q_proj v_proj] [--rounds 9]

Two engines share one copy of the weights, and decode a batch in turns: one has no slots, and in the other the
sequences are spread over random adapters.
"""

import argparse
import json
import queue
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jaxinfer_convert import resolve
from safetensors.numpy import save_file

from jaxinfer.engine import startup
from jaxinfer.engine.adapters.layout import AdapterLayout
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.request import Request
from jaxinfer.engine.runner import Runner
from jaxinfer.models import open_weights
from jaxinfer.sampling import SamplingParams

PROMPT_TOKENS, OUTPUT_TOKENS = 8, 24


def write_adapter(folder: Path, layout: AdapterLayout, seed: int) -> Path:
    random, tensors = np.random.default_rng(seed), {}
    for part in (part for layer in layout.linears.values() for parts in layer.values() for part in parts):
        for name, shape in (("A", (layout.rank, part.shape[1])), ("B", (part.shape[0], layout.rank))):
            tensors[f"base_model.model.{part.path}.lora_{name}.weight"] = random.normal(0, 0.01, shape).astype("f4")
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": layout.rank}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def decode(engine: Engine, names: list[str | None]) -> np.ndarray:
    """Tokens for each second of the clock and of the processors, once every sequence has its first."""
    params, updates = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True), queue.SimpleQueue()
    requests = [Request([1 + index] * PROMPT_TOKENS, params, lora=name) for index, name in enumerate(names)]
    engine.submit(requests, lambda update: updates.put((time.perf_counter(), time.process_time())))
    times = np.array([updates.get() for _ in range(len(names) * OUTPUT_TOKENS)])[len(names) - 1 :]
    return (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in (("--batch", 16), ("--adapters", 4), ("--rank", 16), ("--rounds", 9)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--targets", nargs="+", default=(), help="Default: every linear module of the layers.")
    args = parser.parse_args()

    folder, options = resolve(args.model), EngineOptions(max_num_seqs=args.batch, max_model_len=64)
    runner = startup.load_runner(folder, options, startup.open_devices(options), progress=False)
    config, slots = runner.programs.engine_config.model_config, {"max_loras": args.adapters, "max_lora_rank": args.rank}
    options = replace(options, enable_lora=True, lora_target_modules=args.targets, **slots)
    with_slots = EngineConfig.resolve(config, open_weights(folder, config), options, jax.devices())
    with (
        closing(Engine(runner)) as base,
        closing(Engine(Runner(Programs(with_slots), runner.params))) as adapted,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for seed in range(args.adapters):
            adapted.adapters.load(str(seed), write_adapter(Path(scratch) / str(seed), with_slots.adapters, seed))
        batches = {base: [None] * args.batch, adapted: [str(index % args.adapters) for index in range(args.batch)]}
        ratios = []
        for turn in range(1 + args.rounds):
            speeds = {engine: decode(engine, batches[engine]) for engine in list(batches)[:: 1 if turn % 2 else -1]}
            if turn:  # the first compiles
                ratios.append(speeds[adapted] / speeds[base])
                print(f"{speeds[base][0]:.0f} tokens/s, and {speeds[adapted][0]:.0f} with adapters", flush=True)
    for clock, own in zip(("the clock", "processor time"), np.transpose(ratios), strict=True):
        print(f"By {clock}: {statistics.median(own):.0%} of the base's speed ({min(own):.0%} to {max(own):.0%})")


if __name__ == "__main__":
    main()
