"""Attention for an image whose tokens all see each other, as in Gemma 3.

The back ends' kernels are causal. So once one has written a step's keys, an image's rows are computed again here, in
plain XLA, from that back end's own pool. A step without such an image is compiled without any of this.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.kernels.attention.blocks import Reader, Tile, attend_tile
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.attention.softmax import Softmax

TILE, KEY_BLOCK = 256, 512


def attend_within_images(
    causal: Float[Array, "tokens heads value_dim"],
    q: Float[Array, "tokens heads dim"],
    pool: Array,
    layout: Layout,
    spec: AttentionSpec,
    sinks: Float[Array, " heads"] | None,
    read: Reader,
) -> Float[Array, "tokens heads value_dim"]:
    """The `causal` result, with the rows of `layout.image_ends` replaced. A window still limits looking back."""
    ends, tokens = layout.image_ends, len(q)
    assert ends is not None and not spec.pool_heads
    size, row, spec = min(tokens, TILE), jnp.arange(tokens), replace(spec, causal=False)
    queries = q.astype(jnp.float32).reshape(tokens, spec.kv_heads, -1, spec.head_dim) * spec.scale

    def next_in_an_image(start: Array | int) -> Array:
        return jnp.where((ends > 0) & (row >= start), row, tokens).min()

    def add_tile(state: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        first, softmax = state
        start, stop = jnp.minimum(first, tokens - size), jnp.minimum(first + size, ends[first])
        rows = start + jnp.arange(size)
        seq, to_position = (layout.starts[1:-1] <= first).sum(), layout.positions[first] - first
        keys = spec.first_key(first + to_position), ends[first] + to_position
        tile = Tile(start, start + to_position, (rows >= first) & (rows < stop), seq, *keys)
        return next_in_an_image(stop), attend_tile(softmax, tile, KEY_BLOCK, queries, pool, layout, spec, read)

    unread = next_in_an_image(0), Softmax.start(tokens, spec, sinks)
    _, softmax = lax.while_loop(lambda state: state[0] < tokens, add_tile, unread)
    return jnp.where((ends > 0)[:, None, None], softmax.result().reshape(causal.shape).astype(causal.dtype), causal)
