"""What the TPU kernels share."""

from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from jaxinfer.kernels.hardware import Hardware

LANES = 128


def in_hbm(array: Array, hardware: Hardware) -> Array:
    """For an operand of which a kernel reads only a part. If it fits on the chip, XLA would first copy it all there."""
    return array if hardware.interpret else pltpu.with_memory_space_constraint(array, pltpu.HBM)
