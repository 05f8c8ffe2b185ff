"""A PEFT adapter given as the model. It is merged into its base as the weights are read."""

import os
from dataclasses import replace
from pathlib import Path

from jaxinfer_convert.files import ADAPTER_CONFIG, BASE_LINK
from jaxinfer_convert.merging import Changes, MergedWeights
from jaxinfer_convert.peft import Peft, is_vocabulary
from jaxinfer_convert.rules import Weights

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.families import FAMILIES

_UNPACKED = (
    "The adapter's base is quantised. Rounding again could undo the adapter, so the weights that it changes are held "
    "as floats, which take more memory."
)


def base_folder(folder: str | os.PathLike[str]) -> Path | None:
    link = Path(folder) / BASE_LINK
    return link.readlink() if link.is_symlink() else None


def with_adapter(base: ModelConfig, folder: Path) -> ModelConfig:
    peft = open_adapter(folder)
    unties = base.generates and any(map(is_vocabulary, peft.changes))
    return replace(
        base,
        base=base,
        tied=base.tied and not unties,
        vocab_size=peft.vocab_size() or base.vocab_size,
        quantizer=None,
        notices=(*base.notices, _UNPACKED) if base.scheme or base.quantizer else base.notices,
    )


def merged(weights: Weights, base: ModelConfig, folder: Path) -> Weights:
    peft = open_adapter(folder)
    peft.check_finite()
    return MergedWeights(weights, changes_to(base, peft), base.tied, base.vocab_size)


def changes_to(config: ModelConfig, peft: Peft) -> Changes:
    return Changes(peft, FAMILIES[config.family].rules(replace(config, tied=False)))


def open_adapter(folder: Path) -> Peft:
    """Errors name the place where it lies, and not the folder of links."""
    return Peft(folder, str((folder / ADAPTER_CONFIG).readlink().parent))
