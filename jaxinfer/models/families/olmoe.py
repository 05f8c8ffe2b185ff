"""OLMoE: experts, and norms over the whole query and key projections."""

from dataclasses import replace

from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("OlmoeForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    config = llama.read(fields.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096))
    experts = ExpertsConfig(
        count=fields.size(fields.spelling("num_experts", "num_local_experts")),
        top_k=fields.size("num_experts_per_tok", 8),
        width=config.mlp_width,
        renormalise=fields.flag("norm_topk_prob"),
    )
    return replace(config, qk_norm="projection", qkv_limit=fields.number("clip_qkv", 0.0) or None, experts=experts)
