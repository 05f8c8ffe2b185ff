"""The device mesh and the names of its axes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

DATA, EXPERT, TENSOR = "data", "expert", "tensor"
MODEL = (EXPERT, TENSOR)
"""The axes that one copy of the model spans. Heads, MLP width and vocabulary split over both."""


def make_mesh(devices: Sequence[jax.Device], dp: int = 1, ep: int = 1, tp: int = 1) -> Mesh:
    return Mesh(np.array(devices[: dp * ep * tp]).reshape(dp, ep, tp), (DATA, EXPERT, TENSOR))
