"""DeepSeek-V2: latent attention, shared experts, and routed experts chosen within the best groups."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, LatentConfig, ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import rope_fields, yarn_gain

ARCHITECTURES: tuple[str, ...] = ("DeepseekV2ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    config = read_attention(fields)
    experts = read_experts(fields, config.layers)
    if fields.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy":
        experts = replace(experts, groups=fields.size("n_group"), top_groups=fields.size("topk_group"))
    if fields.flag("norm_topk_prob"):
        raise fields.error("norm_topk_prob is true, which is not supported for DeepSeek-V2")
    fields.choice("scoring_func", ("softmax",), "softmax")
    return replace(config, experts=experts)


def read_attention(fields: Fields) -> ModelConfig:
    """Everything but the experts."""
    rotary_dim = fields.size("qk_rope_head_dim", 64)
    config = llama.read(Fields({**fields.values, "head_dim": rotary_dim, "num_key_value_heads": 1}, fields.path))
    latent = LatentConfig(
        query_rank=fields.with_defaults(q_lora_rank=1536).count("q_lora_rank"),
        rank=fields.size("kv_lora_rank", 512),
        plain_dim=fields.size("qk_nope_head_dim", 128),
        value_dim=fields.size("v_head_dim", 128),
        interleaved=fields.flag("rope_interleave", True),
    )
    scale = (latent.plain_dim + rotary_dim) ** -0.5
    if config.rope.scaling:
        scale *= yarn_gain(config.rope.scaling.factor, rope_fields(fields).number("mscale_all_dim", 0.0)) ** 2
    return replace(config, latent=latent, attention_scale=scale)


def read_experts(fields: Fields, layers: int) -> ExpertsConfig:
    """What V2's and V3's have in common: everything but the router."""
    width = fields.size("moe_intermediate_size")
    first, step = fields.count("first_k_dense_replace"), fields.size("moe_layer_freq", 1)
    dense = frozenset(index for index in range(layers) if index < first or index % step)
    if "mlp_layer_types" in fields:
        dense = fields.layers_of_kind("mlp_layer_types", "dense", "sparse", layers)
    return ExpertsConfig(
        count=fields.size(fields.spelling("n_routed_experts", "num_local_experts", "num_experts")),
        top_k=fields.size("num_experts_per_tok"),
        width=width,
        dense_layers=dense,
        shared_width=fields.with_defaults(n_shared_experts=2).count("n_shared_experts") * width,
        renormalise=False,
        scale=fields.number("routed_scaling_factor", 1.0),
    )


def rules(config: ModelConfig) -> Rules:
    query = "q_b_proj" if config.latent and config.latent.query_rank else "q_proj"
    return [
        in_layer("attention.q.weight", f"self_attn.{query}.weight"),
        in_layer("attention.q_down.{kind}", "self_attn.q_a_proj.{kind}"),
        in_layer("attention.kv_down.{kind}", "self_attn.kv_a_proj_with_mqa.{kind}"),
        in_layer("attention.kv_up.weight", "self_attn.kv_b_proj.weight"),
        in_layer("attention.{x}_norm.weight", "self_attn.{x}_a_layernorm.weight"),
        *llama.rules(config),
    ]
