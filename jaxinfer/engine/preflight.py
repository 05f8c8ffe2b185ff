"""Refuse a model that cannot run, before its weights are downloaded.

Only the config is known here, and it does not say everything: the tensors tell which modules are quantised, and
under which names. So every doubt is settled in the model's favour, and the load makes the exact check.
"""

from dataclasses import replace

import jax
from jaxinfer_convert import ModelFiles

from jaxinfer.engine import startup
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.models import ModelConfig, read_config
from jaxinfer.models.loading import smallest_weights
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import candidate_meshes


def check_download(files: ModelFiles, options: EngineOptions) -> None:
    if files.needs_download:
        check_fit(read_config(files.folder, own_head=False), options, startup.open_devices(options))
        files.check_disk()


def check_fit(config: ModelConfig, options: EngineOptions, memory: int | None) -> None:
    """Raise unless the smallest weights that `config` could have would run on some mesh that `options` allow."""
    config = with_quantizer(config, options.quantize, options.quantize_skip)
    if config.quantizer:
        config = replace(config, quantizer=replace(config.quantizer, skip=()))
    devices = jax.devices()
    refusals = []
    for candidate in reversed(candidate_meshes(devices, options, config.num_experts, config.cache_heads)):
        on_mesh = replace(options, **candidate.as_options(), quantize=None, quantize_skip=())
        try:
            EngineConfig.resolve(config, smallest_weights(config), on_mesh, devices, memory)
            return
        except InvalidOption as refusal:
            refusals.append(refusal)
    raise refusals[0]  # that of the widest mesh, which came closest
