"""Gemma 3: four norms a layer, and mostly sliding layers with a RoPE of their own. SigLIP reads its images."""

import math
from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS, Glu
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.framing import BILINEAR, Stretch
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_rope, with_window
from jaxinfer.models.towers import clip, preprocessor

ARCHITECTURES: tuple[str, ...] = (
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
)

# The multimodal checkpoints leave out every value that equals transformers' default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def read(fields: Fields) -> ModelConfig:
    untied = not fields.flag("tie_word_embeddings", True)  # either level may say so
    vision = _read_vision(fields) if "vision_config" in fields else None
    fields = fields.text_model().with_defaults(**_DEFAULTS)
    if fields.flag("use_bidirectional_attention"):
        raise fields.error("use_bidirectional_attention is true, so this is an encoder and cannot generate text")
    if "attn_logit_softcapping" in fields:
        raise fields.error("attn_logit_softcapping is set, which is not supported")
    ropes = fields.section("rope_parameters")
    config = llama.read(Fields({**fields.values, "rope_parameters": ropes.values.get("full_attention")}, fields.path))
    local = {"rope_theta": fields.number("rope_local_base_freq", 1e4), **ropes.section("sliding_attention").values}
    config = replace(
        config,
        sliding_rope=read_rope(Fields({"rope_parameters": local}, fields.path), config.head_dim),
        attention_scale=fields.number("query_pre_attn_scalar", 256) ** -0.5,
        tied=config.tied and not untied,
        qk_norm="head",
        gate=Glu(fields.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")),
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=fields.number("final_logit_softcapping", 0.0) or None,
        vision=vision,
    )
    period = fields.size(fields.spelling("sliding_window_pattern", "_sliding_window_pattern"), 6)
    return with_window(config, fields, (index for index in range(config.layers) if (index + 1) % period))


def _read_vision(fields: Fields) -> VisionConfig:
    defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
    tower, pixels = fields.section("vision_config").with_defaults(**defaults), preprocessor.read(fields)
    if pixels.flag("do_pan_and_scan"):
        raise pixels.error("do_pan_and_scan is true, which is not supported")
    side, tokens = tower.size("image_size", 224), fields.size("mm_tokens_per_image", 256)
    if any(pixels.section("size").size(key, side) != side for key in ("height", "width")):
        raise pixels.error(f"size must be {side} by {side}, as the tower's image_size is")
    merge = side // tower.size("patch_size", 16) // math.isqrt(tokens)
    framing = Stretch(side, preprocessor.resample(pixels, BILINEAR))
    vision = clip.read(tower, framing, *preprocessor.statistics(pixels), projector="pooling", merge=max(1, merge))
    if vision.most_tokens != tokens:
        raise fields.error(f"mm_tokens_per_image is {tokens}, to which the tower's patches cannot be pooled")
    placeholder = fields.count(fields.spelling("image_token_index", "image_token_id"), 262144)
    return replace(vision, marker="<start_of_image>", placeholder=placeholder, bidirectional=True)


def rules(config: ModelConfig) -> Rules:
    text = [
        in_layer("attention_output_norm.weight", "post_attention_layernorm.weight"),
        in_layer("mlp_norm.weight", "pre_feedforward_layernorm.weight"),
        in_layer("mlp_output_norm.weight", "post_feedforward_layernorm.weight"),
        *(rule for rule in llama.rules(config) if "post_attention" not in rule.source),
    ]
    if config.family != "gemma3" and not config.vision:
        return text
    return [
        *llama.beside_towers(text),
        *clip.rules("vision_tower.", "model.vision_tower."),
        *(rule for root in ("", "model.") for rule in _projector_rules(f"{root}multi_modal_projector.")),
        Drop("*vision_tower.*"),  # SigLIP's pooling head; or all of it, if config.json describes no tower
        Drop("*multi_modal_projector.*"),
    ]


def _projector_rules(home: str) -> Rules:
    return [
        Rule("vision.projector.pooled_norm.weight", home + "mm_soft_emb_norm.weight"),
        Rule("vision.projector.out.weight", home + "mm_input_projection_weight", transpose=True),
    ]
