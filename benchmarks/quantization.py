"""How far `quantize` moves a model's logprobs and perplexity on a text, and what its weights then take.

python benchmarks/quantization.py MODEL [--text FILE] [--tokens 1024] [--kinds int8 int4]
"""

import argparse
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
from jaxinfer_convert import resolve
from tokenizers import Tokenizer

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.options import QUANTIZATIONS, EngineOptions


def score(folder: Path, tokens: list[int], kind: str | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Each token's logprob and the likeliest token, at every position but the first; and the bytes of the weights."""
    options = EngineOptions(quantize=kind, tp=1, max_num_seqs=1, max_model_len=len(tokens) + 1, max_step_tokens=256)
    with closing(Engine.load(folder, options)) as engine:
        logits, size = engine.logits(tokens)[:-1], sum(leaf.nbytes for leaf in jax.tree.leaves(engine.params))
    logits -= logits.max(axis=1, keepdims=True)
    return logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1)), logits.argmax(axis=1), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "tests/reference/passage.txt")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--kinds", nargs="+", default=QUANTIZATIONS)
    args = parser.parse_args()
    folder = resolve(args.model, progress=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text(), add_special_tokens=False).ids[: args.tokens]
    exact, best, size = score(folder, tokens, None)
    print(f"{len(tokens)} tokens\nfloat  {size / 1e6:6.0f} MB  perplexity {np.exp(-exact.mean()):.3f}", flush=True)
    for kind in args.kinds:
        logprobs, likeliest, size = score(folder, tokens, kind)
        moved = logprobs - exact
        print(
            f"{kind}   {size / 1e6:6.0f} MB  "
            f"perplexity {np.exp(-logprobs.mean()):.3f} ({np.expm1(-moved.mean()):+.2%})  "
            f"logprob moves by {moved.mean():+.4f}, {np.abs(moved).mean():.4f} in size  "
            f"same best token {np.mean(likeliest == best):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
