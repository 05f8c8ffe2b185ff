"""The stages that run jaxinfer."""

import logging
import queue
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from benchmarks.gpu.workspace import Workspace
from jaxinfer.doctor.examination import Examination
from jaxinfer.doctor.findings import Finding, Kernel
from jaxinfer.doctor.machine import examine_machine
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request, Update
from jaxinfer.models import read_config
from jaxinfer.sampling import SamplingParams

DECODED = 24  # tokens read one at a time, to check the kernels of decode
ERROR_RATIO = 2.0  # our distance from float32 may be this many times that of transformers in bfloat16

_GPT_OSS = {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64}
_GPT_OSS |= {"num_attention_heads": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "n_routed_experts": 16,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
}
_DEEPSEEK |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 0, "num_key_value_heads": 32}
FORMATS: dict[str, tuple[str, dict[str, Any], str | None]] = {  # a model, changes to its config, and `quantize`
    "int8": ("qwen", {}, "int8"),
    "int4": ("qwen", {}, "int4"),
    "mxfp4 and sinks": ("llama", _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, None),
    "fp8 and latent attention": (
        "llama",
        _DEEPSEEK | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
        None,
    ),
}


class Stage:
    def __init__(self, name: str) -> None:
        self.name, self.model, self.workspace = name, name.partition(".")[0], Workspace.inherited()
        self.failed = False
        batch, prompt = (2, 32) if self.workspace.rehearsal else (64, 2048)
        sizes = {"max_num_seqs": batch, "max_step_tokens": prompt, "max_model_len": max(256, 2 * prompt)}
        self.options = EngineOptions(kernels="gpu", tp=1, kv_cache_tokens=batch * 1280, **sizes)
        machine, remarks = examine_machine(self.options)
        self.report([machine, *remarks])

    def numbers(self) -> None:
        """A real start from a saved checkpoint, and its logits against those of transformers in float32."""
        folder = self.workspace.checkpoint(self.model)
        saved = np.load(folder / "expected.npz")
        prompt, exact = saved["prompt"].tolist(), saved["float32"]
        for step_tokens, count in ((len(prompt), len(prompt)), (1, DECODED)):
            start = time.perf_counter()
            options = replace(self.options, max_step_tokens=step_tokens, max_num_seqs=1)
            with closing(Engine.load(folder, options)) as engine:
                logits = engine.logits(prompt[:count])
                greedy = _greedy_token(engine, prompt[:count])
            ours, theirs = (_error(each[:count], exact[:count]) for each in (logits, saved["bfloat16"]))
            greedy_is_best = logits[-1, greedy] > logits[-1].max() - 0.05 * logits[-1].std()  # or tied with it
            ok = bool(ours < ERROR_RATIO * theirs and greedy_is_best and not engine.engine_config.fallbacks)
            self.failed |= not ok
            found = {"error": ours, "transformers_error": theirs, "greedy_is_best": bool(greedy_is_best), "ok": ok}
            self.workspace.record(self.name, "Numbers", step_tokens=step_tokens, **found)
            print(f"steps of {step_tokens}: {found} in {time.perf_counter() - start:.0f} s; {engine.summary}")

    def ours(self) -> None:
        examination = Examination(read_config(self.workspace.config(self.model)), self.options)
        self.report([examination.rates, *examination.describe(self.model)])
        self.report(examination.check_kernels())
        self.report(examination.tune_kernels(self.workspace.tune_seconds))
        self.report(examination.time_steps())

    def formats(self) -> None:
        """The kernels that the two models do not use, at one token and in a batch."""
        for name, (model, changes, quantize) in FORMATS.items():
            config = read_config(self.workspace.config(model, num_hidden_layers=2, **changes))
            batch = 1 if self.workspace.rehearsal else self.options.max_num_seqs
            options = replace(self.options, quantize=quantize, max_step_tokens=batch, max_num_seqs=batch)
            examination = Examination(config, options)
            self.report(examination.describe(name))
            self.report(examination.check_kernels())

    def report(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.failed |= isinstance(finding, Kernel) and not finding.ok
            self.workspace.record(self.name, type(finding).__name__, **asdict(finding))
            print(finding)


def _error(logits: np.ndarray, exact: np.ndarray) -> float:
    """The median over positions, since at a few of them a rounding picks another expert."""
    return float(np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)))


def _greedy_token(engine: Engine, prompt: list[int]) -> int:
    updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
    engine.submit([Request(prompt, SamplingParams(temperature=0, max_tokens=1))], updates.put)
    update = updates.get()
    if update.token is None:
        raise RuntimeError(update.error)
    return update.token


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    stage = Stage(sys.argv[1])
    getattr(stage, stage.name.partition(".")[2])()
    sys.exit(stage.failed)
