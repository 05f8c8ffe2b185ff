"""Tiny checkpoints of every family, and what transformers computes from them.

Only the tensors' names and shapes are committed. Their values come from `RandomState`, whose stream NumPy keeps
stable. The checkpoints have no tokenizer and no end token.
"""

import atexit
import json
import math
import shutil
import tempfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from safetensors.numpy import save_file

from tests.reference.tiny_configs import CONFIGS, HYBRIDS, TOWER, TOWER_FOLDER, VARIANTS

NAMES = tuple(CONFIGS)
MAIN_NAMES = tuple(name for name in NAMES if name not in VARIANTS + HYBRIDS)
DATA = Path(__file__).parent / "tiny_outputs"


@dataclass(frozen=True)
class Expected:
    prompt: list[int]
    logits: np.ndarray  # float32 [len(prompt), vocab]
    continuation: list[int]  # greedy


@dataclass(frozen=True)
class ExpectedWithImage(Expected):
    pixels: np.ndarray  # uint8 [height, width, 3]
    start: int  # the image's embeddings replace the prompt's tokens from here
    embeddings: np.ndarray


@cache
def checkpoint(name):
    """A Hugging Face folder that the whole process shares: copy it before changing it."""
    return write_checkpoint(scratch() / name, name, manifest(name))


@cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="jaxinfer-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def expected(name):
    with np.load(DATA / f"{name}.npz") as saved:
        return Expected(saved["prompt"].tolist(), saved["logits"], saved["continuation"].tolist())


def expected_with_image():
    """For the checkpoint "yi_vl"."""
    with np.load(DATA / "yi_vl_image.npz") as saved:
        text = saved["prompt"].tolist(), saved["logits"], saved["continuation"].tolist()
        return ExpectedWithImage(*text, pixels(), int(saved["start"]), saved["embeddings"])


def pixels():
    return np.random.RandomState(0).randint(0, 256, (TOWER["image_size"], TOWER["image_size"], 3), np.uint8)


def manifest(name):
    """`seed`; `shapes` by tensor; and, as transformers 5 saves them, `new_config` and the experts' `fused_shapes`."""
    return json.loads((DATA / f"{name}.json").read_text())


def tensors(name):
    return draw(CONFIGS[name], manifest(name)["shapes"], manifest(name)["seed"])


def write_folder(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.array(value, order="C") for name, value in weights.items()}, folder / "model.safetensors")
    return folder


def write_checkpoint(folder, name, entry):
    if "tower_shapes" in entry:
        write_folder(folder / TOWER_FOLDER, TOWER, draw(CONFIGS[name], entry["tower_shapes"], entry["seed"]))
    return write_folder(folder, CONFIGS[name], draw(CONFIGS[name], entry["shapes"], entry["seed"]))


def draw(config, shapes, seed):
    """Weights large and varied enough that a mistake in using any of them moves the logits."""
    weights = {}
    offset = config["model_type"].startswith(("gemma3_text", "qwen3_next", "qwen3_5"))
    unit = 0 if offset else 1  # the norm weight that changes nothing
    for name, shape in shapes.items():
        values = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
        if name.endswith("bias"):
            values *= 0.2
        elif name.endswith("A_log"):
            values -= 2  # so that some heads remember the whole prompt
        elif name.endswith("linear_attn.norm.weight"):
            values = 0.3 * values + 1
        elif name.endswith("sinks"):
            values += 2
        elif name == "model.norm.weight" and config["tie_word_embeddings"]:
            values += unit - 1  # with mixed signs, or every token would predict itself
        elif len(shape) == 1:
            values = 0.3 * values + unit
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            values *= 0.25
        else:
            values /= math.sqrt(shape[-1])
        weights[name] = values.astype(np.float32).astype(config["torch_dtype"])
    return weights
