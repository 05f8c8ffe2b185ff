"""Files on disk to named, lazily read tensors. This package knows formats; it knows no model."""

from jaxinfer_convert.files import CheckpointError, read_json
from jaxinfer_convert.hub import resolve

__all__ = ["CheckpointError", "read_json", "resolve"]
