"""DeepSeek-V3.2: V3, in which a token attends only to the `index_topk` tokens that an indexer ranks highest.

In a context no longer than that it attends to them all, so the indexer is left out and the context stops there.
"""

from dataclasses import replace

from jaxinfer_convert.rules import Drop, Rules

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import deepseek_v3
from jaxinfer.models.fields import Fields

ARCHITECTURES: tuple[str, ...] = ("DeepseekV32ForCausalLM",)


def read(fields: Fields) -> ModelConfig:
    config = deepseek_v3.read(fields.with_defaults(max_position_embeddings=163840))
    most = fields.size("index_topk", 2048)
    if most >= config.max_positions:
        return config
    notice = (
        f"This model's sparse attention is not implemented. It equals full attention for {most} tokens (index_topk), "
        f"so the context stops there and not at {config.max_positions}."
    )
    return replace(config, max_positions=most, notices=(*config.notices, notice))


def rules(config: ModelConfig) -> Rules:
    return [*deepseek_v3.rules(config), Drop("*.self_attn.indexer.*")]
