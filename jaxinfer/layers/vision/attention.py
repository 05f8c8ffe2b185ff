"""Attention among a view's patches, which has no cache and is not causal."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.attention.softmax import MASKED

Heads = Float[Array, "patches heads dim"]

FEWEST_QUERIES = 64
MOST_SCORES, MOST_CPU_SCORES = 2**26, 2**21  # held at a time


def attend_to_all(q: Heads, k: Heads, v: Heads, live: Bool[Array, " patches"], most_scores: int) -> Heads:
    """A run of queries at a time, since a large view's scores would not fit in memory. Padding comes last."""
    patches, heads, _ = q.shape
    size = max(FEWEST_QUERIES, most_scores // (heads * patches))
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    if size >= patches:
        return _attend(q, k, v, live).swapaxes(0, 1)

    def add_run(number: Array, out: Array) -> Array:
        start = jnp.minimum(number * size, patches - size)
        run = _attend(lax.dynamic_slice_in_dim(q, start, size, axis=1), k, v, live)
        return lax.dynamic_update_slice_in_dim(out, run, start, axis=1)

    return lax.fori_loop(0, (live.sum() + size - 1) // size, add_run, jnp.zeros_like(q)).swapaxes(0, 1)


def attend_in_windows(q: Heads, k: Heads, v: Heads, windows: Int[Array, " patches"], size: int) -> Heads:
    """`windows` numbers each patch's, with -1 for padding. A window is up to `size` patches, one after another.

    Those at a view's edge are smaller, so windows start anywhere. But a run of `size` queries finds all its keys in
    itself and the runs on either side.
    """

    def runs(x: Array, padding: int = 0) -> Array:
        """With one of padding at each end."""
        widths = [(size, size + -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=padding).reshape(-1, size, *x.shape[1:])

    def with_neighbours(x: Array) -> Array:
        return jnp.concatenate([x[:-2], x[1:-1], x[2:]], axis=1)

    windows = runs(windows, padding=-1)
    visible = windows[1:-1, None, :, None] == with_neighbours(windows)[:, None, None, :]
    keys, values = (with_neighbours(runs(x)).swapaxes(1, 2) for x in (k, v))
    out = _attend(runs(q)[1:-1].swapaxes(1, 2), keys, values, visible)
    return out.swapaxes(1, 2).reshape(-1, *q.shape[1:])[: len(q)]


def _attend(q: Array, k: Array, v: Array, visible: Array) -> Array:
    precision = "highest" if q.dtype == jnp.float32 else None
    scores = jnp.einsum("...qd,...kd->...qk", q, k, precision=precision, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible, scores * q.shape[-1] ** -0.5, MASKED))
    return jnp.einsum("...qk,...kd->...qd", weights.astype(v.dtype), v, precision=precision)
