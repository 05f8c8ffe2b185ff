"""DeepSeek-V3, R1 and Kimi K2: V2 with a sigmoid router, which a learnt bias balances."""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v2
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("DeepseekV3ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    return with_experts(deepseek_v2.read_attention(fields), fields)


def with_experts(config: ModelConfig, fields: Fields) -> ModelConfig:
    """V3's experts and its MTP head, which GLM has too."""
    fields = fields.with_defaults(
        first_k_dense_replace=3, n_shared_experts=1, num_experts_per_tok=8, routed_scaling_factor=2.5
    )
    fields.choice("scoring_func", ("sigmoid",), "sigmoid")
    experts = replace(
        deepseek_v2.read_experts(fields, config.layers),
        scoring="sigmoid",
        selection_bias=True,
        groups=fields.size("n_group", 8),
        top_groups=fields.size("topk_group", 4),
        group_top_k=2,
        renormalise=fields.flag("norm_topk_prob", True),
        renormalise_eps=1e-20,
    )
    mtp_layers = fields.count(fields.spelling("num_nextn_predict_layers", "num_mtp_layers"), 1)
    return replace(config, experts=experts, has_mtp=mtp_layers > 0)


def rules(config: ModelConfig) -> Rules:
    return [*expert_rules(config), *deepseek_v2.rules(config)]


def expert_rules(config: ModelConfig) -> Rules:
    """For what `with_experts` adds."""
    mtp = f"model.layers.{config.layers}"
    return [
        in_layer("mlp.router.selection_bias", "mlp.gate.e_score_correction_bias"),
        Rule("mtp.embed_norm.weight", f"{mtp}.enorm.weight"),
        Rule("mtp.state_norm.weight", f"{mtp}.hnorm.weight"),
        Rule("mtp.merge.weight", f"{mtp}.eh_proj.weight"),
        Rule("mtp.out_norm.weight", f"{mtp}.shared_head.norm.weight"),
        Drop(f"{mtp}.*"),  # only speculation reads it
    ]
