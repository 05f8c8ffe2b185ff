"""The families of checkpoints. Each is a module of differences from Llama."""

from typing import Protocol

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import (
    deepseek_v2,
    deepseek_v3,
    gemma3,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    mistral,
    mixtral,
    olmoe,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
    xverse,
    yi_vl,
)
from jaxinfer.models.fields import Fields


class Family(Protocol):
    ARCHITECTURES: tuple[str, ...]  # the classes that its config.json may name

    def read(self, fields: Fields) -> ModelConfig:
        """How its config.json reads."""

    def rules(self, config: ModelConfig) -> Rules:
        """How its tensors are named."""


FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoe": granitemoe,
    "llama": llama,
    "llava": yi_vl,
    "mistral": mistral,
    "mixtral": mixtral,
    "olmoe": olmoe,
    "qwen2": qwen2,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "xverse": xverse,
}
"""By `model_type`."""


def family_of(fields: Fields) -> str:
    """The key in `FAMILIES`. The class's name decides, since a classifier has the same `model_type` as a generator."""
    model_type, classes = fields.values.get("model_type"), fields.values.get("architectures")
    if type(classes) is list and classes:
        named = f"the architecture {classes[0]!r}"
        found = [name for name, family in FAMILIES.items() if classes[0] in family.ARCHITECTURES]
    else:
        named = f"the architecture with model_type {model_type!r}"
        found = [name for name in FAMILIES if name == model_type]
    if not found:
        raise fields.error(f"{named} is not supported; use a text generator of the type {', '.join(FAMILIES)}")
    return next((name for name in found if name == model_type), found[0])
