"""Multimodal RoPE, in which a token's rotary position is a time, a row and a column, and not its place in the cache.

Text at the count p is at (p, p, p). An image that starts there has its tokens at (p, p + row, p + column), and the
count goes on from p plus its longer side. So every position follows from where a sequence's images are.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxinfer.layers.batch import Spans
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.rope import Rotation

MOST_IMAGES = 16


def multimodal_rotation(config: ModelConfig, spans: Spans, grids: Int[Array, "seqs images 3"]) -> Rotation:
    """`grids` has the start, rows and columns of each sequence's images, and then zeros."""
    assert config.vision
    owner = (spans.starts[1:-1] <= jnp.arange(len(spans.positions))[:, None]).sum(axis=1)
    time, row, column = _positions(spans.positions, grids[owner])[:, :, None]
    axes = np.array(config.vision.rope_axes)
    return config.rope.rotation(jnp.where(axes == 0, time, jnp.where(axes == 1, row, column)))


def _positions(places: Int[Array, " tokens"], grids: Int[Array, "tokens images 3"]) -> Int[Array, "3 tokens"]:
    starts, rows, columns = jnp.moveaxis(grids, -1, 0)
    offsets, sizes = places[:, None] - starts, rows * columns
    inside = (offsets >= 0) & (offsets < sizes)
    skipped = jnp.where(offsets >= sizes, sizes - jnp.maximum(rows, columns), jnp.where(inside, offsets, 0))
    time = places - skipped.sum(axis=1)
    row, column = (jnp.where(inside, part, 0).sum(axis=1) for part in jnp.divmod(offsets, jnp.maximum(columns, 1)))
    return jnp.stack([time, time + row, time + column])
