"""A tower's attention against one whole matrix of scores."""

import jax
import numpy as np

from jaxinfer.layers.vision.attention import attend_in_windows, attend_to_all

Q, K, V = np.random.default_rng(0).normal(size=(3, 200, 2, 8)).astype(np.float32)


def naive(visible):
    weights = np.exp(np.einsum("qhd,khd->hqk", Q, K) / 8**0.5) * visible
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), V)


def test_queries_taken_a_run_at_a_time_see_every_patch_but_the_padding():
    attend = jax.jit(attend_to_all, static_argnums=4)
    for patches in (1, 130, 200):
        live = np.arange(200) < patches
        np.testing.assert_allclose(attend(Q, K, V, live, 1)[live], naive(live)[live], atol=1e-5)


def test_windows_of_unequal_sizes_see_only_themselves():
    windows = np.repeat([0, 1, 2, 3, 4, 5, 6, -1], [36, 4, 36, 36, 12, 1, 35, 40])
    out = jax.jit(attend_in_windows, static_argnums=4)(Q, K, V, windows, 36)
    np.testing.assert_allclose(out[:160], naive(windows[:, None] == windows)[:160], atol=1e-5)
