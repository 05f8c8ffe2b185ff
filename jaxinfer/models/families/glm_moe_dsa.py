"""GLM-5: DeepSeek-V3.2 with other defaults, and the same limit on its context."""

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v32, glm4_moe_lite
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("GlmMoeDsaForCausalLM",)

rules = deepseek_v32.rules


def read(fields: Fields) -> ModelConfig:
    return deepseek_v32.read(fields.with_defaults(q_lora_rank=2048, **glm4_moe_lite.DEFAULTS))
