"""What every attention back end is told: the shape of a layer, and where a step's tokens lie."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, as one device sees it."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # position i sees j when 0 <= i - j < window
    sinks: bool = False  # each head has one more logit in its softmax, with no value attached
    latent_dim: int | None = None  # MLA: no values are cached; they are the first `latent_dim` entries of the keys

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


class Layout(NamedTuple):
    """A flat run of tokens: the chunks of `count` sequences back to back, then padding.

    Page 0 belongs to no sequence, and padding is written there. Whatever lies beyond a sequence's length, in its
    pages or in its row of `pages`, is stale: the page numbers are valid, but the contents may be anything, even NaN.
    """

    positions: Int[Array, " tokens"]  # place in its sequence; 0 for padding
    slots: Int[Array, " tokens"]  # page * page_size + offset, where its key and value go
    starts: Int[Array, " seqs+1"]  # sequence s owns tokens starts[s] to starts[s + 1]; flat after `count`
    lengths: Int[Array, " seqs"]  # cached tokens plus this chunk; 0 after `count`
    pages: Int[Array, "seqs pages"]
    count: Int[Array, "1"]  # type: ignore[assignment]  # may be 0 on an idle data rank

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return jnp.arange(self.positions.shape[0]) < self.starts[-1]
