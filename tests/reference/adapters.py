"""PEFT adapters for the tiny checkpoints, and the logits that PEFT computes with them.

As for the checkpoints, only the tensors' names and shapes are committed, with the config that PEFT saved.
"""

import json
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS

RECIPES_PATH = Path(__file__).with_suffix(".json")
LOGITS_PATH = Path(__file__).with_suffix(".npz")
PROMPT = [7, 290, 3, 150, 300, 41, 7, 99, 12, 250, 0, 76]
ROWS = slice(3, None, 4)  # of the logits, that are kept
GROWN_VOCABULARY = 309

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_ALL = {"target_modules": "all-linear"}
_ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
_STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_PATTERNS = {"rank_pattern": {"k_proj": 2, "1.mlp.up_proj": 6}, "alpha_pattern": {r"layers\.0.*proj": 3}}

CASES = {
    "plain": ("llama", _ALL),
    "patterns": ("llama", _ALL | _PATTERNS | {"use_rslora": True}),
    "some_layers": ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
    "dora": ("llama", {"target_modules": [*_ATTENTION, "down_proj", "embed_tokens"], "use_dora": True}),
    "ends": ("llama", _ENDS),
    "tied_ends": ("llama_tied", _ENDS),
    "tied_table": ("llama_tied", {"target_modules": ["embed_tokens"]}),
    "kept_tied": ("llama_tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved": ("llama_tied", _ALL | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved_tied": ("llama_tied", _ALL | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama_tied", _ALL | {"trainable_token_indices": [290, 3]}),
    "grown": ("llama_tied", _ALL | {"trainable_token_indices": [305, 7]}),
    "biases": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "bias": "all", "lora_bias": True}),
    "fused": ("phi3", _ALL),
    "latent": ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    "hybrid": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", *_ATTENTION]}),
    "beside_experts": ("qwen3_moe", {"target_modules": _ATTENTION}),
    "experts": ("mixtral", _STACKS),
    "granite_experts": ("granitemoe", _STACKS),
    "one_stack": ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "gate.weight"]}),
    "transposed_experts": ("gpt_oss", _STACKS),
}


@cache
def folder(case):
    """One that the whole process shares: copy it before changing it."""
    return write(tiny.scratch() / f"adapter-{case}", config(case), tensors(case))


def config(case):
    return _recipes()[case]["config"] | {"base_model_name_or_path": str(tiny.checkpoint(CASES[case][0]))}


def tensors(case):
    return _draw(case, _recipes()[case]["shapes"], _recipes()[case]["copies"])


def write(place, settings, weights):
    place.mkdir(parents=True, exist_ok=True)
    (place / "adapter_config.json").write_text(json.dumps(settings))
    save_file(
        {name: np.array(value, order="C") for name, value in weights.items()}, place / "adapter_model.safetensors"
    )
    return place


def expected(case):
    with np.load(LOGITS_PATH) as saved:
        return saved[case]


@cache
def _recipes():
    return json.loads(RECIPES_PATH.read_text())


def _draw(case, shapes, copies):
    """`copies` name, for a tensor that is tied, the one that it equals or is the transpose of."""
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState([zlib.crc32(case.encode()), zlib.crc32(name.encode())]).standard_normal(shape)
        around_one = name.endswith(("norm.weight", "magnitude_vector"))
        weights[name] = (0.1 * values + around_one).astype(np.float32)
    for name, source in copies.items():
        weights[name] = weights[source] if weights[source].shape == weights[name].shape else weights[source].T
    return weights


def _copies(saved):
    """PEFT starts B at zero, so this is called once every parameter has been made random."""
    found = {}
    for name, value in saved.items():
        alike = (other for other in saved if any(np.array_equal(saved[other], each) for each in (value, value.T)))
        if (first := next(alike)) != name:
            found[name] = first
    return found


def make(load_tiny):
    import peft
    import torch

    recipes, logits = {}, {}
    for case, (base, settings) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            models = [load_tiny(CONFIGS[base], tiny.tensors(base), Path(scratch) / "base") for _ in range(2)]
            for model in models if case == "grown" else ():
                model.resize_token_embeddings(GROWN_VOCABULARY)
            trained = peft.get_peft_model(models[0], peft.LoraConfig(r=4, lora_alpha=6, **settings))
            for parameter in trained.parameters():
                parameter.normal_()
            trained.save_pretrained(place := Path(scratch) / "adapter")
            saved = json.loads((place / "adapter_config.json").read_text())
            saved = {key: value for key, value in saved.items() if value and key != "base_model_name_or_path"}
            stored = load_file(place / "adapter_model.safetensors")
            shapes, copies = {name: value.shape for name, value in stored.items()}, _copies(stored)
            write(place, saved, _draw(case, shapes, copies))
            model = peft.PeftModel.from_pretrained(models[1], place).eval()
            logits[case] = model(torch.tensor([PROMPT]), use_cache=False).logits[0, ROWS].numpy()
            recipes[case] = {"config": saved, "shapes": shapes, "copies": copies}
    RECIPES_PATH.write_text(json.dumps(recipes, separators=(",", ":"), sort_keys=True) + "\n")
    np.savez_compressed(LOGITS_PATH, **logits)
