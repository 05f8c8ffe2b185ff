"""From a folder to the config and the weights that a `Decoder` is built from."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from jaxinfer_convert import ModelFiles
from jaxinfer_convert.checkpoint import Headers, find_weights, open_checkpoint
from jaxinfer_convert.files import MANIFEST, CheckpointError, read_manifest
from jaxinfer_convert.quantized.rounding import ROUNDINGS
from jaxinfer_convert.quantized.scheme import Form, Scheme
from jaxinfer_convert.rules import Weights

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models import adapted, headless, stored_head
from jaxinfer.models.families import FAMILIES, WITH_TOWERS, family_of
from jaxinfer.models.fields import Fields
from jaxinfer.models.quantization import read_scheme, with_quantizer

log = logging.getLogger(__name__)

Folder = str | os.PathLike[str]
"""A `ModelFiles` is one too, and brings along the files that it reads in place."""


def read_config(folder: Folder, own_head: bool | None = None) -> ModelConfig:
    """`own_head` is the answer of `has_own_head`, if that is known or does not matter. Then no tensor is read."""
    if base := adapted.base_folder(folder):
        return adapted.with_adapter(read_config(base, own_head), Path(folder))
    fields = Fields.read(Path(folder) / "config.json")
    family = family_of(headless.as_generator(fields))
    if lacks_tower := FAMILIES[family] in WITH_TOWERS and "vision_config" in fields and _lacks_tower(folder):
        fields = fields.with_values(vision_config=None)
    config = replace(FAMILIES[family].read(fields), family=family, scheme=read_scheme(fields), lacks_tower=lacks_tower)
    _check(config, fields)
    config = headless.with_own_head(config, fields)
    if not config.tied and (Path(folder) / "modules.json").exists() and not _has_head(folder, config):
        config = headless.without_head(config)  # sentence-transformers saves the decoder alone, under any class's name
    if config.tied and config.generates and (has_own_head(folder, config) if own_head is None else own_head):
        config = stored_head.untie(config)
    if (manifest := Path(folder) / MANIFEST).exists() and "quantize" in (rounded := Fields.read(manifest)):
        config = with_quantizer(config, rounded.choice("quantize", ROUNDINGS), rounded.texts("quantize_skip"))
    return config


def open_weights(folder: Folder, config: ModelConfig) -> Weights:
    """Reads the files' headers, and no data."""
    if (base := adapted.base_folder(folder)) and config.base:
        return adapted.merged(open_weights(base, config.base), config.base, Path(folder))
    in_place, folder = _headers(folder), Path(folder)
    if (folder / MANIFEST).exists():
        from jaxinfer_convert.orbax_folder import open_converted  # only converted folders need TensorStore

        return Weights(open_converted(folder), [], str(folder))
    tensors = headless.with_prefix(open_checkpoint(folder, in_place))
    if config.vision and config.vision.folder and find_weights(tower := folder / config.vision.folder, in_place):
        for name, tensor in open_checkpoint(tower, in_place).items():
            path = f"{config.vision.folder}/{name}"
            tensors[path] = replace(tensor, name=path)
    return Weights(tensors, FAMILIES[config.family].rules(config), str(folder), config.scheme)


def log_notices(config: ModelConfig, weights: Weights) -> None:
    """What a user should know of a model that has been built from `weights`."""
    for notice in config.notices:
        log.warning(notice)
    if unused := weights.unused():
        kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in unused))
        listed = ", ".join(kinds[:3]) + (" and others" if len(kinds) > 3 else "")
        log.info(f"The model, apart from any drafter, leaves {len(unused)} of the stored tensors unread: {listed}.")


def abstract_weights(config: ModelConfig) -> Weights:
    """Weights that have shapes and PyTorch paths but no files, for compiling a model without having it."""
    # Configs seldom list the tables and towers that stay float, so only the decoder's layers are taken as quantised.
    scheme = config.scheme and Scheme(
        ((r"(?!(.*\.)?(language_model|model|backbone)\.layers\.)", None), *config.scheme.forms)
    )
    return Weights(None, FAMILIES[config.family].rules(config), config.family, scheme)


def smallest_weights(config: ModelConfig) -> Weights:
    """Abstract weights that take no more memory than those of any checkpoint with this config.

    If the checkpoint is quantised at all, every matrix gets the fewest bits that the config names, and a scale a row.
    """
    forms = [(pattern, form) for pattern, form in config.scheme.forms if form] if config.scheme else []
    if not forms:
        return abstract_weights(config)
    transposed = [(pattern, form) for pattern, form in forms if form.storage == "mxfp4"]  # no other form fits these
    table = (r".*embed_tokens$", Form("packed", 8))  # with fewer bits, a table would be held as floats
    others = ("", Form("packed", min(form.bits for _, form in forms)))
    return Weights(None, FAMILIES[config.family].rules(config), config.family, Scheme((*transposed, table, others)))


def has_own_head(folder: Folder, config: ModelConfig, part: int = 0, parts: int = 1) -> bool:
    """Whether a tied model stores a head that differs from its table, in one of `parts` equal runs of their rows.

    False before the download. A file that cannot be opened is reported when the model is built.
    """
    if (base := adapted.base_folder(folder)) and config.base:
        return has_own_head(base, config.base, part, parts)
    if not (config.tied and config.generates):
        return False
    try:
        if (Path(folder) / MANIFEST).exists():
            names = read_manifest(Path(folder)).get("tensors")
            return isinstance(names, dict) and "head.weight" in names
        untied = open_weights(folder, replace(config, tied=False))
    except CheckpointError:
        return False
    return stored_head.differs(untied, config, part, parts)


def _headers(folder: Folder) -> Headers:
    return folder.headers if isinstance(folder, ModelFiles) else {}


def _has_head(folder: Folder, config: ModelConfig) -> bool:
    """False while the weights are not yet downloaded, when only the least that the model needs is of interest."""
    try:
        names = open_weights(folder, config).unused()
    except CheckpointError:
        return False
    return any(name.startswith(("lm_head.", "head.weight")) for name in names)


def _lacks_tower(folder: Folder) -> bool:
    """As with a fine-tune for text, or a folder that was converted without it. False before the download."""
    in_place, path = _headers(folder), Path(folder)
    try:
        names = read_manifest(path).get("tensors") if (path / MANIFEST).exists() else open_checkpoint(path, in_place)
    except CheckpointError:
        return False
    return isinstance(names, dict) and not any(re.search("vision|visual", name) for name in names)


def _check(config: ModelConfig, fields: Fields) -> None:
    """Refuse sizes that contradict each other, which no tensor's shape would reveal."""
    for kv_heads, head_dim in filter(None, [(config.kv_heads, config.head_dim), config.sliding_heads]):
        if config.heads % kv_heads:
            raise fields.error(f"{kv_heads} key-value heads do not divide {config.heads} attention heads")
        if head_dim % 2 or not head_dim:
            raise fields.error(f"heads of size {head_dim} cannot be rotated in pairs")
    if len(config.layers_without_attention) == config.layers:
        raise fields.error("no layer has attention, and only hybrids of recurrence and attention are supported")
    if (recurrent := config.recurrent) and recurrent.heads % recurrent.key_heads:
        raise fields.error(f"{recurrent.key_heads} key heads or groups do not divide {recurrent.heads} recurrent heads")
    if experts := config.experts:
        group, rest = divmod(experts.count, experts.groups)
        if rest or experts.top_groups > experts.groups or experts.group_top_k > group:
            raise fields.error(f"{experts.top_groups} of {experts.groups} groups do not suit {experts.count} experts")
        if experts.top_k > group * experts.top_groups:
            raise fields.error(f"a token cannot choose {experts.top_k} of {group * experts.top_groups} experts")
