"""Qwen3-Next: Gated DeltaNet in three layers of four, gated attention in the rest, and Qwen2-MoE's experts."""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.config import ModelConfig, RecurrentConfig
from jaxinfer.models.families import llama, qwen2_moe
from jaxinfer.models.families.hybrid import recurrent_layers
from jaxinfer.models.families.llama import cut_rules, in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Qwen3NextForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(norm_topk_prob=True, num_experts_per_tok=10, intermediate_size=5632)
    return with_experts(read_dense(fields), fields)


def read_dense(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768)
    fields.choice("output_gate_type", ("silu", "swish"), "silu")  # of the delta rule's output: two names for one
    config, period = llama.read(fields, partial_rope=True), fields.size("full_attention_interval", 4)
    recurrent = RecurrentConfig(
        kind="delta",
        layers=recurrent_layers(fields, config.layers, (n for n in range(config.layers) if (n + 1) % period)),
        heads=fields.size("linear_num_value_heads", 32),
        key_heads=fields.size("linear_num_key_heads", 16),
        key_dim=fields.size("linear_key_head_dim", 128),
        value_dim=fields.size("linear_value_head_dim", 128),
        taps=fields.size("linear_conv_kernel_dim", 4),
        activation=fields.choice("hidden_act", ACTIVATIONS, "silu"),
    )
    has_mtp = fields.count(fields.spelling("mtp_num_hidden_layers", "num_nextn_predict_layers"), 1) > 0
    return replace(config, recurrent=recurrent, attention_gate=True, qk_norm="head", norm_offset=1.0, has_mtp=has_mtp)


def with_experts(config: ModelConfig, fields: Fields) -> ModelConfig:
    experts, shared = qwen2_moe.read_experts(fields, config.layers), fields.size("shared_expert_intermediate_size", 512)
    return replace(config, experts=replace(experts, shared_width=shared, shared_gate=True))


def rules(config: ModelConfig) -> Rules:
    """Each key head has its own run of the input projections' rows."""
    own = config.recurrent
    assert own
    heads = own.heads // own.key_heads
    qkvz = {"q": own.key_dim, "k": own.key_dim, "v": heads * own.value_dim, "z": heads * own.value_dim}
    gates = {"strength": heads, "step": heads}
    return [
        *cut_rules("recurrence.{}.weight", "linear_attn.in_proj_qkvz.weight", qkvz, own.key_heads),
        *cut_rules("recurrence.{}.weight", "linear_attn.in_proj_ba.weight", gates, own.key_heads),
        *shared_rules(config),
    ]


def shared_rules(config: ModelConfig) -> Rules:
    """All but those of the input projections."""
    own = config.recurrent
    assert own
    halves = dict.fromkeys(("q", "gate"), config.head_dim)
    text = [
        *cut_rules("recurrence.conv.{}.weight", "linear_attn.conv1d.weight", own.channels),
        in_layer("recurrence.log_rate", "linear_attn.A_log"),
        in_layer("recurrence.step_bias", "linear_attn.dt_bias"),
        in_layer("recurrence.norm.weight", "linear_attn.norm.weight"),
        in_layer("recurrence.out.weight", "linear_attn.out_proj.weight"),
        *cut_rules("attention.{}.{{kind}}", "self_attn.q_proj.{kind}", halves, config.heads),
        *qwen2_moe.rules(config),
    ]
    mtp_layer = [
        replace(
            rule,
            target=rule.target.replace("{layer}", str(config.layers)),
            source=rule.source.replace("model.layers.{layer}", "mtp.layers.0"),
        )
        for rule in text
        if isinstance(rule, Rule) and "{layer}" in rule.target
    ]
    return [
        *mtp_layer,
        Rule("mtp.embed_norm.weight", "mtp.pre_fc_norm_embedding.weight"),
        Rule("mtp.state_norm.weight", "mtp.pre_fc_norm_hidden.weight"),
        Rule("mtp.merge.weight", "mtp.fc.weight"),
        Rule("mtp.out_norm.weight", "mtp.norm.weight"),
        Drop("mtp.*"),  # only speculation reads it
        *text,
    ]
