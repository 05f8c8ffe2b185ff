"""What the TPU kernels share."""

import jax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

LANES = 128


def in_hbm(array: Array, device: jax.Device) -> Array:
    """For an operand of which a kernel reads only a part. If it fits on the chip, XLA would first copy it all there."""
    return array if device.platform == "cpu" else pltpu.with_memory_space_constraint(array, pltpu.HBM)
