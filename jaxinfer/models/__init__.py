"""One decoder, and one short file for each family of checkpoints that it runs."""

from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.loading import abstract_weights, open_weights, read_config

__all__ = ["Decoder", "ModelConfig", "abstract_weights", "open_weights", "read_config"]
