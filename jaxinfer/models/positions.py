"""How config.json describes RoPE and sliding windows, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Iterable
from dataclasses import replace

from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from jaxinfer.models.fields import Fields


def rope_fields(fields: Fields) -> Fields:
    """Gather RoPE's settings in one place, as transformers 5 does. A `rope_scaling` added by hand wins."""
    shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
    values = {key: fields.values[key] for key in shared if key in fields}
    for section in (fields.section("rope_parameters"), fields.section("rope_scaling")):
        values |= section.values
        if "type" in section and "rope_type" not in section:
            values["rope_type"] = section.values["type"]
    return Fields(values, fields.path)


def read_rope(fields: Fields, head_dim: int, partial: bool = False) -> Rope:
    """`partial` is for the families whose RoPE may cover only the start of a head."""
    rope = rope_fields(fields)
    share = rope.number("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        raise rope.error("partial_rotary_factor is not supported in this family, whose RoPE covers the whole head")
    dim = int(head_dim * share)
    if share != 1 and (dim % 2 or not 0 < dim <= head_dim):
        raise rope.error(f"partial_rotary_factor is {share}, which is no whole number of pairs in heads of {head_dim}")
    theta = rope.number("rope_theta", 10000.0)
    kind = rope.choice("rope_type", ("default", "dynamic", "linear", "llama3", "yarn"), "default")
    if "alpha" in rope:
        raise rope.error("RoPE with an alpha is not supported")
    if kind in ("default", "dynamic"):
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


def rope_notices(fields: Fields, max_positions: int) -> tuple[str, ...]:
    """Past the trained length, dynamic RoPE changes with every token, which would outdate the cached keys."""
    notice = f"Dynamic RoPE equals plain RoPE for the {max_positions} trained positions, so the context stops there."
    return (notice,) if rope_fields(fields).values.get("rope_type") == "dynamic" else ()


def yarn_gain(factor: float, strength: float) -> float:
    """A stretched context flattens attention, and YaRN sharpens it again by growing queries and keys this much."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def read_layers_without_rope(fields: Fields, layers: int) -> frozenset[int]:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""
    if fields.numbers("no_rope_layers"):
        return fields.layers_of_kind("no_rope_layers", 0, 1, layers)
    interval = fields.size("no_rope_layer_interval", 4)
    return frozenset(range(interval - 1, layers, interval))


def with_window(config: ModelConfig, fields: Fields, layers: Iterable[int]) -> ModelConfig:
    """Give `sliding_window` to `layers`, or to those that `layer_types` lists, if there is such a list."""
    if "layer_types" in fields:
        layers = fields.layers_of_kind("layer_types", "sliding_attention", "full_attention", config.layers)
    window, sliding = fields.count("sliding_window"), frozenset(layers)
    return replace(config, window=window, sliding_layers=sliding) if window and sliding else config
