"""The stages that run transformers."""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.gpu.workspace import Workspace

SETTLING_STEPS, TIMED_STEPS = 8, 24  # the first steps compile, and record CUDA graphs
CHUNK_TOKENS = 4096  # read at a time to fill the cache, which leaves room for Qwen's weights


class Clock(transformers.StoppingCriteria):
    """Notes when each token is ready. `generate` waits for the device at every step in any case."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        input_ids[0, -1].item()
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


class Stage:
    def __init__(self, name: str) -> None:
        self.name, self.model, self.workspace = name, name.partition(".")[0], Workspace.inherited()
        self.device = "cpu" if self.workspace.rehearsal else "cuda"
        card = "cpu" if self.workspace.rehearsal else torch.cuda.get_device_name()
        self.workspace.record(name, "Peer", device=card, torch=torch.__version__, transformers=transformers.__version__)
        torch.manual_seed(0)

    def reference(self) -> None:
        """Save two layers at full width, and their logits in bfloat16 and in float32."""
        model, folder = self._build(layers=2), self.workspace.checkpoint(self.model)
        model.save_pretrained(folder)
        prompt = self._tokens(model, 1, 32 if self.workspace.rehearsal else 256)
        rounded = model(prompt).logits[0].float().cpu().numpy()
        model.set_experts_implementation("eager")  # the grouped matmul takes only bfloat16
        exact = model.float()(prompt).logits[0].cpu().numpy()
        np.savez(folder / "expected.npz", prompt=prompt[0].cpu().numpy(), bfloat16=rounded, float32=exact)

    def transformers(self) -> None:
        """The layers and workloads that jaxinfer was timed on."""
        described, steps = (self.workspace.latest(f"{self.model}.ours", kind) for kind in ("Model", "StepSpeed"))
        if not steps:
            sys.exit(f"{self.model}.ours has timed nothing to race against")
        model = self._build(described[0]["layers"])
        prompt = self._tokens(model, 1, steps[-1]["tokens"])
        self._report("prefill", prompt.numel(), "eager", _prefill_seconds(model, prompt))
        for step in steps:
            if step["workload"] == "decode":
                seconds = self._decode_seconds(model, self._tokens(model, step["tokens"], step["context"]))
                self._report("decode", step["tokens"], "static cache, compiled", seconds)
        if "experts" in described[0]["kernels"]:
            # To decode on a GPU, `generate` gathers each token's experts, which in a batch reads far too much.
            model._optimize_model_for_decode = nullcontext
            batch = [step for step in steps if step["workload"] == "decode"][-1]
            seconds = self._decode_seconds(model, self._tokens(model, batch["tokens"], batch["context"]))
            self._report("decode", batch["tokens"], "static cache, compiled, grouped experts", seconds)
        self._report("prefill", prompt.numel(), "compiled", _prefill_seconds(torch.compile(model), prompt))

    def _build(self, layers: int) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.workspace.config(self.model, num_hidden_layers=layers))
        with torch.device(self.device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def _tokens(self, model: Any, batch: int, length: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (batch, length), device=self.device)

    def _decode_seconds(self, model: Any, prompts: torch.Tensor) -> float:
        steps = SETTLING_STEPS + TIMED_STEPS
        cache = transformers.StaticCache(model.config, max_cache_len=prompts.shape[1] + steps + 1)
        for chunk in prompts[:, :-1].split(max(1, CHUNK_TOKENS // len(prompts)), dim=1):
            model(chunk, past_key_values=cache, logits_to_keep=1)
        compiling, clock = transformers.CompileConfig(dynamic=False), Clock()
        compiling._compile_all_devices = True  # a rehearsal compiles too
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            past_key_values=cache,
            compile_config=compiling,
            stopping_criteria=[clock],
            do_sample=False,
            max_new_tokens=steps + 1,
            eos_token_id=None,
            pad_token_id=0,
        )
        assert hasattr(model, "_compiled_call"), "generate did not compile"
        return (clock.times[steps] - clock.times[SETTLING_STEPS]) / TIMED_STEPS

    def _report(self, workload: str, tokens: int, mode: str, seconds: float) -> None:
        found = {"workload": workload, "tokens": tokens, "mode": mode, "tokens_per_second": tokens / seconds}
        self.workspace.record(self.name, "StepSpeed", **found)
        print(f"{workload:<8}{tokens:5}{tokens / seconds:11,.1f} tokens/s, {mode}")


def _prefill_seconds(forward: Callable[..., Any], prompt: torch.Tensor) -> float:
    """To the first greedy token on the host. It is spared the writing of a cache."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        forward(prompt, use_cache=False, logits_to_keep=1).logits.argmax().item()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


if __name__ == "__main__":
    stage = Stage(sys.argv[1])
    with torch.no_grad():
        getattr(stage, stage.name.partition(".")[2])()
