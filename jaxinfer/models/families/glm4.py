"""GLM-4-0414 and GLM-Z1: GLM-4-9B with a norm on each branch's output too."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import glm
from jaxinfer.models.families.llama import in_layer
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Glm4ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    return replace(glm.read(fields), output_norms=True)


def rules(config: ModelConfig) -> Rules:
    return [
        in_layer("attention_output_norm.weight", "post_self_attn_layernorm.weight"),
        in_layer("mlp_output_norm.weight", "post_mlp_layernorm.weight"),
        *glm.rules(config),
    ]
