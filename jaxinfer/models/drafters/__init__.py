"""Drafters that have weights: a small model, the checkpoint's own MTP head, and EAGLE-3 heads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from jax.sharding import AbstractMesh, Mesh
from jaxinfer_convert import locate
from jaxinfer_convert.files import MANIFEST

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.drafters import eagle3, mtp, standalone
from jaxinfer.models.drafters.base import DraftModel
from jaxinfer.models.fields import Fields
from jaxinfer.models.loading import Folder, abstract_weights, open_weights, read_config

Builder = Callable[[Mesh | AbstractMesh, Kernels, bool], DraftModel]
"""The flag is `dp_attention`."""


def open_drafter(speculate: str, target: ModelConfig, target_folder: Folder | None, progress: bool = False) -> Builder:
    """`speculate` is `mtp`, or a model's id or folder. With no `target_folder`, the weights are abstract."""
    if speculate == "mtp":
        _check_mtp(target, target_folder)
        return partial(
            mtp.build, target, open_weights(target_folder, target) if target_folder else abstract_weights(target)
        )

    real, files = target_folder is not None, locate(speculate)

    def downloaded() -> Path:
        """Only once its config has been found usable."""
        files.check_disk()
        files.download(progress)
        return files.folder

    fields = Fields.read(files.folder / "config.json")
    if eagle3.describes(fields):
        head = eagle3.read(fields, target)
        head = replace(head, layer=_within_window(head.layer, target))
        return partial(eagle3.build, head, eagle3.open_head(downloaded() if real else None, head))
    config = _within_window(read_config(files.folder), target)
    if config.layers_without_attention:
        raise InvalidOption(
            f"speculate={speculate} has recurrent layers, which a draft model cannot have; use ngram, mtp, "
            "an EAGLE-3 head or a model with attention in every layer"
        )
    if config.layer_input_size or config.first_sharing_layer:
        raise InvalidOption(f"speculate={speculate} cannot draft: it has per-layer embeddings or a shared cache")
    if not real:
        return partial(standalone.build, config, abstract_weights(config))
    config = _within_window(read_config(downloaded()), target)  # the weights may hold a head that the config denies
    return partial(standalone.build, config, open_weights(files.folder, config))


def _check_mtp(target: ModelConfig, folder: Folder | None) -> None:
    if not target.has_mtp:
        raise InvalidOption(
            f"speculate=mtp needs a checkpoint with an MTP head, which this {target.family} model lacks"
        )
    if folder and (Path(folder) / MANIFEST).exists():
        raise InvalidOption("speculate=mtp needs the original checkpoint, since a converted folder has no MTP head")


def _within_window(config: ModelConfig, target: ModelConfig) -> ModelConfig:
    """A drafter's cache goes by one of the target's page tables, so it sees no further back than the target does."""
    if not target.window or len(target.sliding_layers) < target.layers:
        return config
    window = min(target.window, config.window or target.window)
    return replace(config, window=window, sliding_layers=frozenset(range(config.layers)))
