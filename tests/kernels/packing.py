"""Random quantised weights in each form that a checkpoint can give, with the floats that they stand for."""

from dataclasses import dataclass

import jax
import ml_dtypes
import numpy as np
from jaxinfer_convert.quantized.computed import Constant
from jaxinfer_convert.quantized.lazy import BFLOAT16, FLOAT32, Quantized
from jaxinfer_convert.quantized.packed import pack, turn

CODES = {  # every code, and its value
    "int8": (np.arange(-128, 128, dtype=np.int8), np.int8),
    "int4": (np.arange(-8, 8, dtype=np.int8), np.int8),
    "fp8": (np.setdiff1d(np.arange(-128, 128), [-1, 127]).astype(np.int8), ml_dtypes.float8_e4m3fn),  # less NaN
    "fp4": (np.arange(16, dtype=np.int8), ml_dtypes.float4_e2m1fn),
}


@dataclass(frozen=True)
class Form:
    kind: str
    group: int | None = None  # inputs that share a scale
    scales: np.dtype = FLOAT32
    zeros: bool = False
    scattered: bool = False  # groups are not of neighbours, and differ between experts

    def random(self, shape, rng, turned):
        """A `Packed`, and its values in float64, whose rows have a norm of about 1."""
        groups, (codes, number) = self._groups(shape, rng), CODES[self.kind]
        codes, sizes = rng.choice(codes, shape), (*shape[:-1], groups.max() + 1)
        values, zeros = codes.view(number).astype(float), rng.integers(-4, 4, sizes) * self.zeros
        scales = (rng.uniform(0.5, 1.5, sizes) / values.std() / shape[-1] ** 0.5).astype(self.scales)
        spread = np.broadcast_to(groups[..., None, :], shape)
        floats = (values - np.take_along_axis(zeros, spread, -1)) * np.take_along_axis(scales, spread, -1).astype(float)
        packed = self._pack(codes, scales, zeros.astype(FLOAT32), groups, turned)
        return jax.tree.map(lambda part: part.read(), packed), floats

    def lazy(self, shape, rng, turned):
        """A `Packed` that takes no memory."""
        groups = self._groups(shape, rng)
        scales = np.broadcast_to(np.ones((), self.scales), (*shape[:-1], groups.max() + 1))
        return self._pack(np.broadcast_to(np.int8(0), shape), scales, scales, groups, turned)

    def _groups(self, shape, rng):
        groups = np.arange(shape[-1]) // (self.group or shape[-1])
        return rng.permuted(np.broadcast_to(groups, (*shape[:-2], shape[-1])), axis=-1) if self.scattered else groups

    def _pack(self, codes, scales, zeros, groups, turned):
        parts = Constant(codes), Constant(scales), Constant(zeros) if self.zeros else None
        packed = pack(Quantized(codes.shape, FLOAT32, parts[0], self.kind, *parts, groups), 1)
        return turn(packed, 1, 1) if turned and (packed.run or codes.ndim == 3) else packed


FORMS = {
    "int8": Form("int8"),
    "int4": Form("int4", 32, BFLOAT16),
    "int8_with_zeros": Form("int8", zeros=True),
    "fp8_by_row": Form("fp8"),
    "fp8_in_blocks": Form("fp8", 128),
    "mxfp4": Form("fp4", 32, BFLOAT16),
    "awq": Form("int4", 128, zeros=True),
    "gptq_act_order": Form("int4", 16, zeros=True, scattered=True),
}
