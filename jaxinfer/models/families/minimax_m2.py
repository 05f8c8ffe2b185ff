"""MiniMax-M2: Mixtral's experts behind a sigmoid router, OLMoE's norms, and RoPE on part of a head."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import llama, mixtral
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("MiniMaxM2ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(head_dim=128, num_key_value_heads=8, rope_theta=5e6, max_position_embeddings=196608)
    if "rotary_dim" in fields:
        fields = fields.with_defaults(partial_rotary_factor=fields.size("rotary_dim") / fields.size("head_dim"))
    fields.choice("scoring_func", ("sigmoid",), "sigmoid")
    fields.choice("qk_norm_type", ("per_layer",), "per_layer")
    if any(kind != 1 for kind in fields.numbers("attn_type_list")) or "sliding_window" in fields:
        raise fields.error("attn_type_list or sliding_window asks for more than full attention, which is not supported")
    config = llama.read(fields, partial_rope=True)
    experts = ExpertsConfig(
        count=fields.size(fields.spelling("num_local_experts", "num_experts")),
        top_k=fields.size("num_experts_per_tok", 8),
        width=config.mlp_width,
        scoring="sigmoid",
        selection_bias=fields.flag("use_routing_bias", True),
    )
    return replace(config, qk_norm="projection" if fields.flag("use_qk_norm", True) else None, experts=experts)


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("mlp.router.selection_bias", "block_sparse_moe.e_score_correction_bias"),
        in_layer("mlp.router.selection_bias", "mlp.e_score_correction_bias"),
        *mixtral.rules(config),
    ]
