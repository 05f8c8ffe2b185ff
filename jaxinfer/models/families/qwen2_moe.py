"""Qwen2-MoE: experts, and a shared MLP behind a sigmoid gate."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import with_window

ARCHITECTURES: tuple[str, ...] = ("Qwen2MoeForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096, max_position_embeddings=32768, num_experts_per_tok=4)
    config = llama.read(fields)
    shared_width = fields.count("shared_expert_intermediate_size", 5632)
    experts = replace(read_experts(fields, config.layers), shared_width=shared_width, shared_gate=shared_width > 0)
    config = replace(config, qkv_bias=fields.flag("qkv_bias", True), out_bias=False, experts=experts)
    if not fields.flag("use_sliding_window"):
        return config
    return with_window(config, fields, range(0, min(config.layers, fields.count("max_window_layers", 28)), 2))


def read_experts(fields: Fields, layers: int) -> ExpertsConfig:
    step, listed = fields.size("decoder_sparse_step", 1), fields.numbers("mlp_only_layers")
    return ExpertsConfig(
        count=fields.size(fields.spelling("num_experts", "num_local_experts")),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("moe_intermediate_size"),
        dense_layers=frozenset(index for index in range(layers) if index in listed or (index + 1) % step),
        renormalise=fields.flag("norm_topk_prob"),
    )


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("mlp.shared.{x}.weight", "mlp.shared_expert.{x}_proj.weight"),
        in_layer("mlp.shared_gate.weight", "mlp.shared_expert_gate.weight"),
        *llama.rules(config),
    ]
