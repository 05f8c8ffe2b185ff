"""What transformers' own processors and models make of the chats in `vision.py`. See `make_references.py`."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.reference import vision

MARGIN = 0.02  # as in `make_references.py`
SIZES = [(640, 480), (512, 512), (100, 1000), (4032, 3024), (1001, 333), (42, 70), (3, 500), (3000, 16), (1, 1)]


def processor(name, folder):
    marker, special = vision.CASES[name].marker, vision.CASES[name].special
    roles = dict(zip(("image_token", "boi_token", "eoi_token"), special, strict=False)) if name == "gemma3" else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=roles)
    shared = {"tokenizer": tokenizer, "chat_template": vision.template(marker)}
    if name == "smolvlm":
        images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        return transformers.Idefics3Processor(images, image_seq_len=4, **shared)
    if name == "gemma3":
        images = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        return transformers.Gemma3Processor(images, image_seq_length=9, **shared)
    images, videos = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), transformers.Qwen2VLVideoProcessor()
    kind = transformers.Qwen2_5_VLProcessor if name == "qwen2_5_vl" else transformers.Qwen3VLProcessor
    return kind(images, video_processor=videos, **shared)


def prepare(processor, chat):
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    pictures = [part["image"] for part in chat[0]["content"] if part["type"] == "image"]
    return processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")


def generate(model, inputs, count):
    """The greedy tokens, their logprobs, and the closest call."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    best = torch.cat(model.generate(**inputs, max_new_tokens=count, **options).logits).log_softmax(-1).topk(2)
    return best.indices[:, 0].tolist(), best.values[:, 0].tolist(), float((best.values[:, 0] - best.values[:, 1]).min())


def describe(name, folder):
    (folder / "config.json").write_text(json.dumps(vision.CASES[name].config))
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {key: list(value.shape) for key, value in sorted(load_file(folder / "model.safetensors").items())}
    return {"shapes": shapes, "new_config": json.loads((folder / "config.json").read_text())}


def tower_matters(model, inputs, logits):
    """Whether halving any one of its tensors moves a logit by over twice the tests' tolerance."""
    for name, tensor in model.state_dict().items():
        if any(word in name for word in ("vis", "connector", "projector")) and "k_proj.bias" not in name:
            tensor /= 2
            moved = (model(**inputs).logits[0, :, vision.COLUMNS] - logits).abs().max()
            tensor *= 2
            if moved < 5e-3:
                return False
    return True


def make_tiny(name, scratch):
    entry = describe(name, scratch)
    for seed in range(40):
        folder = vision.write_checkpoint(scratch / str(seed), name, vision.draw(entry["shapes"], seed))
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
        model, report = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)
        assert not any(report.values()), report
        inputs = prepare(processor(name, folder), vision.chat())
        logits = model(**inputs).logits[0, :, vision.COLUMNS]
        tokens, logprobs, margin = generate(model, inputs, vision.NEW_TOKENS)
        is_text = not {257, 259, 260, 261, 262} & set(tokens)
        if margin > MARGIN and len(set(tokens)) > 3 and is_text and tower_matters(model, inputs, logits):
            break
    else:
        raise RuntimeError(f"no seed gives {name} a clear, varied continuation and a use for every weight")
    entry |= {"seed": seed, "logprobs": [round(each, 5) for each in logprobs]}
    (vision.DATA / f"{name}.json").write_text(json.dumps(entry, separators=(",", ":")) + "\n")
    rounded = (np.round(logits.numpy() * 2**16) / 2**16).astype(np.float32)
    np.savez_compressed(vision.DATA / f"{name}.npz", prompt=inputs["input_ids"][0], logits=rounded, continuation=tokens)
    print(name, "seed", seed, len(logits), "tokens, then", tokens)


def make_sizes():
    """For pictures of many sizes: SmolVLM's rows and columns of tiles, and Qwen's of patches."""
    tiles = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    patches = transformers.Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=200704)
    rows = []
    for size in SIZES:
        cut = tiles([Image.new("RGB", size)], return_row_col_info=True)
        grid = patches([Image.new("RGB", size)])["image_grid_thw"][0, 1:].tolist()
        rows.append({"size": size, "tiles": [cut["rows"][0][0], cut["cols"][0][0]], "patches": grid})
    (vision.DATA / "sizes.json").write_text(json.dumps(rows) + "\n")


def make_real():
    chat = [{"role": "user", "content": [{"type": "image", "image": vision.real_picture()}]}]
    chat[0]["content"].append(vision.text(vision.REAL_QUESTION))
    real = AutoProcessor.from_pretrained(vision.REAL_MODEL)
    real.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(vision.REAL_MODEL)
    inputs = prepare(real, chat)
    model = AutoModelForImageTextToText.from_pretrained(vision.REAL_MODEL, dtype=torch.float32)
    tokens, logprobs, margin = generate(model, inputs, 24)
    answer = real.tokenizer.decode(tokens, skip_special_tokens=True)
    print(f"closest call {margin:.4f}", repr(answer))
    output = {"prompt": inputs["input_ids"][0].tolist(), "continuation": tokens, "text": answer}
    output["logprobs"] = [round(each, 5) for each in logprobs]
    vision.REAL_OUTPUT.write_text(json.dumps(output, separators=(",", ":")) + "\n")


def make(*names):
    vision.DATA.mkdir(exist_ok=True)
    others = {"sizes": make_sizes, "real": make_real}
    for name in names or (*vision.CASES, *others):
        with tempfile.TemporaryDirectory() as scratch:
            others[name]() if name in others else make_tiny(name, Path(scratch))
