"""Qwen3-VL: Qwen3 or Qwen3-MoE with M-RoPE. The tower's deepstack adds to the first layers' outputs too."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama, qwen3, qwen3_moe
from jaxinfer.models.fields import Fields
from jaxinfer.models.towers import qwen

ARCHITECTURES: tuple[str, ...] = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")


def read(fields: Fields) -> ModelConfig:
    text = fields.section("text_config").with_defaults(rope_theta=5e5, max_position_embeddings=128000)
    if "moe_intermediate_size" in text:  # its router renormalises, whatever the file says
        config = qwen3_moe.read(text.with_values(norm_topk_prob=True).with_defaults(num_experts_per_tok=4))
    else:
        config = qwen3.read(text)
    vision = qwen.read_qwen3(fields, text, config, (24, 20, 20), deepstack=True) if "vision_config" in fields else None
    return replace(config, tied=fields.flag("tie_word_embeddings", config.tied), vision=vision)


def rules(config: ModelConfig) -> Rules:
    fused = llama.fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    published = [replace(rule, transpose=True) for rule in fused]  # the shape tells which
    text = [*llama.rules(config), *published]
    nested = (replace(rule, source=rule.source.replace("model.", "model.language_model.", 1)) for rule in text)
    return [*nested, *qwen.rules(config)]
