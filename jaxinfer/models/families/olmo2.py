"""OLMo 2: norms on each branch's output and none on its input, and OLMoE's norms on queries and keys."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Olmo2ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    config = llama.read(fields.with_defaults(rms_norm_eps=1e-5))
    return replace(config, input_norms=False, output_norms=True, qk_norm="projection")


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("attention_output_norm.weight", "post_attention_layernorm.weight"),
        in_layer("mlp_output_norm.weight", "post_feedforward_layernorm.weight"),
        *llama.rules(config),
    ]
