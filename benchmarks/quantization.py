"""How far `quantize` or an fp8 cache moves a model's logprobs and perplexity, and what its weights then take.

python -m benchmarks quantization MODEL [--text FILE ...] [--tokens 1024] [--kinds int8 int4 fp8-cache]
"""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxinfer_convert import resolve
from tokenizers import Tokenizer

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import EngineOptions
from jaxinfer.weight_options import QUANTIZATIONS

KINDS = {kind: {"quantize": kind} for kind in QUANTIZATIONS} | {"fp8-cache": {"kv_cache_dtype": "fp8"}}


class Scores(NamedTuple):
    """At every position but the first of each text."""

    logprobs: np.ndarray
    likeliest: np.ndarray
    weight_bytes: int


def score(folder: Path, texts: list[list[int]], **options: Any) -> Scores:
    sizes: dict[str, Any] = {"max_num_seqs": 1, "max_model_len": max(map(len, texts)) + 1, "max_step_tokens": 256}
    logprobs, likeliest = [], []
    with closing(Engine.load(folder, EngineOptions(tp=1, **sizes, **options))) as engine:
        for tokens in texts:
            logits = engine.logits(tokens)[:-1]
            logits -= logits.max(axis=1, keepdims=True)
            logprobs.append(logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1)))
            likeliest.append(logits.argmax(axis=1))
        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(engine.params))
    return Scores(np.concatenate(logprobs), np.concatenate(likeliest), weight_bytes)


def describe(kind: str, scores: Scores) -> str:
    return f"{kind:<10}{scores.weight_bytes / 1e6:6.0f} MB  perplexity {np.exp(-scores.logprobs.mean()):.3f}"


def compare(scores: Scores, exact: Scores) -> str:
    moved = scores.logprobs - exact.logprobs
    standard_error = moved.std() / len(moved) ** 0.5
    return (
        f"({np.expm1(-moved.mean()):+.2%} ± {standard_error:.2%})  "
        f"logprob moves by {moved.mean():+.4f}, {np.abs(moved).mean():.4f} in size  "
        f"same best token {np.mean(scores.likeliest == exact.likeliest):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    passage = Path(__file__).parents[1] / "tests/reference/passage.txt"
    parser.add_argument("--text", type=Path, nargs="+", default=[passage], help="each is scored by itself")
    parser.add_argument("--tokens", type=int, default=1024, help="the most to take from each text")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    folder = resolve(args.model, progress=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [tokenizer.encode(text.read_text(), add_special_tokens=False).ids[: args.tokens] for text in args.text]
    exact = score(folder, texts)
    print(f"{sum(map(len, texts))} tokens\n{describe('float', exact)}", flush=True)
    for kind in args.kinds:
        scores = score(folder, texts, **KINDS[kind])
        print(describe(kind, scores), compare(scores, exact), flush=True)


if __name__ == "__main__":
    main()
