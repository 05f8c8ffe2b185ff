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
    from jaxinfer.speculation.acceptance import DraftCounts

FinishReason = Literal["stop", "length"]
MAX_LABELS = 256  # tokens whose logprobs one request may pool


class Constraint(Protocol):
    """Says which tokens may come next in one choice. Worker threads call it, never two at once."""

    def fill_mask(self, mask: np.ndarray) -> None:
        """Clear the bits of forbidden tokens. `mask` is int32, all ones; token t is bit t % 32 of word t // 32."""

    def advance(self, token: int) -> None:
        """Take note of the token that was drawn."""

    def copy(self) -> Constraint:
        """One at the same place that advances by itself, to follow drafts with."""


@dataclass(frozen=True)
class Image:
    """One view of a picture, uint8 [height, width, 3], whose embeddings replace the prompt's tokens from `start`."""

    start: int
    pixels: np.ndarray

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).digest()


class Pooling(NamedTuple):
    """What a request that generates nothing reads from its prompt."""

    positions: range  # their final states are averaged; a classifier's, after its head
    labels: tuple[int, ...] = ()  # instead of a state, the logprobs of these tokens after the one position


@dataclass(frozen=True)
class Request:
    """One choice to generate. `params` already holds the defaults; its `n` and `stop` are the caller's to honour."""

    prompt: Sequence[int]
    params: SamplingParams
    choice: int = 0  # which of the `n` choices this is; it enters the random stream
    constraint: Constraint | None = None
    score_prompt: bool = False  # report the prompt's logprobs; only with this or `pooling` may `max_tokens` be 0
    images: tuple[Image, ...] = ()
    priority: int = 0  # lower is admitted first and preempted last
    background: bool = False  # gives way to every request that is not, whatever their priorities
    cache_salt: str | None = None  # prefixes are shared only under equal salts
    pooling: Pooling | None = None
    lora: str | None = None  # the name of a loaded adapter


class Logprobs(NamedTuple):
    """A token's log-probability under the model's own logits, and the likeliest (token, logprob) pairs in its place."""

    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int | None = None  # of a prompt's token: 1 more than the number of likelier tokens


class Update(NamedTuple):
    """News of one request. The last one has a `finish_reason` or an `error`; a cancelled request just falls silent."""

    index: int  # type: ignore[assignment]  # the request's place among those submitted together
    token: int | None = None  # None with an error, or when `max_tokens` is 0
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None  # "stop" means that `token` is a stop token
    cached_tokens: int = 0
    prompt_logprobs: Sequence[Logprobs] | None = None  # in the first update; one for each prompt token but the first
    error: Exception | None = None
    drafts: DraftCounts | None = None  # so far, if any were checked
    pooled: np.ndarray | None = None  # float32; what `Request.pooling` asked for
    start_time: float | None = None  # time.monotonic() when the request was first admitted


Sink = Callable[[Update], None]
"""Receives updates on the engine's thread, so it must neither block nor raise."""
