"""How config.json describes RoPE and sliding windows, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Iterable
from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from jaxinfer.models.fields import Fields

_LAYER_TYPES = ("full_attention", "sliding_attention")


def rope_fields(fields: Fields) -> Fields:
    """Gather RoPE's settings in one place, as transformers 5 does. A `rope_scaling` added by hand wins."""
    shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
    values = {key: fields.values[key] for key in shared if key in fields}
    for section in (fields.section("rope_parameters"), fields.section("rope_scaling")):
        values |= section.values
        if "type" in section and "rope_type" not in section:
            values["rope_type"] = section.values["type"]
    return Fields(values, fields.path)


def read_rope(fields: Fields, dim: int) -> Rope:
    rope = rope_fields(fields)
    if rope.number("partial_rotary_factor", 1.0) != 1:
        raise rope.error("partial_rotary_factor is not supported; RoPE must cover the whole head")
    theta = rope.number("rope_theta", 10000.0)
    kind = rope.choice("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    if kind == "default":
        return Rope(dim, theta)
    if kind == "linear":
        return Rope(dim, theta, LinearScaling(rope.number("factor")))
    context = rope.size(rope.spelling("original_max_position_embeddings", "max_position_embeddings"))
    if kind == "llama3":
        turns = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return Rope(dim, theta, Llama3Scaling(rope.number("factor"), context, *turns))
    factor = rope.number("factor", rope.size("max_position_embeddings", context) / context)
    turns = rope.number("beta_slow", 1.0), rope.number("beta_fast", 32.0)
    some, every = rope.number("mscale", 0.0), rope.number("mscale_all_dim", 0.0)
    magnitude = yarn_gain(factor, some) / yarn_gain(factor, every) if some and every else yarn_gain(factor, 1.0)
    scaling = YarnScaling(factor, context, *turns, rope.flag("truncate", True))
    return Rope(dim, theta, scaling, rope.number("attention_factor", magnitude))


def yarn_gain(factor: float, strength: float) -> float:
    """A stretched context flattens attention, and YaRN sharpens it again by growing queries and keys this much."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def with_window(config: ModelConfig, fields: Fields, layers: Iterable[int]) -> ModelConfig:
    """Give `sliding_window` to `layers`, or to those that `layer_types` lists, if there is such a list."""
    if "layer_types" in fields:
        types = fields.values["layer_types"]
        if type(types) is not list or len(types) != config.layers or any(kind not in _LAYER_TYPES for kind in types):
            raise fields.error(f"layer_types must list {' or '.join(_LAYER_TYPES)} for each of {config.layers} layers")
        layers = (index for index, kind in enumerate(types) if kind == "sliding_attention")
    window, sliding = fields.count("sliding_window"), frozenset(layers)
    return replace(config, window=window, sliding_layers=sliding) if window and sliding else config
