"""The canonical tree back under a checkpoint's own names, as transformers reads it."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.files import read_json
from jaxinfer_convert.pieces import Assembled, Piece, backwards
from jaxinfer_convert.rules import Weights
from jaxinfer_convert.tensor import Tensor

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import FAMILIES


def check_exportable(config: ModelConfig) -> None:
    if config.vision and config.vision.folder:
        raise CheckpointError(f"transformers cannot load a vision tower from the subfolder {config.vision.folder}")


def checkpoint_tensors(config: ModelConfig, weights: Weights) -> dict[str, Tensor]:
    """Of `weights` that a decoder has been built from. Quantised ones become floats."""
    rules = Weights(None, FAMILIES[config.family].rules(config), config.family)
    known = [(_original_form(rules, name, tensor), [Piece.of(tensor)]) for name, tensor in weights.taken.items()]
    shapes = {source.name: source.shape for form, _ in known for source in form.sources}
    tensors: dict[str, Tensor] = {}
    for name, pieces in backwards(known).items():
        dtype, *others = {piece.source.dtype for piece in pieces}
        tensors[name] = Assembled(shapes[name], np.dtype(np.float32) if others else dtype, name, pieces)
    if not config.scheme:  # what only transformers runs, such as an audio tower, goes along as it is
        tensors |= {name: stored for name in weights.unused() if name not in tensors and (stored := weights.find(name))}
    return tensors


def exported_config(folder: Path, config: ModelConfig, canonical: Mapping[str, Tensor]) -> str:
    """The folder's config.json, saying what the exported tensors are."""
    fields = read_json(folder / "config.json")
    for section in filter(None, [fields, fields.get("text_config")]):
        section.pop("quantization_config", None)
        for key in section.keys() & {"dtype", "torch_dtype"}:
            section[key] = canonical["embed.weight"].dtype.name
        if not config.tied:
            section["tie_word_embeddings"] = False
    return json.dumps(fields, indent=2) + "\n"


def _original_form(rules: Weights, name: str, tensor: Tensor) -> Tensor:
    """A family may know several namings. A converted folder remembers which its checkpoint had."""
    forms = rules.forms(name, tensor.shape)
    return next((form for form in forms if form.paths == tensor.paths), forms[0])
