"""Engine options, declared once: the keywords of `LLM` and the flags of the command line derive from these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from jaxinfer.engine.adapters.options import named_paths
from jaxinfer.errors import InvalidOption
from jaxinfer.weight_options import check_revision, skip_patterns

DTYPES = ("auto", "bfloat16", "float32")
KV_CACHE_DTYPES = ("auto", "fp8")
MOST_DRAFTS = 63
METHOD_NAMES = {"ngram": "ngram", "mtp": "mtp", "nextn": "mtp", "deepseek_mtp": "mtp"}  # with vLLM's and SGLang's
METHODS_WITH_A_MODEL = ("draft_model", "standalone", "eagle", "eagle3")
KERNELS = ("auto", "xla", "gpu", "tpu")
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")


def _option(default: Any, doc: str, *other_flags: str) -> Any:
    return field(default=default, metadata={"help": doc, "flags": other_flags})


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    dtype: str = _option("auto", "Type of the weights and the cache: auto, bfloat16 or float32.")
    revision: str | None = _option(None, "Branch, tag or commit of a model on the hub. Default: main.")
    quantize: str | None = _option(None, "Round the weights as they load: int8, or int4 in groups of 32.")
    quantize_skip: tuple[str, ...] = _option((), "Modules to leave as floats: dotted paths or parts of them, with *.")
    tp: int | None = _option(None, "Devices that split each layer's width.")
    ep: int | None = _option(None, "Devices that split the experts.")
    dp: int | None = _option(None, "Copies of the model, each with its own cache.")
    dp_attention: bool | None = _option(
        None, "Spread the experts over the dp copies. Default: if they need it, and neither tp nor ep is given."
    )
    max_model_len: int | None = _option(None, "Longest prompt plus output. Default: the model's, if it fits.")
    max_num_seqs: int | None = _option(None, "Most sequences that one copy runs at once.")
    kv_cache_tokens: int | None = _option(None, "Tokens in one copy's cache. Default: what free memory allows.")
    kv_cache_dtype: str = _option("auto", "Type of the cache: auto, which follows dtype, or fp8, at a byte a value.")
    max_step_tokens: int | None = _option(None, "Most tokens in one step; longer prompts are read in chunks.")
    page_size: int | None = _option(None, "Tokens in a cache page, a power of two.")
    prefix_cache: bool = _option(True, "Reuse the cache of prompts that start alike.")
    kernels: str = _option("auto", "Back end: auto, xla, gpu or tpu. A CPU runs the last two under an interpreter.")
    memory_fraction: float | None = _option(None, "Share of each device's memory to take. Default: what is free.")
    speculate: str | None = _option(
        None,
        "Guess tokens ahead, and check several in a step: ngram, mtp, or a draft model or EAGLE-3 head.",
        "--spec-method",
        "--speculative-algorithm",
    )
    speculate_tokens: int | None = _option(
        None, "Most guesses that a step checks for a sequence. Default: 7.", "--spec-tokens", "--speculative-num-steps"
    )
    logprobs_mode: str = _option(
        "raw_logprobs", "raw_logprobs are the model's own; processed_logprobs are of the distribution drawn from."
    )
    base_model: str | None = _option(None, "If the model is a LoRA adapter: its base. Default: the one that it names.")
    lora: tuple[str, ...] | Mapping[str, Any] = _option(
        (), "LoRA adapters that a request may choose, each as NAME=PATH.", "--lora-modules", "--lora-paths"
    )
    enable_lora: bool | None = _option(None, "Keep slots for adapters. Default: if lora names any.")
    max_loras: int | None = _option(
        None,
        "Most adapters in one step. Default: those of lora, up to 4; or else 4.",
        "--max-loras-per-batch",
        "--max-device-loras",
    )
    max_lora_rank: int | None = _option(None, "Largest rank of an adapter. Default: that of lora, or else 16.")
    max_cpu_loras: int | None = _option(None, "Most adapters that may be loaded. Default: 256.", "--max-loaded-loras")
    lora_target_modules: tuple[str, ...] = _option((), "Modules that get slots, such as q_proj. Default: all.")

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InvalidOption(f"dtype={self.dtype!r} is not known; use {', '.join(DTYPES)}")
        check_revision(self.revision)
        if self.kv_cache_dtype == "fp8_e4m3":  # vLLM's other name for it
            object.__setattr__(self, "kv_cache_dtype", "fp8")
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            known = " or ".join(KV_CACHE_DTYPES)
            raise InvalidOption(f"kv_cache_dtype={self.kv_cache_dtype!r} is not known; use {known}, which is E4M3")
        if self.kernels not in KERNELS:
            raise InvalidOption(f"kernels={self.kernels!r} is not known; use {', '.join(KERNELS)}")
        if self.logprobs_mode not in LOGPROBS_MODES:
            known = " or ".join(LOGPROBS_MODES)
            raise InvalidOption(f"logprobs_mode={self.logprobs_mode!r} is not supported; use {known}")
        if self.memory_fraction is not None and not _is_share(self.memory_fraction):
            raise InvalidOption(f"memory_fraction={self.memory_fraction!r} must be a number above 0 and at most 1")
        object.__setattr__(self, "quantize_skip", skip_patterns(self.quantize, self.quantize_skip))
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type == int | None and value is not None and (type(value) is not int or value < 1):
                raise InvalidOption(f"{option.name}={value!r} must be a positive integer")
            if option.type in (bool, bool | None) and type(value) is not bool and value is not option.default:
                raise InvalidOption(f"{option.name}={value!r} must be True or False")
        if self.page_size and self.page_size & (self.page_size - 1):
            raise InvalidOption(f"page_size={self.page_size} must be a power of two")
        self._check_speculation()
        self._check_adapters()

    @property
    def adapters(self) -> dict[str, str]:
        """The paths in `lora`, by name."""
        return dict(entry.split("=", 1) for entry in self.lora)

    @property
    def draft_checkpoint(self) -> str | None:
        """The id or folder of a drafter that is not part of the model."""
        return None if self.speculate in METHOD_NAMES else self.speculate

    def _check_adapters(self) -> None:
        if isinstance(self.base_model, PathLike):
            object.__setattr__(self, "base_model", str(Path(self.base_model).absolute()))
        if self.base_model is not None and not (isinstance(self.base_model, str) and self.base_model):
            raise InvalidOption(f"base_model={self.base_model!r} must be a folder or a hub id")
        targets = self.lora_target_modules
        if not isinstance(targets, list | tuple) or not all(isinstance(name, str) for name in targets):
            raise InvalidOption(f"lora_target_modules={targets!r} must be a list of names such as q_proj")
        object.__setattr__(self, "lora", named_paths(() if self.lora is None else self.lora))
        if self.lora and self.enable_lora is None:
            object.__setattr__(self, "enable_lora", True)
        for name in ("lora", "max_loras", "max_lora_rank", "max_cpu_loras", "lora_target_modules"):
            if getattr(self, name) and not self.enable_lora:
                raise InvalidOption(f"{name} does nothing without slots for adapters; add enable_lora=True")

    def _check_speculation(self) -> None:
        if isinstance(self.speculate, PathLike):
            object.__setattr__(self, "speculate", str(Path(self.speculate).absolute()))
        if self.speculate is not None and not (isinstance(self.speculate, str) and self.speculate):
            raise InvalidOption(f"speculate={self.speculate!r} must be ngram, mtp, or a drafter's id or folder")
        if self.speculate and (method := METHOD_NAMES.get(self.speculate.lower())):
            object.__setattr__(self, "speculate", method)
        if self.speculate and self.speculate.lower() in METHODS_WITH_A_MODEL:
            raise InvalidOption(f"speculate={self.speculate} names no drafter; give the drafter's id or folder instead")
        if self.speculate_tokens and not self.speculate:
            raise InvalidOption(f"speculate_tokens={self.speculate_tokens} does nothing alone; add speculate=ngram")
        if (self.speculate_tokens or 0) > MOST_DRAFTS:
            raise InvalidOption(f"speculate_tokens={self.speculate_tokens} is more than the limit of {MOST_DRAFTS}")
