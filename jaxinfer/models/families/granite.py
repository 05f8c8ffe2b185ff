"""Granite: Llama with four multipliers."""

from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("GraniteForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    return replace(
        llama.read(fields),
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        attention_scale=fields.number("attention_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )
