"""GLM-4-9B: RoPE that pairs neighbours in half of a head, and a fused MLP."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("GlmForCausalLM",)

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "rms_norm_eps": 1.5625e-7,
}


def read(fields: Fields) -> ModelConfig:
    config = llama.read(fields.with_defaults(**_DEFAULTS), partial_rope=True)
    return replace(config, rope_interleaved=True, out_bias=False)


def rules(config: ModelConfig) -> Rules:
    return [*llama.fused_mlp(config.mlp_width), *llama.rules(config)]
