"""The short causal convolution that comes before a recurrence."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.kernels.recurrence.state import Chunks


def convolve(
    x: Float[Array, "tokens channels"], weight: Float[Array, "taps channels"], ring: Array, chunks: Chunks
) -> tuple[Float[Array, "tokens channels"], Array]:
    """Each channel by itself. What came before a chunk is in the `ring`, which comes back with `x` in it."""
    tokens, history = len(x), len(weight) - 1
    positions = chunks.firsts[:, None] + jnp.arange(-history, 0)
    before = jnp.where(positions[..., None] >= 0, chunks.read(ring, positions), 0)
    sources = jnp.concatenate([x, before.reshape(-1, x.shape[1])])
    sources, weight, ring = lax.optimization_barrier((sources, weight, ring))  # read first, or XLA copies the ring

    y = x * weight[-1]
    for back in range(1, history + 1):
        offsets = chunks.offsets - back
        in_history = tokens + (chunks.owners + 1) * history + offsets
        y += sources[jnp.where(offsets >= 0, jnp.arange(tokens) - back, in_history)] * weight[-1 - back]
    return y, chunks.write(ring, x)
