"""DeepSeek-V3 and R1: V2 with a sigmoid router, which a learnt bias balances."""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v2
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("DeepseekV3ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    defaults = {
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
    }
    config, experts = deepseek_v2.read_shared(fields.with_defaults(**defaults))
    fields.choice("scoring_func", ("sigmoid",), "sigmoid")
    experts = replace(
        experts,
        scoring="sigmoid",
        selection_bias=True,
        groups=fields.size("n_group", 8),
        top_groups=fields.size("topk_group", 4),
        group_top_k=2,
        renormalise=fields.flag("norm_topk_prob", True),
        renormalise_eps=1e-20,
    )
    return replace(config, experts=experts)


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("mlp.router.selection_bias", "mlp.gate.e_score_correction_bias"),
        Drop(f"model.layers.{config.layers}.*"),  # the head for multi-token prediction
        *deepseek_v2.rules(config),
    ]
