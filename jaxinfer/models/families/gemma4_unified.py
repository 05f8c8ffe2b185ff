"""Gemma 4 Unified: Gemma 4's decoder with other defaults. Text only."""

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import gemma4
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")

rules = gemma4.rules


def read(fields: Fields) -> ModelConfig:
    text = fields.text_model().with_defaults(
        max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0
    )
    return gemma4.read(fields.with_values(text_config=text.values))
