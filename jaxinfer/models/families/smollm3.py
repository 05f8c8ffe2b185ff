"""SmolLM3: every fourth layer has no RoPE."""

from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_layers_without_rope, with_window

ARCHITECTURES: tuple[str, ...] = ("SmolLM3ForCausalLM",)

rules = llama.rules


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(
        rope_theta=2e6, tie_word_embeddings=True, num_key_value_heads=4, max_position_embeddings=32768
    )
    config = llama.read(fields)
    config = replace(config, layers_without_rope=read_layers_without_rope(fields, config.layers))
    return with_window(config, fields, config.layers_without_rope if fields.flag("use_sliding_window") else ())
