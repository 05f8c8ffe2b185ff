"""GraniteMoe: Granite with experts."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import granite, llama
from jaxinfer.models.families.llama import fused_experts, in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("GraniteMoeForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    config = granite.read(fields)
    count, top_k = fields.size("num_local_experts"), fields.size("num_experts_per_tok", 2)
    return replace(config, experts=ExpertsConfig(count=count, top_k=top_k, width=config.mlp_width))


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("mlp.router.weight", "block_sparse_moe.router.layer.weight"),
        in_layer("mlp.router.weight", "block_sparse_moe.router.weight"),
        *fused_experts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        *fused_experts("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        *llama.rules(config),
    ]
