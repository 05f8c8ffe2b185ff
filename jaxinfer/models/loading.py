"""From a folder to the config and the weights that a `Decoder` is built from."""

import os
from dataclasses import replace
from pathlib import Path

from jaxinfer_convert.checkpoint import find_weights, open_checkpoint
from jaxinfer_convert.files import MANIFEST
from jaxinfer_convert.quantized.rounding import ROUNDINGS
from jaxinfer_convert.quantized.scheme import Scheme
from jaxinfer_convert.rules import Weights

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import FAMILIES, family_of
from jaxinfer.models.fields import Fields
from jaxinfer.models.quantization import read_scheme, with_quantizer


def read_config(folder: str | os.PathLike[str]) -> ModelConfig:
    fields = Fields.read(Path(folder) / "config.json")
    family = family_of(fields)
    config = replace(FAMILIES[family].read(fields), family=family, scheme=read_scheme(fields))
    _check(config, fields)
    if (manifest := Path(folder) / MANIFEST).exists() and "quantize" in (rounded := Fields.read(manifest)):
        config = with_quantizer(config, rounded.choice("quantize", ROUNDINGS), rounded.texts("quantize_skip"))
    return config


def open_weights(folder: str | os.PathLike[str], config: ModelConfig) -> Weights:
    """Reads the files' headers, and no data."""
    folder = Path(folder)
    if (folder / MANIFEST).exists():
        from jaxinfer_convert.orbax_folder import open_converted  # only converted folders need TensorStore

        return Weights(open_converted(folder), [], str(folder))
    tensors = open_checkpoint(folder)
    if config.vision and find_weights(tower := folder / config.vision.folder):
        for name, tensor in open_checkpoint(tower).items():
            path = f"{config.vision.folder}/{name}"
            tensors[path] = replace(tensor, name=path)
    return Weights(tensors, FAMILIES[config.family].rules(config), str(folder), config.scheme)


def abstract_weights(config: ModelConfig) -> Weights:
    """Weights that have shapes and PyTorch paths but no files, for compiling a model without having it."""
    # Configs seldom list the tables and towers that stay float, so only the decoder's layers are taken as quantised.
    scheme = config.scheme and Scheme(((r"(?!(.*\.)?(language_)?model\.layers\.)", None), *config.scheme.forms))
    return Weights(None, FAMILIES[config.family].rules(config), config.family, scheme)


def _check(config: ModelConfig, fields: Fields) -> None:
    """Refuse sizes that contradict each other, which no tensor's shape would reveal."""
    if config.heads % config.kv_heads:
        raise fields.error(f"{config.kv_heads} key-value heads do not divide {config.heads} attention heads")
    if config.head_dim % 2 or not config.head_dim:
        raise fields.error(f"heads of size {config.head_dim} cannot be rotated in pairs")
    if experts := config.experts:
        group, rest = divmod(experts.count, experts.groups)
        if rest or experts.top_groups > experts.groups or experts.group_top_k > group:
            raise fields.error(f"{experts.top_groups} of {experts.groups} groups do not suit {experts.count} experts")
        if experts.top_k > group * experts.top_groups:
            raise fields.error(f"a token cannot choose {experts.top_k} of {group * experts.top_groups} experts")
