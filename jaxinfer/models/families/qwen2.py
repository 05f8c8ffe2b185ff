"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window on the later layers."""

from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import with_window

ARCHITECTURES: tuple[str, ...] = ("Qwen2ForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096, max_position_embeddings=32768)
    config = replace(llama.read(fields), qkv_bias=True, out_bias=False)
    if not fields.flag("use_sliding_window"):
        return config
    return with_window(config, fields, range(fields.count("max_window_layers", 28), config.layers))
