"""Checkpoints that embed or classify: a family's decoder, without the head that predicts tokens."""

import re
from collections.abc import Mapping
from dataclasses import replace

from jaxinfer_convert.tensor import Source

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import FAMILIES
from jaxinfer.models.fields import Fields

_HEADLESS_CLASS = re.compile(r"(\w+?)(?:Text)?(Model|ForSequenceClassification)")


def as_generator(fields: Fields) -> Fields:
    """The config of the text generator that has the same decoder."""
    found = _headless_class(fields)
    return Fields({**fields.values, "architectures": [f"{found[1]}ForCausalLM"]}, fields.path) if found else fields


def with_own_head(config: ModelConfig, fields: Fields) -> ModelConfig:
    """`config` is that of `as_generator`."""
    if not (found := _headless_class(fields)):
        return config
    if fields.flag("use_bidirectional_attention") or not fields.flag("is_causal", True):
        raise fields.error("its attention is bidirectional, and only causal models are supported")
    if found[2] == "Model":
        return without_head(config)
    return replace(without_head(config), labels=len(fields.section("id2label").values) or fields.size("num_labels", 2))


def without_head(config: ModelConfig) -> ModelConfig:
    """Tying takes no memory, and leaves the engine's programs as they are. Requests for tokens are refused."""
    return replace(config, tied=True, generates=False)


def with_prefix(tensors: Mapping[str, Source]) -> dict[str, Source]:
    """A decoder that was saved by itself lacks the `model.` in front of its tensors' names."""
    if not any(name.startswith("embed_tokens.") for name in tensors):
        return dict(tensors)
    names = {name: name if name.startswith(("lm_head.", "score.")) else f"model.{name}" for name in tensors}
    return {names[name]: replace(tensor, name=names[name]) for name, tensor in tensors.items()}


def _headless_class(fields: Fields) -> re.Match[str] | None:
    classes = fields.values.get("architectures")
    found = _HEADLESS_CLASS.fullmatch(str(classes[0])) if type(classes) is list and classes else None
    known = found and any(f"{found[1]}ForCausalLM" in family.ARCHITECTURES for family in FAMILIES.values())
    return found if known else None
