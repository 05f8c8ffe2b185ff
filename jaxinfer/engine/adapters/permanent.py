"""An adapter given as the model, on a base that is stored quantised. It stays in a slot, so the base stays packed."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxinfer_convert import CheckpointError
from jaxinfer_convert.peft import Peft

from jaxinfer.engine.adapters.layout import AdapterLayout
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.adapted import base_folder, open_adapter
from jaxinfer.models.loading import Folder
from jaxinfer.parallel.mesh import ONE_DEVICE

log = logging.getLogger(__name__)


class Permanent(NamedTuple):
    """What to load in place of the merged model."""

    folder: Path
    config: ModelConfig
    options: EngineOptions
    adapter: Peft


def beside_packed(folder: Folder, config: ModelConfig, options: EngineOptions, kernels: Kernels) -> Permanent | None:
    """None if the adapter is to be merged: its base is float, it needs more than a slot, or others need the slots."""
    base, place = config.base, base_folder(folder)
    if not (base and place and (base.scheme or base.quantizer)) or options.enable_lora:
        return None
    peft = open_adapter(Path(folder))
    modules = tuple({name.split(".")[-2] for name in peft.changes if "." in name})
    options = replace(options, enable_lora=True, max_loras=1, max_lora_rank=peft.rank or 1)
    try:
        AdapterLayout.of(base, options, ONE_DEVICE, kernels).read(peft)
        AdapterLayout.of(base, options := replace(options, lora_target_modules=modules), ONE_DEVICE, kernels)
    except (CheckpointError, InvalidOption) as refusal:
        log.info("The adapter cannot run beside the packed weights: %s", str(refusal).partition(";")[0])
        return None
    return Permanent(place, base, options, peft)
