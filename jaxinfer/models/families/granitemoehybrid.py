"""Granite 4: Mamba-2 in most layers, and a shared MLP, with or without GraniteMoe's experts beside it."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.activation import ACTIVATIONS
from jaxinfer.layers.config import ExpertsConfig, ModelConfig, RecurrentConfig
from jaxinfer.models.families import granite, granitemoe
from jaxinfer.models.families.hybrid import mamba_rules, recurrent_layers, step_limits
from jaxinfer.models.families.llama import cut_rules, in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("GraniteMoeHybridForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    config, shared = granite.read(fields), fields.size("shared_intermediate_size", 1024)
    if count := fields.count("num_local_experts", 8):
        top_k = fields.size("num_experts_per_tok", 2)
        experts = ExpertsConfig(count=count, top_k=top_k, width=config.mlp_width, shared_width=shared)
        config = replace(config, experts=experts)
    if fields.choice("position_embedding_type", ("rope", "nope"), "nope") == "nope":
        config = replace(config, layers_without_rope=frozenset(range(config.layers)))
    layers = recurrent_layers(fields, config.layers, range(config.layers))
    return replace(config, mlp_width=shared, recurrent=_read_mamba(fields, config, layers) if layers else None)


def _read_mamba(fields: Fields, config: ModelConfig, layers: frozenset[int]) -> RecurrentConfig:
    heads = fields.size("mamba_n_heads", 128)
    derived = max(1, fields.size("mamba_expand", 2) * config.hidden_size // heads)
    return RecurrentConfig(
        kind="mamba",
        layers=layers,
        heads=heads,
        key_heads=fields.size("mamba_n_groups", 1),
        key_dim=fields.size("mamba_d_state", 256),
        value_dim=derived if fields.values.get("mamba_d_head") == "auto" else fields.size("mamba_d_head", derived),
        taps=fields.size("mamba_d_conv", 4),
        activation=fields.choice("hidden_act", ACTIVATIONS, "silu"),
        bias=fields.flag("mamba_proj_bias"),
        conv_bias=fields.flag("mamba_conv_bias", True),
        step_limits=step_limits(fields),
    )


def rules(config: ModelConfig) -> Rules:
    mlp, halves = "mlp.shared" if config.experts else "mlp", dict.fromkeys(("gate", "up"), config.mlp_width)
    return [
        *(mamba_rules(config.recurrent, "mamba") if config.recurrent else []),
        *cut_rules(mlp + ".{}.weight", "shared_mlp.input_linear.weight", halves),
        in_layer(mlp + ".down.weight", "shared_mlp.output_linear.weight"),
        *granitemoe.rules(config),
    ]
