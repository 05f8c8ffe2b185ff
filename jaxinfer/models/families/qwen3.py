"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama, qwen2
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Qwen3ForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    bias = fields.flag("attention_bias")
    return replace(qwen2.read(fields.with_defaults(head_dim=128)), qkv_bias=bias, out_bias=bias, qk_norm="head")
