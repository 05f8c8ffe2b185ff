"""OLMo 3: OLMo 2 with a window on three layers in four. A scaling of RoPE applies only to the others."""

from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import olmo2
from jaxinfer.models.fields import Fields
from jaxinfer.models.positions import read_rope, with_window

ARCHITECTURES: tuple[str, ...] = ("Olmo3ForCausalLM",)

rules = olmo2.rules


def read(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rope_theta=5e5, sliding_window=4096)
    ropes = fields.section("rope_parameters")
    if "full_attention" in ropes or "sliding_attention" in ropes:
        fields = fields.with_values(rope_parameters=ropes.values.get("full_attention"))
    config = olmo2.read(fields)
    local = {"rope_theta": config.rope.theta, **ropes.section("sliding_attention").values}
    config = replace(config, sliding_rope=read_rope(Fields({"rope_parameters": local}, fields.path), config.head_dim))
    return with_window(config, fields, (index for index in range(config.layers) if (index + 1) % 4))
