"""Engine options, declared once: the keywords of `LLM` and the flags of the command line derive from these fields."""

from dataclasses import dataclass, field, fields
from typing import Any

from jaxinfer.errors import InvalidOption

DTYPES = ("auto", "bfloat16", "float32")
QUANTIZATIONS = ("int8", "int4")


def _option(default: Any, doc: str) -> Any:
    return field(default=default, metadata={"help": doc})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    dtype: str = _option("auto", "Type of the weights and the cache: auto, bfloat16 or float32.")
    quantize: str | None = _option(None, "Round the weights as they load: int8, or int4 in groups of 32.")
    quantize_skip: tuple[str, ...] = _option((), "Modules to leave as floats: dotted paths or parts of them, with *.")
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
        if self.quantize is not None and self.quantize not in QUANTIZATIONS:
            raise InvalidOption(f"quantize={self.quantize!r} is not known; use {' or '.join(QUANTIZATIONS)}")
        skip = (self.quantize_skip,) if isinstance(self.quantize_skip, str) else self.quantize_skip
        if not isinstance(skip, list | tuple) or not all(isinstance(pattern, str) for pattern in skip):
            raise InvalidOption(f"quantize_skip={skip!r} must be a pattern or a list of patterns")
        if skip and self.quantize is None:
            raise InvalidOption(f"quantize_skip={list(skip)} does nothing alone; add quantize=int8 or int4")
        object.__setattr__(self, "quantize_skip", tuple(skip))
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type == int | None and value is not None and (type(value) is not int or value < 1):
                raise InvalidOption(f"{option.name}={value!r} must be a positive integer")
            if option.type is bool and type(value) is not bool:
                raise InvalidOption(f"{option.name}={value!r} must be True or False")
        if self.page_size and self.page_size & (self.page_size - 1):
            raise InvalidOption(f"page_size={self.page_size} must be a power of two")
