"""Qwen3-MoE: the head norms of Qwen3 and the routed experts of Qwen2-MoE."""

from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama, qwen2_moe
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import with_window

ARCHITECTURES: tuple[str, ...] = ("Qwen3MoeForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096, max_position_embeddings=32768, num_experts_per_tok=8)
    config = llama.read(fields)
    config = replace(config, qk_norm="head", experts=qwen2_moe.read_experts(fields, config.layers))
    return with_window(config, fields, range(config.layers)) if fields.flag("use_sliding_window") else config
