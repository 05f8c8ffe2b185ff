"""Quantise a float weight by rounding to the nearest code.

Groups are cut from the whole weight, before any padding or sharding, so that no mesh changes a code.
"""

import numpy as np

from jaxinfer_convert.quantized.computed import regrouped, trimmed
from jaxinfer_convert.quantized.lazy import BFLOAT16, FLOAT32, Kind, Quantized, even_groups
from jaxinfer_convert.tensor import Tensor

ROUNDINGS = ("int8", "int4")
INT4_GROUP = 32


def quantize(weight: Tensor, kind: Kind) -> Quantized:
    """int8 has a float32 scale for each row, and int4 a bfloat16 scale for each 32 inputs of a row."""
    columns = weight.shape[-1]
    size, scale, dtype, top = {
        "int8": (columns, _int8_scales, FLOAT32, 127),
        "int4": (INT4_GROUP, _int4_scales, BFLOAT16, 7),
    }[kind]

    def round_groups(groups: np.ndarray) -> np.ndarray:
        scales, values = scale(groups).astype(FLOAT32), groups.astype(FLOAT32)
        with np.errstate(invalid="ignore"):  # a weight that is not finite spoils its scale, and so its outputs
            values /= np.where(scales == 0, 1, scales)
            return np.rint(values, out=values).clip(-top - 1, top, out=values).astype(np.int8)

    codes = trimmed(regrouped(weight, size, size, round_groups, np.int8), columns)
    scales = regrouped(weight, size, 1, scale, dtype)
    return Quantized(weight.shape, FLOAT32, weight, kind, codes, scales, None, even_groups(columns, size))


def _int8_scales(rows: np.ndarray) -> np.ndarray:
    magnitudes = _bits(rows) << 1  # without their signs, floats are ordered as their bits are, which compare faster
    return (magnitudes.max(axis=1, keepdims=True) >> 1).view(rows.dtype).astype(FLOAT32) / 127


def _int4_scales(groups: np.ndarray) -> np.ndarray:
    """The value furthest from zero gets the code -8, whichever its sign, so that all sixteen codes are of use."""
    bits, last = _bits(groups).reshape(-1), 8 * groups.itemsize - 1
    keys = bits << 1 | bits >> last
    while len(keys) > len(groups):  # NumPy reduces a short axis slowly
        keys = np.maximum(keys[::2], keys[1::2])
    return ((keys >> 1 | keys << last).view(groups.dtype).astype(FLOAT32) / -8).astype(BFLOAT16)[:, None]


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")
