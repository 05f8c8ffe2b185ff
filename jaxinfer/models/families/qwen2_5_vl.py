"""Qwen2.5-VL: Qwen2 with M-RoPE, behind a tower whose layers mostly attend within windows."""

from dataclasses import replace

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import llama, qwen2
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import rope_fields
from jaxinfer.models.towers import qwen

ARCHITECTURES: tuple[str, ...] = ("Qwen2_5_VLForConditionalGeneration",)


def read(fields: Fields) -> ModelConfig:
    text = fields.text_model().with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80)
    if (rope := rope_fields(text).values).get("rope_type") == "mrope":  # in older files, for one that is not scaled
        text = text.with_values(rope_scaling={**rope, "rope_type": "default"})
    config = qwen2.read(text)
    vision = qwen.read_qwen2_5(fields, text, config) if "vision_config" in fields else None
    return replace(config, tied=config.tied or fields.flag("tie_word_embeddings"), vision=vision)


def rules(config: ModelConfig) -> Rules:
    text = llama.rules(config)
    nested = (replace(rule, source=rule.source.replace("model.", "model.language_model.", 1)) for rule in text)
    return [*text, *nested, *qwen.rules(config)]
