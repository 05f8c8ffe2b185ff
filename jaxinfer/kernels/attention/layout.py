"""What every attention back end is told: the shape of a layer, and where a step's tokens lie."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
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
    causal: bool = True  # false only within `images.py`
    chunked: bool = False  # the window does not slide: i sees j only if both lie in the same block of that size
    pool_heads: tuple[int, int] | None = None  # see `as_pooled`

    @property
    def as_pooled(self) -> Self:
        """The layer that the pool is laid out for. A model's layers share pools, even where their heads differ.

        `pool_heads` are then the number and size of the pool's KV heads. That size is a multiple of this layer's, so
        its heads lie abreast in them, and may leave room to spare.
        """
        if not self.pool_heads:
            return self
        count, size = self.pool_heads
        return replace(self, heads=count, kv_heads=count, head_dim=size, pool_heads=None)

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    def sees(self, position: Array, key: Array) -> Array:
        """Whether the token at `position` attends to the one at `key`."""
        if not self.causal:
            return key >= self.first_key(position)
        return (key <= position) & (key >= self.first_key(position)) if self.window else key <= position

    def first_key(self, position: Array) -> Array:
        if self.window and self.chunked:
            return position - lax.rem(position, jnp.int32(self.window))
        return jnp.maximum(position + 1 - self.window, 0) if self.window else jnp.zeros_like(position)


class Layout(NamedTuple):
    """A flat run of tokens: the chunks of `count` sequences back to back, then padding.

    Page 0 belongs to no sequence, and padding is written there. Whatever lies beyond a sequence's length, in its
    pages or in its row of `pages`, is stale, and so is a page that lies wholly behind the window of its chunk's first
    token: the page numbers are valid, but the contents may be anything, even NaN.
    """

    positions: Int[Array, " tokens"]  # place in its sequence; 0 for padding
    cache_indices: Int[Array, " tokens"]  # page * page_size + offset, where its key and value go
    starts: Int[Array, " seqs+1"]  # sequence s owns tokens starts[s] to starts[s + 1]; flat after `count`
    lengths: Int[Array, " seqs"]  # cached tokens plus this chunk; 0 after `count`
    pages: Int[Array, "seqs pages"]
    count: Int[Array, "1"]  # type: ignore[assignment]  # may be 0 on an idle data rank
    # For each token of an image whose tokens all see each other, the row after the image's last; 0 for any other.
    image_ends: Int[Array, " tokens"] | None = None

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return jnp.arange(self.positions.shape[0]) < self.starts[-1]
