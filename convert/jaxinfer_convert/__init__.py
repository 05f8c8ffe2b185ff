"""Files on disk to named, lazily read tensors. This package knows formats; it knows no model."""

from jaxinfer_convert.files import CheckpointError, read_json
from jaxinfer_convert.model_files import ModelFiles, is_hub_id, locate, resolve

__all__ = ["CheckpointError", "ModelFiles", "is_hub_id", "locate", "read_json", "resolve"]
