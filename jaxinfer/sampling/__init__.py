"""From logits to tokens; see docs/sampling.md. The names that need NumPy or JAX are imported on first use."""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxinfer.sampling.params import FIELDS, MAX_LOGPROBS, SamplingParams
from jaxinfer.sampling.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxinfer.sampling.breakers import Breakers
    from jaxinfer.sampling.repeats import dry
    from jaxinfer.sampling.selection import ABSENT, NAN, NOTHING_LIVE, OK, LogitsFunction, Sampled
    from jaxinfer.sampling.settings import Settings, blank, prepare
    from jaxinfer.sampling.stages import (
        adaptive_p,
        draw,
        dynamic_temperature,
        logit_bias,
        logprobs,
        min_tokens,
        penalties,
        temperature,
    )
    from jaxinfer.sampling.state import State, admit, initial_state
    from jaxinfer.sampling.truncation import (
        min_p,
        mirostat_1,
        mirostat_2,
        mirostat_update,
        top_k,
        top_n_sigma,
        top_p,
        typical,
        xtc,
    )

__all__ = [  # noqa: RUF022
    "SamplingParams", "Breakers",
    "logit_bias", "min_tokens", "penalties", "dry", "temperature", "dynamic_temperature", "top_n_sigma", "top_k",
    "typical", "top_p", "min_p", "xtc", "mirostat_1", "mirostat_2", "mirostat_update", "adaptive_p", "draw", "logprobs",
]  # fmt: skip

_FOR_THE_ENGINE = (  # the whole sampler, for a batch of rows with settings of their own; not public
    "Settings", "prepare", "blank", "State", "initial_state", "admit", "Sampled", "LogitsFunction",
    "OK", "NAN", "NOTHING_LIVE", "ABSENT",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in __all__ or name in _FOR_THE_ENGINE:
        for module in ("settings", "stages", "truncation", "repeats", "state", "selection"):
            if name in (members := vars(import_module(f"{__name__}.{module}"))):
                return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
