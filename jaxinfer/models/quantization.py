"""The `quantize` option, as a change to a model's config."""

from dataclasses import replace
from typing import Any

from jaxinfer.errors import InvalidOption
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.quantizer import Quantizer


def with_quantizer(config: ModelConfig, kind: Any, skip: tuple[str, ...]) -> ModelConfig:
    """A decoder built from the result rounds its weights as it reads them."""
    if kind is None:
        return config
    quantizer = Quantizer(kind, skip, head="embed.weight" if config.tied else "head.weight")
    if config.quantizer not in (None, quantizer):
        raise InvalidOption(f"quantize={kind} needs float weights, but these are quantised already; leave it out")
    return replace(config, quantizer=quantizer)
