"""The families of checkpoints. Each is a module of differences from Llama."""

from typing import Protocol

from jaxinfer_convert.rules import Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import (
    deepseek_v2,
    deepseek_v3,
    deepseek_v32,
    gemma3,
    gemma4,
    gemma4_unified,
    glm,
    glm4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    kimi_k25,
    llama,
    llama4,
    minimax_m2,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
    smolvlm,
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
    "deepseek_v32": deepseek_v32,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "gemma4_unified": gemma4_unified,
    "gemma4_unified_text": gemma4_unified,
    "glm": glm,
    "glm4": glm4,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "glm_moe_dsa": glm_moe_dsa,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoe": granitemoe,
    "granitemoehybrid": granitemoehybrid,
    "kimi_k2": deepseek_v3,
    "kimi_k25": kimi_k25,
    "idefics3": smolvlm,
    "llama": llama,
    "llama4": llama4,
    "llama4_text": llama4,
    "llava": yi_vl,
    "minimax_m2": minimax_m2,
    "mistral": mistral,
    "mixtral": mixtral,
    "nemotron_h": nemotron_h,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "olmoe": olmoe,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl,
    "smollm3": smollm3,
    "smolvlm": smolvlm,
    "xverse": xverse,
}
"""By `model_type`."""

WITH_TOWERS = (gemma3, qwen2_5_vl, qwen3_5, qwen3_vl, smolvlm)
"""The families that read a `vision_config`."""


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
