"""Gemma 4: Gemma 3's four norms a layer, with wider heads in the layers that see everything. Text only.

The small models have an embedding for each layer, and their last layers attend to the cache of earlier ones.
26B-A4B has experts beside its MLP.
"""

import math
from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS, Glu
from jaxinfer.layers.config import ExpertsConfig, HeadSizes, ModelConfig
from jaxinfer.layers.rope import Rope
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import fused_experts, in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_rope, with_window

ARCHITECTURES: tuple[str, ...] = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS = {
    "vocab_size": 262144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}


def read(fields: Fields) -> ModelConfig:
    tied = fields.flag("tie_word_embeddings", fields.text_model().flag("tie_word_embeddings", True))
    fields = fields.text_model().with_defaults(**_DEFAULTS)
    fields.choice("use_bidirectional_attention", ("vision",), "vision")  # which leaves text causal
    config = llama.read(fields.with_values(rope_parameters=None, rope_scaling=None))
    config = with_window(config, fields, (index for index in range(config.layers) if (index + 1) % 6))
    config = replace(
        config,
        tied=tied,
        sliding_layers=config.sliding_layers - {config.layers - 1},
        attention_scale=1.0,
        qk_norm="head",
        unit_values=True,
        values_from_keys=fields.flag("attention_k_eq_v"),
        gate=Glu(fields.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")),
        output_norms=True,
        layer_input_size=fields.count("hidden_size_per_layer_input"),
        layer_scales=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=fields.number("final_logit_softcapping", 0.0) or None,
    )
    if config.layer_input_size and fields.size("vocab_size_per_layer_input", 262144) != config.vocab_size:
        raise fields.error("vocab_size_per_layer_input differs from vocab_size, which is not supported")
    if fields.flag("enable_moe_block"):
        count, top_k, width = map(fields.size, ("num_experts", "top_k_experts", "moe_intermediate_size"))
        config = replace(config, experts=ExpertsConfig(count=count, top_k=top_k, width=width, side_by_side=True))
    return _with_shared_cache(_with_heads(config, fields), fields)


def _with_heads(config: ModelConfig, fields: Fields) -> ModelConfig:
    sliding = HeadSizes(config.kv_heads, config.head_dim)
    if "per_layer_config" in fields:
        full = _listed_full_heads(config, fields.section("per_layer_config"))
    else:
        count = fields.size("num_global_key_value_heads", config.kv_heads)
        full = HeadSizes(count if config.values_from_keys else config.kv_heads, fields.size("global_head_dim", 512))
    if full.head_dim % sliding.head_dim:
        raise fields.error(f"the full layers' heads of {full.head_dim} are no multiple of head_dim, {sliding.head_dim}")
    ropes = fields.section("rope_parameters") if "rope_parameters" in fields else Fields(_ROPES, fields.path)
    return replace(
        config,
        kv_heads=full.kv_heads,
        head_dim=full.head_dim,
        rope=_read_rope(ropes.section("full_attention"), full.head_dim),
        sliding_heads=sliding,
        sliding_rope=_read_rope(ropes.section("sliding_attention"), sliding.head_dim),
    )


def _listed_full_heads(config: ModelConfig, listed: Fields) -> HeadSizes:
    """transformers saves what differs in each layer, under the layer's number."""
    usual = HeadSizes(config.kv_heads, config.head_dim)
    sizes = dict.fromkeys(range(config.layers), usual)
    for key in listed.values:
        own = listed.section(key)
        if not key.isdecimal() or set(own.values) - {"head_dim", "num_key_value_heads"}:
            raise listed.error(f"per_layer_config has {own.values} for {key!r}; only a layer's head sizes may be there")
        sizes[int(key)] = HeadSizes(
            own.size("num_key_value_heads", usual.kv_heads), own.size("head_dim", usual.head_dim)
        )
    full = sizes[config.layers - 1]
    if any(size != (usual if index in config.sliding_layers else full) for index, size in sizes.items()):
        raise listed.error("per_layer_config must give all full layers the same heads, and leave the sliding ones be")
    return full


def _read_rope(rope: Fields, head_dim: int) -> Rope:
    """`proportional` pairs the entries of the whole head, and turns only the fastest pairs."""
    theta = rope.number("rope_theta")
    if rope.values.get("rope_type") != "proportional":
        return read_rope(Fields({"rope_parameters": rope.values}, rope.path), head_dim)
    turning, factor = rope.number("partial_rotary_factor", 1.0) * head_dim // 2, rope.number("factor", 1.0)
    return Rope(
        head_dim, theta, divisors=tuple(factor if pair < turning else math.inf for pair in range(head_dim // 2))
    )


def _with_shared_cache(config: ModelConfig, fields: Fields) -> ModelConfig:
    if not (sharing := fields.count("num_kv_shared_layers")):
        return config
    first, slides = max(0, config.layers - sharing), [index in config.sliding_layers for index in range(config.layers)]
    if set(slides[:first]) != set(slides):
        raise fields.error(f"num_kv_shared_layers is {sharing}, which leaves some kind of layer with no cache to share")
    width = 2 * config.mlp_width if fields.flag("use_double_wide_mlp") else None
    return replace(config, first_sharing_layer=first, sharing_mlp_width=width)


def rules(config: ModelConfig) -> Rules:
    sharing = range(config.first_sharing_layer or config.layers, config.layers)
    text = [
        Rule("embed.per_layer.weight", "model.embed_tokens_per_layer.weight"),
        Rule("embed.per_layer.projection.weight", "model.per_layer_model_projection.weight"),
        Rule("embed.per_layer.norm.weight", "model.per_layer_projection_norm.weight"),
        in_layer("attention_output_norm.weight", "post_attention_layernorm.weight"),
        in_layer("mlp_norm.weight", "pre_feedforward_layernorm.weight"),
        in_layer("mlp_output_norm.weight", "post_feedforward_layernorm.weight"),
        in_layer("input_mlp.gate.weight", "per_layer_input_gate.weight"),
        in_layer("input_mlp.down.weight", "per_layer_projection.weight"),
        in_layer("input_mlp.norm.weight", "post_per_layer_input_norm.weight"),
        in_layer("scale", "layer_scalar"),
        in_layer("mlp.router.weight", "router.proj.weight"),
        in_layer("mlp.router.input_scale", "router.scale"),
        in_layer("mlp.router.gate_scale", "router.per_expert_scale"),
        in_layer("mlp.shared.{x}.weight", "mlp.{x}_proj.weight"),
        in_layer("mlp.shared_norm.weight", "pre_feedforward_layernorm.weight"),
        in_layer("mlp.shared_output_norm.weight", "post_feedforward_layernorm_1.weight"),
        in_layer("mlp.experts_norm.weight", "pre_feedforward_layernorm_2.weight"),
        in_layer("mlp.experts_output_norm.weight", "post_feedforward_layernorm_2.weight"),
        in_layer("mlp.experts.{x}.weight", "experts.{expert}.{x}_proj.weight"),  # in quantised files
        *fused_experts("experts.gate_up_proj", "experts.down_proj"),
        *(rule for rule in llama.rules(config) if "post_attention" not in rule.source),
        *(Drop(f"model.layers.{index}.self_attn.[kv]_*") for index in sharing),  # published, but never used
    ]
    if config.family.endswith("_text"):
        return text
    return llama.beside_towers(text, "vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
