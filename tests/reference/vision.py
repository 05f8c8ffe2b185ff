"""Tiny checkpoints that see, each with a tokenizer, and what transformers makes of one chat with two pictures.

As in `tiny.py`, only the tensors' names and shapes are committed. `make_vision.py` writes them and the outputs.
"""

import json
import math
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.reference import tiny
from tests.text.references import picture
from tests.text.tiny_tokenizer import write_tokenizer

DATA = Path(__file__).parent / "vision_outputs"
COLUMNS = slice(None, None, 8)  # of the logits, that are kept
NEW_TOKENS = 10

REAL_MODEL, REAL_QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What shapes are in the picture?"
REAL_OUTPUT = Path(__file__).parent / "real_outputs" / "SmolVLM-256M-Instruct.json"


class Case(NamedTuple):
    config: dict
    preprocessor: dict
    marker: str  # that the template writes
    special: tuple[str, ...]  # with ids from 259


_TEXT = {
    "vocab_size": 301,
    "max_position_embeddings": 256,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 50,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
    "rope_theta": 30.0,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_SIGLIP = {
    "patch_size": 4,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "layer_norm_eps": 0.01,
}
_STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_QWEN_TOWER = {"patch_size": 2, "depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 3}
_QWEN3_TOWER = _QWEN_TOWER | {"out_hidden_size": 64, "num_position_embeddings": 25}
_QWEN3_TEXT = _TEXT | {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [7, 3, 2]},
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 3, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}


def _config(model_type, name, **values):
    architectures = [f"{name}ForConditionalGeneration"]
    return {"model_type": model_type, "architectures": architectures, "tie_word_embeddings": False, **values}


def _qwen(model_type, name, **values):
    ids = {"image_token_id": 259, "vision_start_token_id": 260, "vision_end_token_id": 261, "video_token_id": 262}
    return Case(
        _config(model_type, name, **ids, **values),
        _STATISTICS | {"patch_size": 2, "min_pixels": 200, "max_pixels": 1200},
        "<|vision_start|><|image_pad|><|vision_end|>",
        ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    )


CASES = {
    "smolvlm": Case(
        _config(
            "idefics3",
            "Idefics3",
            text_config=_TEXT | {"model_type": "llama"},
            vision_config=_SIGLIP | {"image_size": 16},
            scale_factor=2,
            image_token_id=259,
        ),
        _STATISTICS | {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}},
        "<image>",
        (
            *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
        ),
    ),
    "gemma3": Case(
        _config(
            "gemma3",
            "Gemma3",
            # The window is shorter than an image.
            text_config=_TEXT | {"head_dim": 32, "sliding_window": 7, "sliding_window_pattern": 2},
            vision_config=_SIGLIP | {"model_type": "siglip_vision_model", "image_size": 26, "vision_use_head": False},
            tie_word_embeddings=True,
            mm_tokens_per_image=9,
            image_token_index=259,
            boi_token_index=260,
            eoi_token_index=261,
        ),
        _STATISTICS | {"size": {"height": 26, "width": 26}, "do_pan_and_scan": None},
        "<start_of_image>",
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    ),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        **_TEXT,
        rope_scaling={"type": "mrope", "mrope_section": [1, 3, 4]},
        vision_config=_QWEN_TOWER | {"out_hidden_size": 64, "window_size": 12, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl",
        "Qwen3VL",
        text_config=_QWEN3_TEXT,
        vision_config=_QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        tie_word_embeddings=True,
    ),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        text_config=_QWEN3_TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 18},
        vision_config=_QWEN3_TOWER | {"deepstack_visual_indexes": [1]},
    ),
    "qwen3_5": _qwen(
        "qwen3_5",
        "Qwen3_5",
        text_config=_TEXT | _DELTA,
        vision_config=_QWEN3_TOWER | {"depth": 2},
    ),
}


def template(marker):
    """Like some published ones, it shows nothing of a content that is not a list."""
    parts = (
        "{% for part in message.content %}{{ part.text if part.type == 'text' else MARKER * (part.type == 'image') }}"
    )
    turn = "<|turn|>{{ message.role[0] }}\n" + parts.replace("MARKER", repr(marker)) + "{% endfor %}<|end|>"
    return "{{ bos_token }}{% for message in messages %}" + turn + "{% endfor %}<|turn|>a\n"


def chat(first=None):
    """Qwen's first picture is shrunk and its second enlarged, and the two need different shapes of the tower."""
    first, second = ({"type": "image", "image": each} for each in (first or picture(50, 31), picture(9, 20)))
    return [{"role": "user", "content": [text("Is"), first, text("like"), second, text("or not?")]}]


def text(words):
    return {"type": "text", "text": words}


def real_picture():
    """A red disc and a blue square. It is thin, which makes it few tiles."""
    y, x = np.indices((240, 1000))
    pixels = np.full((240, 1000, 3), 255, np.uint8)
    pixels[(x - 300) ** 2 + (y - 120) ** 2 < 100**2] = 220, 20, 20
    pixels[(abs(x - 700) < 90) & (abs(y - 120) < 90)] = 20, 20, 220
    return Image.fromarray(pixels)


def manifest(name):
    return json.loads((DATA / f"{name}.json").read_text())


def expected(name):
    with np.load(DATA / f"{name}.npz") as saved:
        return tiny.Expected(saved["prompt"].tolist(), saved["logits"], saved["continuation"].tolist())


def tensors(name):
    return draw(manifest(name)["shapes"], manifest(name)["seed"])


@cache
def checkpoint(name):
    """A Hugging Face folder that the whole process shares: copy it before changing it."""
    return write_checkpoint(tiny.scratch() / f"seeing_{name}", name, tensors(name))


def write_checkpoint(folder, name, weights):
    case = CASES[name]
    write_tokenizer(folder, template(case.marker), case.special)
    (folder / "preprocessor_config.json").write_text(json.dumps(case.preprocessor))
    return tiny.write_folder(folder, case.config, weights)


def draw(shapes, seed):
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
        if name.endswith("bias"):
            values *= 0.2
        elif name.endswith("model.norm.weight"):
            values -= 0.5  # with mixed signs, or a tied head would have every token predict itself
        elif len(shape) == 1:
            values = 0.3 * values + 0.7
        elif name.endswith(("embed_tokens.weight", "lm_head.weight", "pos_embed.weight", "position_embedding.weight")):
            values *= 0.25
        else:
            values /= math.sqrt(shape[-1] if "experts" in name else math.prod(shape[1:]))
        weights[name] = values.astype(np.float32)
    return weights
