"""Phi-3, 3.5, 4 and 4-mini: fused projections, and LongRoPE."""

import math
from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.rope import LongRope, Rope
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import rope_fields, with_window

ARCHITECTURES: tuple[str, ...] = ("Phi3ForCausalLM",)

_LONG_ROPE = ("longrope", "su", "yarn")  # here, all three mean the same


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    rope = rope_fields(fields)
    scaled = rope.choice("rope_type", ("default", *_LONG_ROPE), "default") in _LONG_ROPE
    unscaled = fields.with_values(rope_parameters={**rope.values, "rope_type": "default"}, rope_scaling=None)
    config = llama.read(unscaled, partial_rope=True)
    if scaled:
        context = (fields if "original_max_position_embeddings" in fields else rope).size(
            "original_max_position_embeddings", 4096
        )
        config = _with_long_rope(config, rope, context)
    if fields.count("sliding_window") >= config.max_positions:  # as in Phi-4-mini, where it could hide nothing
        return config
    return with_window(config, fields, range(config.layers))


def _with_long_rope(config: ModelConfig, rope: Fields, context: int) -> ModelConfig:
    stretch = max(1.0, rope.number("factor", config.max_positions / context))
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, max(context, 2))))

    def slowed(key: str) -> Rope:
        divisors, pairs = rope.numbers(key), config.rope.dim // 2
        if len(divisors) != pairs or min(divisors) <= 0:
            raise rope.error(f"{key} must list {pairs} positive numbers, one for each pair that RoPE turns")
        return replace(config.rope, magnitude=magnitude, divisors=divisors)

    both = LongRope(context, slowed("short_factor"), slowed("long_factor"))
    if config.max_positions <= context:
        return replace(config, rope=both.short)
    notice = (
        f"This model has one RoPE for up to {context} tokens, which is its default context, and another for up to "
        f"{config.max_positions}. With a max_model_len above {context}, every request gets the second."
    )
    return replace(config, rope=both.short, long_rope=both, notices=(*config.notices, notice))


def rules(config: ModelConfig) -> Rules:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = llama.cut_rules("attention.{}.weight", "self_attn.qkv_proj.weight", {"q": queries, "k": keys, "v": keys})
    return [*qkv, *llama.fused_mlp(config.mlp_width), *llama.rules(config)]
