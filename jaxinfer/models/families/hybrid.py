"""What the families with recurrent layers share. It is no family itself."""

import math
from collections.abc import Iterable

from jaxinfer_convert.rules import Rule

from jaxinfer.layers.config import RecurrentConfig
from jaxinfer.models.families.llama import cut_rules, in_layer
from jaxinfer.models.fields import Fields

RECURRENT, ATTENTION = ("linear_attention", "mamba"), ("full_attention", "attention")  # as layer types are spelled


def recurrent_layers(fields: Fields, layers: int, default: Iterable[int]) -> frozenset[int]:
    key = fields.spelling("layer_types", "layers_block_type")
    if key not in fields:
        return frozenset(default)
    types = fields.texts(key)
    if len(types) != layers or not set(types) <= {*RECURRENT, *ATTENTION}:
        raise fields.error(f"{key} must list {RECURRENT[0]} or {ATTENTION[0]} for each of {layers} layers")
    return frozenset(index for index, kind in enumerate(types) if kind in RECURRENT)


def step_limits(fields: Fields) -> tuple[float, float]:
    """Of Mamba's time step. transformers 5 wraps an infinity in an object."""
    key = fields.spelling("mamba_dt_limit", "time_step_limit")
    if key not in fields:
        return 0.0, math.inf
    match fields.values[key]:
        case [int(low) | float(low), {"__float__": "Infinity"}] if 0 <= low < math.inf:
            return low, math.inf
        case [int(low) | float(low), int(high) | float(high)] if 0 <= low <= high:
            return low, high
    raise fields.error(f"{key} is {fields.values[key]!r}, but must be the least and the greatest time step")


def mamba_rules(own: RecurrentConfig, module: str) -> list[Rule]:
    channels = {name: own.channels[name] for name in ("v", "k", "q")}
    outputs = {"z": channels["v"], **channels, "step": own.heads}
    return [
        *cut_rules("recurrence.{}.{{kind}}", module + ".in_proj.{kind}", outputs),
        *cut_rules("recurrence.conv.{}.{{kind}}", module + ".conv1d.{kind}", channels),
        in_layer("recurrence.log_rate", module + ".A_log"),
        in_layer("recurrence.step_bias", module + ".dt_bias"),
        in_layer("recurrence.skip", module + ".D"),
        in_layer("recurrence.norm.weight", module + ".norm.weight"),
        in_layer("recurrence.out.{kind}", module + ".out_proj.{kind}"),
    ]
