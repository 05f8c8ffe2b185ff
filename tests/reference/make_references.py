"""Regenerate every committed output of torch and transformers 5.27.

With ml_dtypes too, and for `pooling` sentence-transformers 6.3, and for `adapters` peft 0.22,
from the repository's root:

python -m tests.reference.make_references [tiny] [quantized] [pickles] [real] [text] [pooling] [vision]
    [gradients] [adapters]

`tiny:NAME,NAME` makes only those tiny checkpoints, and likewise `vision:NAME`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, CLIPVisionConfig, CLIPVisionModel

from tests.reference import adapters, gradients, make_vision, pooling, real, tiny, tiny_quantized
from tests.reference import make_quantized as oracles
from tests.reference.tiny_configs import CONFIGS, TOWER
from tests.text import references as text

HERE = Path(__file__).parent
PROMPT_LENGTH, NEW_TOKENS, IMAGE_START = 41, 12, 5
MARGIN = 0.02  # between the best two logits of a greedy step, so that rounding cannot change the token


def stand_in(config):
    """A config that transformers can run, for the families that it lacks."""
    if config.get("moe_top_k"):
        return config | {
            "model_type": "qwen2_moe",
            "qkv_bias": False,
            "norm_topk_prob": True,
            "num_key_value_heads": config["num_attention_heads"],
            "num_experts_per_tok": config["moe_top_k"],
            "moe_intermediate_size": config["intermediate_size"],
            "shared_expert_intermediate_size": config["num_shared_experts"] * config["intermediate_size"],
        }
    if config["model_type"] == "kimi_k2":
        return config | {"model_type": "deepseek_v3"}
    return config | {"model_type": "llama"} if config["model_type"] in ("xverse", "llava") else config


def xverse_shapes(qwen_shapes):
    return {
        name.replace("mlp.gate.", "mlp.router.").replace("shared_expert.", "shared_experts."): shape
        for name, shape in qwen_shapes.items()
        if "shared_expert_gate" not in name
    }


def xverse_as_qwen(weights):
    """Qwen2-MoE gates its shared expert: a zero weight makes that gate a half, which a doubled output undoes."""
    renamed = {}
    for name, value in weights.items():
        if name.endswith("router.weight"):
            renamed[name.replace("router", "shared_expert_gate")] = np.zeros_like(value[:1])
        scale = 2 if "shared_experts.down_proj" in name else 1
        renamed[name.replace("router", "gate").replace("shared_experts", "shared_expert")] = scale * value
    return renamed


def projector(config):
    width = config["hidden_size"]
    first, second = torch.nn.Linear(config["mm_hidden_size"], width), torch.nn.Linear(width, width)
    return torch.nn.Sequential(first, torch.nn.LayerNorm(width), torch.nn.GELU(), second, torch.nn.LayerNorm(width))


def shapes_of(tensors, prefix=""):
    return {prefix + name: list(value.shape) for name, value in sorted(tensors.items())}


def describe(config, folder):
    """Have transformers build and save the model, so that the tensors' names and shapes are its own."""
    (folder / "config.json").write_text(json.dumps(stand_in(config)))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model.save_pretrained(folder)
    shapes = shapes_of(load_file(folder / "model.safetensors"))
    if config.get("moe_top_k"):
        return {"shapes": xverse_shapes(shapes)}
    if "mm_vision_tower" in config:
        tower = CLIPVisionModel(CLIPVisionConfig(**TOWER)).state_dict()
        shapes |= shapes_of(projector(config).state_dict(), "model.mm_projector.")
        return {"shapes": shapes, "tower_shapes": shapes_of(tower)}
    entry = {"shapes": shapes}
    if config["model_type"] != "xverse":
        entry["new_config"] = json.loads((folder / "config.json").read_text())
    if fused := {name: shape for name, shape in shapes_of(model.state_dict()).items() if name not in shapes}:
        fused.pop("lm_head.weight", None)
        entry |= {"fused_shapes": fused} if fused else {}
    return entry


def load_tiny(config, weights, folder):
    weights = {name: value for name, value in weights.items() if "mm_projector" not in name}
    tiny.write_folder(folder, stand_in(config), xverse_as_qwen(weights) if config.get("moe_top_k") else weights)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    assert not any(report.values()), report
    return model


def image_embeddings(config, entry, weights):
    tower, head = CLIPVisionModel(CLIPVisionConfig(**TOWER)).eval(), projector(config)
    tower_weights = tiny.draw(config, entry["tower_shapes"], entry["seed"])
    tower.load_state_dict({name: torch.tensor(value) for name, value in tower_weights.items()})
    head.load_state_dict({name: torch.tensor(weights[f"model.mm_projector.{name}"]) for name in head.state_dict()})
    pixels = torch.tensor((tiny.pixels() / 255 - text.MEAN) / text.STD).float().permute(2, 0, 1)[None]
    return head(tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:])


def run_tiny(model, prompt, image=None):
    """The outputs to save, or None if the continuation is a close call or repeats itself. No cache is used."""
    ids = list(prompt)
    for _ in range(NEW_TOKENS):
        if image is None:
            logits = model(torch.tensor([ids])).logits[0]
        else:
            embeddings = model.get_input_embeddings()(torch.tensor(ids))
            embeddings[IMAGE_START : IMAGE_START + len(image)] = image
            logits = model(inputs_embeds=embeddings[None]).logits[0]
        best = logits[-1].topk(2)
        if best.values[0] - best.values[1] < MARGIN:
            return None
        ids.append(int(best.indices[0]))
    if len(set(ids[len(prompt) :])) < 4:
        return None
    rounded = np.round(logits[: len(prompt)].numpy() * 2**16) / 2**16  # the low bits are noise, and do not compress
    return {"prompt": prompt, "logits": rounded.astype(np.float32), "continuation": ids[len(prompt) :]}


def every_parameter_matters(model, prompt):
    """Whether halving any one tensor, or any one expert's, moves a logit by well over the tests' tolerance."""
    ids = torch.tensor(prompt)[None]
    logits = model(ids).logits
    for name, tensor in model.state_dict().items():
        if "shared_expert_gate" in name and not tensor.any():  # the stand-in's, not XVERSE's
            continue
        if ".indexer." in name:  # it chooses every token of so short a text
            continue
        if name.endswith(f".{model.config.num_hidden_layers - 1}.layer_scalar"):  # the final norm undoes it
            continue
        for part in tensor if ".experts." in name else [tensor]:
            part /= 2
            moved = (model(ids).logits - logits).abs().max()
            part *= 2
            if moved < MARGIN:
                return False
    return True


def make_tiny(*names):
    tiny.DATA.mkdir(exist_ok=True)
    for name in names or CONFIGS:
        config = CONFIGS[name]
        with tempfile.TemporaryDirectory() as scratch:
            entry = describe(config, Path(scratch))
            for seed in range(20):
                entry["seed"] = seed
                weights = tiny.draw(config, entry["shapes"], seed)
                model = load_tiny(config, weights, Path(scratch) / str(seed))
                prompt = np.random.RandomState(seed).randint(config["vocab_size"], size=PROMPT_LENGTH)
                prompt[:2] = 0, config["vocab_size"] - 1
                outputs = {name: run_tiny(model, prompt)}
                if "tower_shapes" in entry:
                    image = image_embeddings(config, entry, weights)
                    run = run_tiny(model, prompt, image)
                    outputs[f"{name}_image"] = run and run | {"start": IMAGE_START, "embeddings": image.numpy()}
                if all(outputs.values()) and every_parameter_matters(model, prompt):
                    break
            else:
                raise RuntimeError(f"no seed gives {name} a clear, varied continuation and a use for every weight")
        (tiny.DATA / f"{name}.json").write_text(json.dumps(entry, separators=(",", ":")) + "\n")
        for stem, arrays in outputs.items():
            np.savez_compressed(tiny.DATA / f"{stem}.npz", **arrays)
        print(name, "seed", seed, outputs[name]["continuation"])


def make_quantized():
    for name, case in tiny_quantized.CASES.items():
        config = {key: value for key, value in case.config.items() if key != "quantization_config"}
        with tempfile.TemporaryDirectory() as scratch:
            shapes = describe(config, Path(scratch))["shapes"]
            for seed in range(20):
                weights = oracles.float_weights(case, shapes, seed)
                prompt = np.random.RandomState(seed).randint(config["vocab_size"], size=PROMPT_LENGTH)
                model = load_tiny(config, weights, Path(scratch) / str(seed))
                if (outputs := run_tiny(model, prompt)) and every_parameter_matters(model, prompt):
                    break
            else:
                raise RuntimeError(f"no seed gives {name} a clear, varied continuation and a use for every weight")
        checksums = {key: tiny_quantized.checksum(weights[key]) for key in shapes if case.format(key)}
        entry = {"shapes": shapes, "seed": seed, "checksums": checksums}
        (tiny.DATA / f"{name}.json").write_text(json.dumps(entry, separators=(",", ":")) + "\n")
        np.savez_compressed(tiny.DATA / f"{name}.npz", **outputs)
        print(name, "seed", seed, outputs["continuation"])


def make_pickles():
    """A file as `torch.save` writes it, whose values a test can restate."""
    base = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.Linear(1, 1).state_dict()  # an OrderedDict with `_metadata`, as real checkpoints have
    state.clear()
    state.update(
        float32=base,
        bfloat16=base.bfloat16(),
        float16=base.half(),
        int64=base.long(),
        float8=base.to(torch.float8_e4m3fn),
        transposed=base.T,
        view=base[1:, 2:5],
        expanded=base[0].expand(3, 6),
        scalar=base[2, 3],
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(-base),
    )
    torch.save(state, HERE / "torch_save.bin")


def make_real():
    paragraphs = (HERE / "passage.txt").read_text().split("\n\n")
    for name in real.MODELS:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
        cases = []
        for length, first in ((5, 2), (60, 1), (250, 3), (700, 0)):  # different starts, so that no prefix is shared
            prompt = tokenizer.encode("\n\n".join(paragraphs[first:]), add_special_tokens=False)[:length]
            assert len(prompt) == length
            output = model(torch.tensor([prompt]), use_cache=True)
            scores = output.logits[0].log_softmax(-1)[range(length - 1), prompt[1:]]
            continuation, logprobs, margin = [], [], np.inf
            for _ in range(16):
                best = output.logits[0, -1].log_softmax(-1).topk(2)
                margin = min(margin, float(best.values[0] - best.values[1]))
                continuation.append(int(best.indices[0]))
                logprobs.append(round(float(best.values[0]), 5))
                output = model(best.indices[None, :1], past_key_values=output.past_key_values, use_cache=True)
            print(name, length, f"closest call {margin:.4f}", repr(tokenizer.decode(continuation)))
            scores = [round(score, 5) for score in scores.tolist()]
            cases.append(
                {"prompt": prompt, "prompt_logprobs": scores, "continuation": continuation, "logprobs": logprobs}
            )
        real.path(name).parent.mkdir(exist_ok=True)
        real.path(name).write_text(json.dumps(cases, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    parts = {
        "tiny": make_tiny,
        "quantized": make_quantized,
        "pickles": make_pickles,
        "real": make_real,
        "text": text.make,
        "pooling": pooling.make,
        "vision": make_vision.make,
        "gradients": lambda: gradients.make(load_tiny),
        "adapters": lambda: adapters.make(load_tiny),
    }
    with torch.no_grad():
        for argument in sys.argv[1:] or parts:
            part, *names = argument.replace(":", ",").split(",")
            parts[part](*names)
