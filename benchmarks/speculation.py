"""What speculation gains on one stream, and whether its tokens are the same.

python -m benchmarks speculation [MODEL] [--speculate ngram DRAFT_MODEL] [--workloads edit prose] [--rounds 3]

The engines answer the chats of `jaxinfer bench` in turns. They are in one process and share one copy of the weights,
so that nothing but speculation differs between them.
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import jax
from jaxinfer_convert import resolve
from jaxinfer_serving.bench.workloads import WORKLOADS

from jaxinfer.engine import startup
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.params import load_params
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.runner import Runner
from jaxinfer.models import open_weights
from jaxinfer.models.drafters import open_drafter
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.model import TextModel
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pipeline import Pipeline
from jaxinfer.text.requests import ChatRequest


def answer(pipeline: Pipeline, message: str, tokens: int) -> tuple[list[int], float]:
    """The reply, and its tokens a second after the first."""
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    job = pipeline.chat(ChatRequest(messages=[{"role": "user", "content": message}], params=params))
    [result] = job.results()
    return result.token_ids, (tokens - 1) / (time.monotonic() - job.first_token_time)


def beside(runner: Runner, folder: Path, options: EngineOptions) -> Runner:
    """A runner with a drafter, on the weights of one without."""
    config = runner.programs.engine_config.model_config
    build = None if options.speculate == "ngram" else open_drafter(options.speculate, config, folder)
    weights = open_weights(folder, config)
    programs = Programs(EngineConfig.resolve(config, weights, options, jax.devices(), build_drafter=build))
    return Runner(programs, runner.params, load_params(programs.drafter.lazy_params, programs.mesh))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--speculate", nargs="+", default=("ngram", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    parser.add_argument("--workloads", nargs="+", choices=("edit", "prose"), default=("edit", "prose"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    folder, options = resolve(args.model), EngineOptions(max_num_seqs=1, max_step_tokens=128, max_model_len=1024)
    text = TextModel.load(folder, TextOptions())
    runner = startup.load_runner(folder, options, startup.open_devices(options), progress=False)
    runners = {None: runner} | {
        name: beside(runner, folder, replace(options, speculate=name)) for name in args.speculate
    }
    with ExitStack() as stack:
        pipelines = {name: stack.enter_context(closing(Pipeline(Engine(each), text))) for name, each in runners.items()}
        for pipeline in pipelines.values():
            pipeline.engine.warm_up()
        for workload in map(WORKLOADS.__getitem__, args.workloads):
            ratios = {name: [] for name in args.speculate}
            for turn in range(args.rounds):
                message, order = workload.chats[turn % len(workload.chats)], list(pipelines)[:: 1 if turn % 2 else -1]
                answers = {name: answer(pipelines[name], message, workload.tokens) for name in order}
                expected, without = answers.pop(None)
                for name, (tokens, speed) in answers.items():
                    ratios[name].append(speed / without)
                    verdict = "the same tokens" if tokens == expected else "OTHER TOKENS"
                    print(
                        f"{workload.name}: {without:.1f} tokens/s, and {speed:.1f} with {name}; {verdict}", flush=True
                    )
            for name, own in ratios.items():
                print(f"{workload.name}, {name}: {statistics.median(own):.2f}x ({min(own):.2f} to {max(own):.2f})")
        for name in args.speculate:
            stats = pipelines[name].engine.stats()
            print(f"{name}: {stats.accepted_drafts} of {stats.checked_drafts} drafts accepted")


if __name__ == "__main__":
    main()
