"""Kimi K2.5: Kimi K2, which is DeepSeek-V3, beside a vision tower. Text only."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v3, llama
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")


def read(fields: Fields) -> ModelConfig:
    return deepseek_v3.read(fields.text_model().with_defaults(num_nextn_predict_layers=0))


def rules(config: ModelConfig) -> Rules:
    text = deepseek_v3.rules(config)
    resaved = [replace(rule, source=rule.source.replace(".layers.", ".blocks.")) for rule in text]  # by transformers
    return llama.beside_towers([*text, *resaved], "vision_tower", "mm_projector")
