"""Engine options, declared once: the keywords of `LLM` and the flags of the command line derive from these fields."""

from dataclasses import dataclass, field, fields
from typing import Any

from jaxinfer.errors import InvalidOption

DTYPES = ("auto", "bfloat16", "float32")


def _option(default: Any, doc: str) -> Any:
    return field(default=default, metadata={"help": doc})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    dtype: str = _option("auto", "Type of the weights and the cache: auto, bfloat16 or float32.")
    tp: int | None = _option(None, "Devices that split each layer's width.")
    ep: int | None = _option(None, "Devices that split the experts.")
    dp: int | None = _option(None, "Copies of the model, each with its own cache.")
    max_model_len: int | None = _option(None, "Longest prompt plus output. Default: the model's, if it fits.")
    max_num_seqs: int | None = _option(None, "Most sequences that one copy runs at once.")
    kv_cache_tokens: int | None = _option(None, "Tokens in one copy's cache. Default: what free memory allows.")
    max_step_tokens: int | None = _option(None, "Most tokens in one step; longer prompts are read in chunks.")
    page_size: int | None = _option(None, "Tokens in a cache page, a power of two.")
    prefix_cache: bool = _option(True, "Reuse the cache of prompts that start alike.")

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InvalidOption(f"dtype={self.dtype!r} is not known; use {', '.join(DTYPES)}")
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type == int | None and value is not None and (type(value) is not int or value < 1):
                raise InvalidOption(f"{option.name}={value!r} must be a positive integer")
            if option.type is bool and type(value) is not bool:
                raise InvalidOption(f"{option.name}={value!r} must be True or False")
        if self.page_size and self.page_size & (self.page_size - 1):
            raise InvalidOption(f"page_size={self.page_size} must be a power of two")
