"""Check the kernels on the first GPU or TPU, then time the engine's step against that device's measured ceilings.

    python benchmarks/accelerator.py           # needs jax, flax, numpy and safetensors; no install, no network
    python benchmarks/accelerator.py --tiny    # toy sizes, on any device: shows that this script works, and no more

Weights are random, and made on the device. A model too large for the device loses layers until it fits.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "convert")]
if find_spec("jaxtyping") is None:  # only annotations use it
    annotation = type("Annotation", (), {"__class_getitem__": lambda cls, item: jax.Array})
    names = dict.fromkeys(("Bool", "Float", "Int", "Int8", "Shaped", "UInt"), annotation)
    sys.modules["jaxtyping"] = SimpleNamespace(Array=jax.Array, ArrayLike=jax.typing.ArrayLike, **names)

# ruff: noqa: E402
from jaxinfer_convert.quantized.computed import Constant
from jaxinfer_convert.quantized.packed import pack, turn
from jaxinfer_convert.quantized.rounding import quantize

from benchmarks.shapes import write_config
from jaxinfer import sampling
from jaxinfer.engine.blueprint import Blueprint, DoesNotFit
from jaxinfer.engine.inputs import Inputs
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.params import abstract_param
from jaxinfer.engine.roofline import Ceilings, measure_ceilings, seconds
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.startup import configure_jax, free_memory
from jaxinfer.engine.step import Step
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.layers.activation import Glu
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models import abstract_weights, read_config

MODELS = ("llama-3.1-8b", "qwen3-30b-a3b")
TOLERANCE = 0.02  # of the largest output: a few roundings to bfloat16


@dataclass(frozen=True)
class Scale:
    context: int = 1024  # cached tokens of each decoding sequence
    batch: int = 64
    prefill: int = 2048
    stream_bytes: int = 2**31
    matmul_side: int = 8192
    repeats: int = 50
    heads: tuple[tuple[int, int, int], ...] = ((32, 8, 128), (32, 4, 128), (9, 3, 64), (4, 4, 80), (8, 4, 256))
    experts: tuple[tuple[int, int, int, int], ...] = ((1, 128, 2048, 768), (300, 16, 2560, 1728))
    packed: tuple[tuple[Any, int, int, int], ...] = (("int8", 300, 2560, 1728), ("int4", 1, 2048, 4096))
    config: dict[str, int] = field(default_factory=dict)


_TOY = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 32, "moe_intermediate_size": 16, "vocab_size": 256}
_TOY_KERNELS = ((2, 1, 16),), ((3, 8, 32, 16),), (("int4", 1, 16, 64),)
TINY = Scale(16, 8, 8, 2**20, 64, 2, *_TOY_KERNELS, _TOY | {"num_hidden_layers": 1})


@partial(jax.jit, static_argnums=(1, 2, 3))
def random(seed: int, shape: tuple[int, ...], scale: float = 1.0, dtype: Any = jnp.bfloat16) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16) * scale).astype(dtype)


def attention_outputs(backend: Any, spec: AttentionSpec) -> jax.Array:
    """Three prompts, then a step that decodes for two of them and goes on reading the third."""
    tokens, page_size, device = 256, 64, jax.devices()[0]
    shape = backend.pool_shape(spec, 25, page_size, jnp.bfloat16)
    pool, pages = jnp.zeros(shape.shape, shape.dtype), np.arange(24, 0, -1).reshape(3, 8)
    attend, outputs = jax.jit(partial(backend.attend, spec=spec, sinks=None, device=device)), []
    for cached, new in (((0, 0, 0), (5, 100, 151)), ((5, 100, 151), (1, 1, 254))):
        positions = np.concatenate([start + np.arange(count) for start, count in zip(cached, new, strict=True)])
        slots = pages[np.repeat(range(3), new), positions // page_size] * page_size + positions % page_size
        layout = positions, slots, np.cumsum((0, *new)), np.add(cached, new), pages, [3]
        counts = enumerate((spec.heads, spec.kv_heads, spec.kv_heads), start=cached[0])
        q, k, v = (random(seed, (tokens, count, spec.head_dim)) for seed, count in counts)
        out, pool = attend(q, k, v, pool, Layout(*(np.asarray(part, np.int32) for part in layout)))
        outputs.append(out)
    return jnp.concatenate(outputs)


def expert_outputs(backend: Any, tokens: int, count: int, hidden: int, width: int) -> jax.Array:
    gates, chosen = jax.lax.top_k(jax.nn.softmax(random(0, (tokens, count), dtype=jnp.float32)), 8)
    gate_up, down = random(1, (count, 2 * width, hidden), hidden**-0.5), random(2, (count, hidden, width), width**-0.5)
    experts = jax.jit(partial(backend.experts, activation=Glu("silu"), device=jax.devices()[0]))
    return experts(random(3, (tokens, hidden)), chosen, gates, ExpertWeights(gate_up, down))


def packed_error(backend: Any, kind: str, tokens: int, outputs: int, inputs: int) -> float:
    """Against NumPy, on the floats that the codes stand for."""
    rounded = quantize(Constant(np.asarray(random(0, (outputs, inputs)))), kind)
    packed, device, x = pack(rounded, 1), jax.devices()[0], random(1, (tokens, inputs))
    weight = jax.tree.map(lambda part: part.read(), turn(packed, 1, 1) if device.platform == "tpu" else packed)
    got = jax.jit(partial(backend.dense, dtype=jnp.float32, device=device))(x, weight)
    return relative_error(got, np.asarray(x, np.float32) @ rounded.read().T)


def relative_error(got: Any, expected: Any) -> float:
    got, expected = np.asarray(got, np.float32), np.asarray(expected, np.float32)
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def check_kernels(scale: Scale) -> bool:
    platform = jax.devices()[0].platform
    tuned = "gpu" if platform == "cpu" else platform  # on a CPU, under the interpreter
    print(f"\nKernels, {tuned} against the reference (largest error, as a share of the largest output)")

    def module(op: str, name: str = tuned) -> Any:
        return import_module(f"jaxinfer.kernels.{op}.{name}")

    def passes(op: str, label: str, error: float) -> bool:
        print(f"  {op:<10}{label:<32}{error:.4f}  {'ok' if error < TOLERANCE else 'WRONG'}", flush=True)
        return error < TOLERANCE

    passed = True
    for heads, kv_heads, size in scale.heads:
        spec = AttentionSpec(heads, kv_heads, size, size**-0.5, window=100 if size == 256 else None)
        error = relative_error(*(attention_outputs(module("attention", name), spec) for name in (tuned, "xla")))
        passed &= passes("attention", f"{heads}/{kv_heads} heads of {size}", error)
    for sizes in scale.experts:
        error = relative_error(*(expert_outputs(module("experts", name), *sizes) for name in (tuned, "xla")))
        passed &= passes("experts", "{} tokens, {} x {} x {}".format(*sizes), error)
    for case in scale.packed:
        passed &= passes("packed", "{}, {} tokens, {} x {}".format(*case), packed_error(module("matmul"), *case))
    return passed


def fitted(config: ModelConfig, scale: Scale) -> Blueprint:
    """With as many of the model's layers as fit."""
    options = EngineOptions(
        max_num_seqs=scale.batch,
        max_step_tokens=scale.prefill,
        max_model_len=max(scale.context, scale.prefill),
        kv_cache_tokens=scale.batch * scale.context,
    )
    try:
        return Blueprint.draw(config, abstract_weights(config), options, jax.devices()[:1], free_memory())
    except DoesNotFit:
        if config.layers == 1:
            raise
        return fitted(replace(config, layers=config.layers * 3 // 4), scale)


def random_params(step: Step) -> Any:
    """The embeddings outweigh what the layers add to them, so that different tokens choose experts independently."""
    lazies, tree = jax.tree.flatten(step.lazy_params)

    def make(seed: int, lazy: Any) -> jax.Array:
        size = 1.0 if lazy.role == "table" or len(lazy.shape) == 1 else 0.1 * lazy.shape[-1] ** -0.5
        stored = abstract_param(lazy, step.mesh)
        values = random(seed, lazy.shape, size, lazy.dtype).view(stored.dtype)
        return jax.block_until_ready(jax.device_put(values, stored.sharding))

    return tree.unflatten(make(seed, lazy) for seed, lazy in enumerate(lazies))


def step_seconds(runner: Runner, seqs: int, new: int, length: int, repeats: int) -> float:
    """One step, from token ids to greedy draws, for `seqs` sequences whose last `new` of `length` tokens are new."""
    page_size, vocab = runner.step.sizes.page_size, runner.step.blueprint.config.vocab_size
    slots, room = np.arange(seqs, dtype=np.int32), -(-length // page_size)
    pages = 1 + np.arange(seqs * room, dtype=np.int32).reshape(seqs, room)
    greedy = sampling.prepare(sampling.SamplingParams(temperature=0), 0, vocab, frozenset(), None)
    for slot in slots[:, None]:
        runner.admit(slot, np.zeros(1, np.int32), *jax.tree.leaves(greedy))
        runner.set_pages(slot, pages[slot[0]])
    at = np.arange(length - new, length)
    columns = [
        np.pad(x, (0, min(seqs * new, runner.step.sizes.max_num_seqs) - seqs))
        for x in (slots, [new] * seqs, [length] * seqs)
    ]
    tokens = np.random.default_rng(0).choice(vocab, seqs * new, replace=False)
    inputs = Inputs(tokens, (pages[:, at // page_size] * page_size + at % page_size).ravel(), *columns)
    packed = np.concatenate(inputs).astype(np.int32)

    def step() -> jax.Array:
        runner.forward(packed)
        runner.head(slots * new + new - 1)
        return runner.sample(slots, None).token

    return seconds(step, repeats)


def time_model(name: str, scale: Scale, ceilings: Ceilings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole = read_config(write_config(Path(folder), name, **scale.config))
    step = Step(fitted(whole, scale))
    config, runner = step.blueprint.config, Runner(step, random_params(step))
    print(f"\n{name}, {config.layers} of {whole.layers} layers, bfloat16")

    def count(role: str, part: str) -> int:
        return sum(int(np.prod(lazy.shape)) for lazy in jax.tree.leaves(step.lazy_params[part]) if lazy.role == role)

    dense, experts, head = count("matrix", "layers"), count("experts", "layers"), count("matrix", "head")
    chance = config.experts.top_k / config.experts.count if config.experts else 0.0  # that a token takes one expert
    for batch in (1, scale.batch):
        took = step_seconds(runner, batch, 1, scale.context, scale.repeats)
        cache = batch * scale.context * config.layers * 2 * config.kv_heads * config.head_dim
        read = 2 * (dense + head + cache + experts * (1 - (1 - chance) ** batch))
        report(f"decode, batch {batch}", took, batch, read / took / ceilings.bandwidth, "bandwidth")
    took = step_seconds(runner, 1, scale.prefill, scale.prefill, max(1, scale.repeats // 5))
    attention = config.layers * config.heads * config.head_dim * scale.prefill  # two products, each half masked
    flops = 2 * (scale.prefill * (dense + experts * chance + attention) + head)
    report(f"prefill, {scale.prefill} tokens", took, scale.prefill, flops / took / ceilings.flops, "the matmul rate")
    runner.close()


def report(label: str, took: float, tokens: int, share: float, ceiling: str) -> None:
    print(f"  {label:<22}{took * 1e3:9.2f} ms{tokens / took:10,.0f} tokens/s{share:7.0%} of {ceiling}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which measure nothing")
    tiny, start = parser.parse_args().tiny, time.perf_counter()
    configure_jax()
    device, scale = jax.devices()[0], TINY if tiny else Scale()
    if device.platform == "cpu" and not tiny:
        sys.exit("JAX sees no GPU or TPU; install jax[cuda13] or jax[tpu], or pass --tiny to try the script")
    print(f"{device.device_kind}, JAX {jax.__version__}; decode is at a context of {scale.context} tokens")
    if tiny:
        print("TINY MODE: toy sizes. The figures below are no measurement of any hardware.")
    if not check_kernels(scale):
        sys.exit("a kernel gives wrong results on this device, so nothing was timed")
    ceilings = measure_ceilings(device, scale.stream_bytes, scale.matmul_side)
    print(f"\nCeilings: {ceilings.bandwidth / 1e9:,.0f} GB/s read, {ceilings.flops / 1e12:,.1f} TFLOP/s in bfloat16")
    for name in MODELS:
        time_model(name, scale, ceilings)
    print(f"\nDone in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
