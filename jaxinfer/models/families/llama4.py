"""Llama 4: layers with RoPE see only their own block of positions, and the others see all. Text only."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ExpertsConfig, ModelConfig, QueryGrowth
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import fused_experts, in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_layers_without_rope

ARCHITECTURES: tuple[str, ...] = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "attention_chunk_size": 8192,
}


def read(fields: Fields) -> ModelConfig:
    fields = fields.text_model().with_defaults(**_DEFAULTS)
    config = llama.read(fields)
    layers = frozenset(range(config.layers))
    without_rope = read_layers_without_rope(fields, config.layers)
    chunk, chunked = fields.count("attention_chunk_size"), layers - without_rope
    if "layer_types" in fields:
        chunked = fields.layers_of_kind("layer_types", "chunked_attention", "full_attention", config.layers)
    if chunk and chunked:
        config = replace(config, window=chunk, sliding_layers=chunked, chunked=True)
    if fields.values.get("attn_temperature_tuning", True):  # the first releases have a 4 here
        growth = QueryGrowth(fields.number("attn_scale", 0.1), fields.size("floor_scale", 8192))
        config = replace(config, query_growth=growth)
    step = fields.size("interleave_moe_layer_step", 1)
    sparse = fields.numbers("moe_layers", tuple(range(step - 1, config.layers, step)))
    experts = ExpertsConfig(
        count=fields.size("num_local_experts", 16),
        top_k=fields.size("num_experts_per_tok", 1),
        width=config.mlp_width,
        shared_width=config.mlp_width,
        dense_layers=layers.difference(sparse),
        scoring="sigmoid",
        renormalise=False,
        gates_scale_input=True,
    )
    return replace(
        config,
        rope_interleaved=True,
        layers_without_rope=without_rope,
        unit_qk=fields.flag("use_qk_norm", True),
        mlp_width=fields.size("intermediate_size_mlp", 16384),
        experts=experts,
    )


def rules(config: ModelConfig) -> Rules:
    fused = fused_experts("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj")
    text = [
        in_layer("mlp.router.weight", "feed_forward.router.weight"),
        in_layer("mlp.{x}.weight", "feed_forward.{x}_proj.weight"),
        in_layer("mlp.shared.{x}.weight", "feed_forward.shared_expert.{x}_proj.weight"),
        in_layer("mlp.experts.{x}.weight", "feed_forward.experts.{expert}.{x}_proj.weight"),  # in quantised files
        *(replace(rule, transpose=True) for rule in fused),
        *llama.rules(config),
    ]
    return llama.beside_towers(text, "vision_model", "multi_modal_projector") if config.family == "llama4" else text
