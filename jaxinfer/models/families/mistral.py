"""Mistral: a sliding window on every layer."""

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import with_window

ARCHITECTURES: tuple[str, ...] = ("MistralForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    config = llama.read(fields)
    return with_window(config, fields, range(config.layers))
