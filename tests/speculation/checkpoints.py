"""Tiny drafters with random weights, in each published layout, and what each should predict."""

import json
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

from tests.reference import tiny
from tests.reference.heads import HybridReference, Reference, eagle3_logits, mtp_logits

VOCAB, DRAFT_VOCAB = 301, 50
KEPT_IDS = np.sort(np.random.RandomState(0).permutation(VOCAB)[:DRAFT_VOCAB])
TAPS = [1, 2, 0]


class Pair(NamedTuple):
    target: Any
    speculate: Any
    logits: Any  # from a history and the drafts so far


GLM_DEFAULTS = {"partial_rotary_factor": 0.5, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}


def full_config(name):
    return tiny.CONFIGS[name] | (GLM_DEFAULTS if name == "glm4_moe" else {})


def reference(name):
    return (HybridReference if name == "qwen3_5" else Reference)(full_config(name), tiny.tensors(name))


@cache
def mtp(family="deepseek_v3"):
    config, shapes = full_config(family) | {"num_nextn_predict_layers": 1}, tiny.manifest(family)["shapes"]
    head = {name.removeprefix("model.layers.1."): shape for name, shape in shapes.items() if ".layers.1." in name}
    head |= {f"{name}.weight": [64] for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {"eh_proj.weight": [64, 128], "embed_tokens.weight": [VOCAB, 64], "shared_head.head.weight": [VOCAB, 64]}
    weights = tiny.tensors(family)
    weights |= tiny.draw(config, {f"model.layers.2.{name}": shape for name, shape in head.items()}, seed=1)
    folder = tiny.write_folder(tiny.scratch() / f"mtp-{family}", config, weights)
    return Pair(folder, "mtp", partial(mtp_logits, Reference(config, weights)))


def glm_mtp():
    return mtp("glm4_moe")


@cache
def hybrid_mtp():
    """The reference is given the head under DeepSeek's names."""
    config, weights = tiny.CONFIGS["qwen3_5"], tiny.tensors("qwen3_5")
    layer = {name.partition(".layers.1.")[2]: value.shape for name, value in weights.items() if ".layers.1." in name}
    ends = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head.norm": "norm",
        "eh_proj": "fc",
    }
    shapes = {f"{name}.weight": [64, 128] if name == "eh_proj" else [64] for name in ends}
    head = tiny.draw(config, layer | shapes, seed=2)
    published = {f"mtp.layers.0.{name}": head[name] for name in layer}
    published |= {f"mtp.{theirs}.weight": head[f"{name}.weight"] for name, theirs in ends.items()}
    folder = tiny.write_folder(tiny.scratch() / "hybrid-mtp", config, weights | published)
    renamed = {f"model.layers.3.{name}": value for name, value in head.items()}
    return Pair(folder, "mtp", partial(mtp_logits, HybridReference(config, weights | renamed)))


def eagle3_layer(**changes):
    sizes = {"num_hidden_layers": 1, "head_dim": 8, "rope_theta": 50.0, "max_position_embeddings": 8}
    return tiny.CONFIGS["llama"] | {"rope_scaling": None} | sizes | changes


def eagle3_weights(layer, prefix, **more):
    size, width = layer["hidden_size"], layer["intermediate_size"]
    shapes = {f"{name}.weight": [size] for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
    shapes |= {f"self_attn.{name}_proj.weight": [rows, 2 * size] for name, rows in (("q", 32), ("k", 16), ("v", 16))}
    shapes |= {"self_attn.o_proj.weight": [size, 32], "mlp.down_proj.weight": [size, width]}
    shapes |= {"mlp.gate_proj.weight": [width, size], "mlp.up_proj.weight": [width, size]}
    shapes = {prefix + name: shape for name, shape in shapes.items()}
    shapes |= {"fc.weight": [size, 3 * 64], "norm.weight": [size], "lm_head.weight": [DRAFT_VOCAB, size], **more}
    ids = {"d2t": KEPT_IDS - np.arange(DRAFT_VOCAB), "t2d": np.isin(np.arange(VOCAB), KEPT_IDS)}
    return tiny.draw(layer, shapes, seed=2) | ids


def eagle3_pair(name, config, layer, weights, options=()):
    folder = tiny.write_folder(tiny.scratch() / name, config, weights)
    logits = partial(eagle3_logits, reference("qwen3"), Reference(layer, weights), TAPS, options)
    return Pair(tiny.checkpoint("qwen3"), folder, logits)


@cache
def eagle3_original():
    layer, taps = eagle3_layer(), {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in TAPS]}
    config = layer | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": DRAFT_VOCAB,
        "eagle_config": taps,
    }
    return eagle3_pair("eagle3-original", config, layer, eagle3_weights(layer, "midlayer."))


@cache
def eagle3_speculators():
    """With every option, and narrower than its target."""
    layer = eagle3_layer(model_type="qwen3", hidden_size=40)
    options = dict.fromkeys(("norm_before_residual", "norm_before_fc", "norm_output"), True)
    config = options | {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": DRAFT_VOCAB,
        "target_hidden_size": 64,
        "transformer_layer_config": layer,
        "eagle_aux_hidden_state_layer_ids": TAPS,
    }
    more = {f"layers.0.self_attn.{name}_norm.weight": [8] for name in "qk"}
    more |= {"embed_tokens.weight": [VOCAB, 40], "input_norm.weight": [3 * 64]}
    return eagle3_pair("eagle3-speculators", config, layer, eagle3_weights(layer, "layers.0.", **more), options)


@cache
def eagle3_with_a_norm_for_each_tap():
    layer = eagle3_layer()
    config = layer | {"draft_vocab_size": DRAFT_VOCAB, "eagle_aux_hidden_state_layer_ids": TAPS, "fc_norm": True}
    weights = eagle3_weights(layer, "midlayer.", **{f"fc_norm.{tap}.weight": [64] for tap in range(3)})
    return eagle3_pair("eagle3-fc-norm", config, layer, weights, ["fc_norm"])


@cache
def draft_model():
    """Of another family than its target, and with fewer ids."""
    config = tiny.CONFIGS["qwen3"] | {"vocab_size": VOCAB - 11}
    weights = {name: value[:-11] if len(value) == VOCAB else value for name, value in tiny.tensors("qwen3").items()}

    def logits(history, drafts):
        own = Reference(config, weights).logits(np.minimum([*history, *drafts], VOCAB - 12))[-1]
        return np.pad(own, (0, 11), constant_values=-np.inf)

    return Pair(tiny.checkpoint("gemma3"), tiny.write_folder(tiny.scratch() / "draft-model", config, weights), logits)


CYCLE = [3, 40, 17, 58, 21, 9, 33]


def right_by_design(path, folder):
    """A target whose layers add nothing, so that each id of `CYCLE` predicts the next; and a head that knows so."""
    one, successor = np.eye(64, dtype=np.float32), np.arange(64)
    successor[CYCLE] = np.roll(CYCLE, -1)
    step = one[successor].T

    def silenced(weights):
        silent = {name: 0 * value for name, value in weights.items() if "o_proj" in name or "down_proj" in name}
        return weights | silent | {name: np.ones_like(value) for name, value in weights.items() if "norm" in name}

    config = json.loads((mtp().target / "config.json").read_text()) | {"vocab_size": 64, "rms_norm_eps": 1e-9}
    merge = np.hstack([one, 0 * one] if path == "token" else [0 * one, step])
    own = {"model.embed_tokens.weight": one, "lm_head.weight": step, "model.layers.2.eh_proj.weight": merge}
    target = tiny.write_folder(folder / "target", config, silenced(load_file(mtp().target / "model.safetensors")) | own)
    if path != "eagle3":
        return target, "mtp"

    layer, kept = eagle3_layer(vocab_size=64, intermediate_size=64, rms_norm_eps=1e-9), np.sort(CYCLE)
    own = {
        "fc.weight": np.hstack([one, 0 * one, 0 * one]),
        "midlayer.mlp.gate_proj.weight": one,
        "midlayer.mlp.up_proj.weight": one,
        "midlayer.mlp.down_proj.weight": (step - one) / (64 / (1 + np.exp(-8))),  # over 8 silu(8)
        "lm_head.weight": step[kept],
        "d2t": kept - np.arange(len(kept)),
    }
    config = layer | {"draft_vocab_size": len(kept), "eagle_aux_hidden_state_layer_ids": TAPS}
    return target, tiny.write_folder(folder / "head", config, silenced(eagle3_weights(layer, "midlayer.")) | own)
