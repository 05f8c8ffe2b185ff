"""What a JSON schema costs in decode speed.

python -m benchmarks schema [MODEL] [--batch 1 16]

Free and constrained runs alternate, on one engine, with the same prompt and the same number of tokens.
"""

import argparse
import statistics
import time
from contextlib import closing

from jaxinfer.engine.options import EngineOptions
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.pipeline import Pipeline
from jaxinfer.text.requests import ChatRequest

MESSAGES = [{"role": "user", "content": "List a hundred books in JSON, with title, year, genre and a summary."}]
FIELDS = {
    "title": {"type": "string", "maxLength": 40},
    "year": {"type": "integer", "minimum": 1500, "maximum": 2030},
    "genre": {"enum": ["novel", "poetry", "history", "science"]},
    "summary": {"type": "string"},
}
BOOK = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": BOOK, "minItems": 100}  # too long to finish, so every run reaches its limit


def decode_speed(pipeline: Pipeline, schema: dict | None, batch: int, tokens: int, seed: int) -> float:
    """Tokens a second after the first, over all rows."""
    params = SamplingParams(n=batch, max_tokens=tokens, min_tokens=tokens, temperature=0.8, seed=seed)
    job = pipeline.chat(ChatRequest(messages=MESSAGES, params=params, json_schema=schema))
    job.results()
    seconds = time.monotonic() - job.first_token_time
    assert job.usage.completion_tokens == batch * tokens, job.usage
    return batch * (tokens - 1) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with closing(
        Pipeline.load(args.model, EngineOptions(max_num_seqs=max(args.batch), max_model_len=1024))
    ) as pipeline:
        print(pipeline.engine.summary)
        for batch in args.batch:
            rounds = [
                [decode_speed(pipeline, schema, batch, args.tokens, seed) for schema in (None, SCHEMA)]
                for seed in range(args.rounds + 1)
            ]
            free, constrained = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round compiles
            cost = 1 - constrained / free
            print(f"batch {batch}: {free:.1f} tokens/s free, {constrained:.1f} with the schema; cost {cost:.1%}")


if __name__ == "__main__":
    main()
