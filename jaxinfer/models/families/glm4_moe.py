"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts and MTP head, with ordinary attention and RoPE on half of a head."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v3, llama
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Glm4MoeForCausalLM",)

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_DEFAULTS)
    config = deepseek_v3.with_experts(llama.read(fields, partial_rope=True), fields)
    return replace(config, out_bias=False, qk_norm="head" if fields.flag("use_qk_norm") else None)


def rules(config: ModelConfig) -> Rules:
    return [*deepseek_v3.expert_rules(config), *llama.rules(config)]
