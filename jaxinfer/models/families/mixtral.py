"""Mixtral: Mistral with experts."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import llama, mistral
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("MixtralForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    config = mistral.read(fields.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5))
    count = fields.size(fields.spelling("num_local_experts", "num_experts"))
    experts = ExpertsConfig(count=count, top_k=fields.size("num_experts_per_tok", 2), width=config.mlp_width)
    return replace(config, experts=experts)


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("mlp.router.weight", "block_sparse_moe.gate.weight"),
        in_layer("mlp.experts.gate.weight", "block_sparse_moe.experts.{expert}.w1.weight"),
        in_layer("mlp.experts.up.weight", "block_sparse_moe.experts.{expert}.w3.weight"),
        in_layer("mlp.experts.down.weight", "block_sparse_moe.experts.{expert}.w2.weight"),
        *llama.rules(config),
    ]
