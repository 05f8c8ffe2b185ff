"""gpt-oss: attention sinks, a window on every other layer, and clamped experts with biases."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.activation import ClampedGlu
from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import with_window

ARCHITECTURES: tuple[str, ...] = ("GptOssForCausalLM",)

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(
        head_dim=64, attention_bias=True, sliding_window=128, rope_theta=150000, rms_norm_eps=1e-5
    )
    if "rope_scaling" not in fields and "rope_parameters" not in fields:
        fields = Fields({**fields.values, "rope_parameters": _YARN}, fields.path)
    config = llama.read(fields)
    count = fields.size(fields.spelling("num_local_experts", "num_experts"))
    experts = ExpertsConfig(count=count, top_k=fields.size("num_experts_per_tok", 4), width=config.mlp_width, bias=True)
    gate = ClampedGlu(fields.number("swiglu_limit", 7.0), fields.number("swiglu_alpha", 1.702))
    return with_window(replace(config, sinks=True, experts=experts, gate=gate), fields, range(0, config.layers, 2))


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("attention.sinks", "self_attn.sinks"),
        in_layer("mlp.router.{kind}", "mlp.router.{kind}"),
        replace(in_layer("mlp.experts.gate.weight", "mlp.experts.gate_up_proj"), transpose=True, half="even"),
        replace(in_layer("mlp.experts.up.weight", "mlp.experts.gate_up_proj"), transpose=True, half="odd"),
        replace(in_layer("mlp.experts.down.weight", "mlp.experts.down_proj"), transpose=True),
        replace(in_layer("mlp.experts.gate.bias", "mlp.experts.gate_up_proj_bias"), half="even"),
        replace(in_layer("mlp.experts.up.bias", "mlp.experts.gate_up_proj_bias"), half="odd"),
        in_layer("mlp.experts.down.bias", "mlp.experts.down_proj_bias"),
        *llama.rules(config),
    ]
