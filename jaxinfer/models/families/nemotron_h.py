"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, an ungated MLP, or experts."""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rule, Rules

from jaxinfer.layers.activation import ACTIVATIONS, Ungated
from jaxinfer.layers.config import ExpertsConfig, ModelConfig, RecurrentConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.hybrid import ATTENTION, RECURRENT, mamba_rules, step_limits
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("NemotronHForCausalLM",)

_LETTERS = {**dict.fromkeys(RECURRENT, "M"), **dict.fromkeys(ATTENTION, "*"), "mlp": "-", "moe": "E"}


def read(fields: Fields) -> ModelConfig:
    pattern = _read_pattern(fields)

    def layers(letters: str) -> frozenset[int]:
        return frozenset(index for index, letter in enumerate(pattern) if letter in letters)

    head_dim = fields.size(fields.spelling("head_dim", "attention_head_dim"), 128)
    unused = dict.fromkeys(("hidden_act", "partial_rotary_factor", "rope_parameters", "rope_scaling", "rope_theta"))
    as_llama = fields.with_values(**unused, num_hidden_layers=len(pattern), head_dim=head_dim)
    mamba = RecurrentConfig(
        kind="mamba",
        layers=layers("M"),
        heads=fields.size("mamba_num_heads", 128),
        key_heads=fields.size(fields.spelling("mamba_n_groups", "n_groups"), 8),
        key_dim=fields.size("ssm_state_size", 128),
        value_dim=fields.size("mamba_head_dim", 64),
        taps=fields.size(fields.spelling("mamba_d_conv", "conv_kernel"), 4),
        activation=fields.choice("mamba_hidden_act", ACTIVATIONS, "silu"),
        bias=fields.flag("use_bias"),
        conv_bias=fields.flag(fields.spelling("mamba_conv_bias", "use_conv_bias"), True),
        step_limits=step_limits(fields),
    )
    return replace(
        llama.read(as_llama.with_defaults(max_position_embeddings=4096, intermediate_size=21504)),
        recurrent=mamba,
        layers_without_rope=layers("*"),
        layers_without_mixer=layers("-E"),
        layers_without_mlp=layers("M*"),
        gate=Ungated(fields.choice("mlp_hidden_act", ACTIVATIONS, "relu2")),
        experts=replace(_read_experts(fields), dense_layers=layers("-")) if "E" in pattern else None,
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
    )


def _read_pattern(fields: Fields) -> str:
    key = fields.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    listed = key != "hybrid_override_pattern"
    pattern = "".join(_LETTERS.get(kind, "?") for kind in fields.texts(key)) if listed else str(fields.values[key])
    if not pattern or not set(pattern) <= set(_LETTERS.values()):
        raise fields.error(f"{key} must give each layer one of {', '.join(_LETTERS if listed else 'M*-E')}")
    return pattern


def _read_experts(fields: Fields) -> ExpertsConfig:
    if fields.flag("mlp_bias") and fields.count("moe_latent_size"):
        raise fields.error("mlp_bias is true, which is not supported together with moe_latent_size")
    return ExpertsConfig(
        count=fields.size("n_routed_experts", 8),
        top_k=fields.size("num_experts_per_tok", 2),
        width=fields.size("moe_intermediate_size", 7688),
        shared_width=fields.size("moe_shared_expert_intermediate_size", 7688),
        latent_size=fields.count("moe_latent_size"),
        scoring="sigmoid",
        selection_bias=True,
        groups=fields.size("n_group", 1),
        top_groups=fields.size("topk_group", 1),
        group_top_k=2,
        renormalise=fields.flag("norm_topk_prob", True),
        renormalise_eps=1e-20,
        scale=fields.number("routed_scaling_factor", 1.0),
    )


def rules(config: ModelConfig) -> Rules:
    """Whatever a layer holds is called its mixer."""
    assert config.recurrent
    own = [
        Rule("embed.weight", "model.embeddings.weight"),
        Rule("head.norm.weight", "model.norm_f.weight"),
        in_layer("{branch}_norm.weight", "norm.weight"),
        *mamba_rules(config.recurrent, "mixer"),
        in_layer("mlp.router.selection_bias", "mixer.gate.e_score_correction_bias"),
        in_layer("mlp.to_latent.weight", "mixer.fc1_latent_proj.weight"),
        in_layer("mlp.from_latent.weight", "mixer.fc2_latent_proj.weight"),
        in_layer("mlp.experts.{x}.weight", "mixer.experts.{expert}.{x}_proj.weight"),
        in_layer("mlp.experts.{x}.weight", "mixer.experts.{x}_proj"),
    ]
    shared = [
        replace(rule, source=rule.source.replace(".self_attn.", ".mixer.").replace(".mlp.", ".mixer."))
        for rule in llama.rules(config)
    ]
    published = [replace(rule, source=rule.source.replace("model.", "backbone.", 1)) for rule in (*own, *shared)]
    return [*published, *own, *shared, Drop("mtp.*")]
