"""An LLM inference engine in JAX. Importing this package loads nothing until a name is used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxinfer.llm import LLM
    from jaxinfer.models.trainable import load_model
    from jaxinfer.sampling import SamplingParams

__all__ = ["LLM", "SamplingParams", "load_model"]

_HOMES = {"LLM": "jaxinfer.llm", "SamplingParams": "jaxinfer.sampling", "load_model": "jaxinfer.models.trainable"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
