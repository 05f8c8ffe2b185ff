"""Score a small multiple-choice task with lm-evaluation-harness, through a running server and through transformers.

    jaxinfer serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
    python -m benchmarks harness HuggingFaceTB/SmolLM2-135M-Instruct

The second command needs `lm-eval[api]`, torch and transformers, and may run in an environment without jaxinfer.
It exits non-zero if a log-likelihood differs by more than 1e-2.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

TOLERANCE = 1e-2
QUESTIONS = [  # the first choice is the right one
    ("What is the capital of France?", ["Paris", "Rome", "a large wheel of cheese"]),
    ("How many legs has a spider?", ["eight", "six", "two hundred and twelve"]),
    ("What do bees make?", ["honey", "milk", "Furniture, mostly."]),
    ("Which planet is nearest to the Sun?", ["Mercury", "Neptune", "the Moon"]),
    ("What is 12 × 3?", ["36", "15", "123"]),
    ("Which Python keyword defines a function?", ["def", "fn", "function() {}"]),
    ("What is the German word for 'street'?", ["Straße", "café", "道路"]),
    ("What does water become when it freezes?", ["ice", "steam", "sand 🏖"]),
]


def score(model: str, model_args: dict, folder: Path) -> list[tuple[float, bool]]:
    """The log-likelihood of every choice, and whether it is the greedy continuation."""
    task = {
        "task": "local_quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(model, model_args, tasks=[task], task_manager=manager, device="cpu", batch_size=4)
    print(f"{model}: accuracy {report['results']['local_quiz']['acc,none']:.3f}")
    samples = sorted(report["samples"]["local_quiz"], key=lambda sample: sample["doc_id"])
    return [(float(value), bool(greedy)) for sample in samples for value, greedy in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [{"question": question, "choices": choices, "label": 0} for question, choices in QUESTIONS]
        (folder / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        url = f"http://127.0.0.1:{args.port}/v1/completions"
        served = score("local-completions", {"model": args.model, "base_url": url}, folder)
        reference = score("hf", {"pretrained": args.model, "dtype": "float32"}, folder)

    pairs = list(zip(served, reference, strict=True))
    worst = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    disagreements = sum(ours[1] != theirs[1] for ours, theirs in pairs)
    print(f"{len(pairs)} log-likelihoods, largest difference {worst:.1e}; {disagreements} greedy flags differ")
    sys.exit(worst > TOLERANCE or disagreements > 0)


if __name__ == "__main__":
    main()
