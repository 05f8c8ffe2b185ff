"""Llama, from which every other family starts."""

from collections.abc import Mapping
from dataclasses import replace

from jaxinfer_convert.rules import Drop, Part, Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS, Glu
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.rope import YarnScaling
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_rope, rope_notices

ARCHITECTURES: tuple[str, ...] = ("LlamaForCausalLM", "LLaMAForCausalLM")


def read(fields: Fields, partial_rope: bool = False) -> ModelConfig:
    hidden_size, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    head_dim = fields.size("head_dim", max(1, hidden_size // heads))
    rope = read_rope(fields, head_dim, partial_rope)
    max_positions = fields.size("max_position_embeddings", 2048)
    if isinstance(rope.scaling, YarnScaling):  # people add YaRN to a config by hand, and leave the length as it was
        max_positions = max(max_positions, int(rope.scaling.factor * rope.scaling.context))
    return ModelConfig(
        family="llama",
        vocab_size=fields.size("vocab_size"),
        max_positions=max_positions,
        layers=fields.size("num_hidden_layers"),
        hidden_size=hidden_size,
        tied=fields.flag("tie_word_embeddings"),
        heads=heads,
        kv_heads=fields.size("num_key_value_heads", heads),
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        rope=rope,
        qkv_bias=fields.flag("attention_bias"),
        out_bias=fields.flag("attention_bias"),
        mlp_width=fields.size("intermediate_size"),
        gate=Glu(fields.choice("hidden_act", ACTIVATIONS, "silu")),
        mlp_bias=fields.flag("mlp_bias"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        notices=rope_notices(fields, max_positions),
    )


def rules(config: ModelConfig) -> Rules:
    """These cover the names that most families share, so some are of tensors that Llama itself lacks."""
    tied: Rules = [Rule("embed.weight", "lm_head.weight"), Drop("lm_head.weight")]  # a file may have either, or both
    return [
        Rule("embed.weight", "model.embed_tokens.weight"),
        Rule("head.norm.weight", "model.norm.weight"),
        Rule("head.score", "score.weight"),
        *(tied if config.tied else [Rule("head.weight", "lm_head.weight")]),
        in_layer("attention_norm.weight", "input_layernorm.weight"),
        in_layer("attention.out.{kind}", "self_attn.o_proj.{kind}"),
        in_layer("attention.{x}_norm.weight", "self_attn.{x}_norm.weight"),
        in_layer("attention.{x}.{kind}", "self_attn.{x}_proj.{kind}"),
        in_layer("attention.{x}_scale", "self_attn.{x}_scale"),  # of an fp8 cache, from compressed-tensors
        in_layer("attention.{x}_scale", "self_attn.{x}_proj.{x}_scale"),  # from ModelOpt
        in_layer("attention.{x}_scale", "self_attn.kv_scale"),  # in older files
        in_layer("mlp_norm.weight", "post_attention_layernorm.weight"),
        in_layer("mlp.router.weight", "mlp.gate.weight"),
        in_layer("mlp.{x}.{kind}", "mlp.{x}_proj.{kind}"),
        in_layer("mlp.shared.{x}.{kind}", "mlp.shared_experts.{x}_proj.{kind}"),
        in_layer("mlp.experts.{x}.weight", "mlp.experts.{expert}.{x}_proj.weight"),
        *fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        Drop("*.rotary_emb.*"),
    ]


def in_layer(target: str, source: str) -> Rule:
    return Rule("layers.{layer}." + target, "model.layers.{layer}." + source)


def cut_rules(target: str, source: str, sizes: Mapping[str, int], repeats: int = 1) -> list[Rule]:
    """A layer's `source` has rows for each name in `sizes`, which takes the place of `{}` in `target`."""
    return [
        replace(in_layer(target.format(name), source), part=Part(tuple(sizes.values()), index, repeats))
        for index, name in enumerate(sizes)
    ]


def fused_experts(gate_up: str, down: str) -> list[Rule]:
    """For a checkpoint that has one tensor for all of a layer's experts, with the gate's rows first."""
    return [
        replace(in_layer("mlp.experts.gate.weight", gate_up), half="first"),
        replace(in_layer("mlp.experts.up.weight", gate_up), half="second"),
        in_layer("mlp.experts.down.weight", down),
    ]


def fused_mlp(width: int) -> Rules:
    """For a checkpoint that has one tensor for the gate and up projections, with the gate's rows first."""
    return cut_rules("mlp.{}.weight", "mlp.gate_up_proj.weight", {"gate": width, "up": width})


def beside_towers(text: Rules, *dropped: str) -> Rules:
    """For the decoder of a multimodal checkpoint, in either place that it may have. The `dropped` parts are not run."""
    return [
        *(replace(rule, source=f"language_model.{rule.source}") for rule in text),
        *(replace(rule, source=rule.source.replace("model.", "model.language_model.", 1)) for rule in text),
        *(Drop(f"*{part}.*") for part in dropped),
    ]
