"""Gemma 3: four norms a layer, and mostly sliding layers with a RoPE of their own. Text only."""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rules

from jaxinfer.layers.activation import ACTIVATIONS, Glu
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_rope, with_window

ARCHITECTURES: tuple[str, ...] = (
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
)

# The multimodal checkpoints leave out every value that equals transformers' default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def read(fields: Fields) -> ModelConfig:
    untied = not fields.flag("tie_word_embeddings", True)  # either level may say so
    fields = (fields.section("text_config") if "text_config" in fields else fields).with_defaults(**_DEFAULTS)
    if fields.flag("use_bidirectional_attention"):
        raise fields.error("use_bidirectional_attention is true, so this is an encoder and cannot generate text")
    if "attn_logit_softcapping" in fields:
        raise fields.error("attn_logit_softcapping is set, which is not supported")
    ropes = fields.section("rope_parameters")
    config = llama.read(Fields({**fields.values, "rope_parameters": ropes.values.get("full_attention")}, fields.path))
    local = {"rope_theta": fields.number("rope_local_base_freq", 1e4), **ropes.section("sliding_attention").values}
    config = replace(
        config,
        sliding_rope=read_rope(Fields({"rope_parameters": local}, fields.path), config.head_dim),
        attention_scale=fields.number("query_pre_attn_scalar", 256) ** -0.5,
        tied=config.tied and not untied,
        qk_norm="head",
        gate=Glu(fields.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")),
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=fields.number("final_logit_softcapping", 0.0) or None,
    )
    period = fields.size(fields.spelling("sliding_window_pattern", "_sliding_window_pattern"), 6)
    return with_window(config, fields, (index for index in range(config.layers) if (index + 1) % period))


def rules(config: ModelConfig) -> Rules:
    text = [
        in_layer("attention_output_norm.weight", "post_attention_layernorm.weight"),
        in_layer("mlp_norm.weight", "pre_feedforward_layernorm.weight"),
        in_layer("mlp_output_norm.weight", "post_feedforward_layernorm.weight"),
        *(rule for rule in llama.rules(config) if "post_attention" not in rule.source),
    ]
    if config.family != "gemma3":
        return text
    return [
        *(replace(rule, source=f"language_model.{rule.source}") for rule in text),
        *(replace(rule, source=rule.source.replace("model.", "model.language_model.", 1)) for rule in text),
        Drop("*vision_tower.*"),
        Drop("*multi_modal_projector.*"),
    ]
