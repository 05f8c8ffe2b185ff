"""What goes into the engine and what comes out. Token ids only: text is the business of `jaxinfer.text`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from jaxinfer.sampling import SamplingParams

FinishReason = Literal["stop", "length"]


class Constraint(Protocol):
    """Says which tokens may come next in one choice. The engine's thread calls it while the device is busy."""

    def fill_mask(self, mask: np.ndarray) -> None:
        """Clear the bits of forbidden tokens. `mask` is int32, all ones; token t is bit t % 32 of word t // 32."""

    def advance(self, token: int) -> None:
        """Take note of the token that was drawn."""


@dataclass(frozen=True)
class Image:
    """Preprocessed pixels, float32 [height, width, 3], whose embeddings replace the prompt's tokens from `start`."""

    start: int
    pixels: np.ndarray

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.pixels.tobytes()).digest()


@dataclass(frozen=True)
class Request:
    """One choice to generate. `params` already holds the defaults; its `n` and `stop` are the caller's to honour."""

    prompt: Sequence[int]
    params: SamplingParams
    choice: int = 0  # which of the `n` choices this is; it enters the random stream
    constraint: Constraint | None = None
    score_prompt: bool = False  # report the prompt's logprobs; only then may `max_tokens` be 0
    images: tuple[Image, ...] = ()


class Logprobs(NamedTuple):
    """A token's log-probability under the model's own logits, and the likeliest (token, logprob) pairs in its place."""

    logprob: float
    top: tuple[tuple[int, float], ...]


class Update(NamedTuple):
    """News of one request. The last one has a `finish_reason` or an `error`; a cancelled request just falls silent."""

    index: int  # type: ignore[assignment]  # the request's place among those submitted together
    token: int | None = None  # None with an error, or when `max_tokens` is 0
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None  # "stop" means that `token` is a stop token
    cached_tokens: int = 0
    prompt_logprobs: Sequence[Logprobs] | None = None  # in the first update; one for each prompt token but the first
    error: Exception | None = None


Sink = Callable[[Update], None]
"""Receives updates on the engine's thread, so it must neither block nor raise."""
