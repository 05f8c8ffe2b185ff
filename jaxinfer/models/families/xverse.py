"""XVERSE: Llama, with routed and shared experts in every layer if the config counts any."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = (
    "XverseForCausalLM",
    "XverseMoeForCausalLM",
)


def read(fields: Fields) -> ModelConfig:
    config = llama.read(fields)
    if not fields.count("num_experts"):
        return config
    experts = ExpertsConfig(
        count=fields.size("num_experts"),
        top_k=fields.size("moe_top_k"),
        width=config.mlp_width,
        shared_width=fields.count("num_shared_experts") * config.mlp_width,
        renormalise=fields.flag("norm_topk_prob", True),  # the published configs lack the key, and need the division
        renormalise_eps=1e-6,
    )
    return replace(config, experts=experts)


def rules(config: ModelConfig) -> Rules:
    return [in_layer("mlp.router.weight", "mlp.router.weight"), *llama.rules(config)]
