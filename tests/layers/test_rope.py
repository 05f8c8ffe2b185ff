import numpy as np
import pytest

from jaxinfer.layers.rope import Rope


@pytest.mark.parametrize("interleaved", [False, True])
def test_partial_rope_turns_the_start_of_a_head_as_complex_numbers(interleaved):
    x, positions = np.random.RandomState(0).standard_normal((3, 2, 10)).astype(np.float32), np.array([0, 5, 9])
    pairs = x[..., 0:4:2] + 1j * x[..., 1:4:2] if interleaved else x[..., :2] + 1j * x[..., 2:4]
    turned = pairs * np.exp(1j * positions[:, None, None] * np.array([1, 0.1]))
    wanted = np.concatenate([turned.real, turned.imag, x[..., 4:]], axis=-1)
    np.testing.assert_allclose(Rope(4, 100.0).rotation(positions).apply(x, interleaved), wanted, atol=1e-5)
