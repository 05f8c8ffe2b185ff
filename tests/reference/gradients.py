"""PyTorch's gradient of each tiny checkpoint, as its slope along one direction for each kind of tensor.

A direction is itself a checkpoint, so either side reads it with its own loader, and no name needs translating.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS

PATH = Path(__file__).with_suffix(".json")


def directions(name):
    """Each kind of tensor, and weights that are random in that kind and zero in all others."""
    entry = tiny.manifest(name)
    drawn = tiny.draw(CONFIGS[name], entry["shapes"], entry["seed"] + 1000)
    kinds = {tensor: re.sub(r"\.\d+\.", ".", tensor) for tensor in drawn}
    for kind in sorted(set(kinds.values())):
        yield kind, {key: value if kinds[key] == kind else np.zeros_like(value) for key, value in drawn.items()}


def expected(name):
    """Of the mean cross-entropy of the checkpoint's prompt."""
    return json.loads(PATH.read_text())[name]


def make(load_tiny):
    import torch

    slopes = {}
    for name, config in CONFIGS.items():
        if "mm_vision_tower" in config:
            continue
        with tempfile.TemporaryDirectory() as scratch, torch.enable_grad():
            model = load_tiny(config, tiny.tensors(name), Path(scratch))
            ids = torch.tensor(tiny.expected(name).prompt)
            torch.nn.functional.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:]).backward()
            gradient = {key: value.grad for key, value in model.named_parameters() if value.grad is not None}
            slopes[name] = {}
            for number, (kind, weights) in enumerate(directions(name)):
                direction = load_tiny(config, weights, Path(scratch) / str(number)).state_dict()
                slope = sum(float((value * direction[key]).sum()) for key, value in gradient.items())
                slopes[name][kind] = float(f"{slope:.6g}")
    PATH.write_text(json.dumps(slopes, separators=(",", ":")) + "\n")
