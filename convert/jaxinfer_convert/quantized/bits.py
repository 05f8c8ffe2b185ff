"""Fields of a few bits, packed along the last axis from the lowest bit of each word up."""

import numpy as np

from jaxinfer_convert.quantized.computed import regrouped, trimmed
from jaxinfer_convert.tensor import Tensor


def fields(words: Tensor, bits: int, count: int, offset: int = 0) -> Tensor:
    """The first `count` fields of each row, less `offset`, as int8. A field may straddle two words."""

    def split(runs: np.ndarray) -> np.ndarray:
        data = runs.view(np.uint8)
        if bits == 4:
            wide = data.astype(np.uint16)
            data = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
        elif bits != 8:
            data = np.packbits(np.unpackbits(data, bitorder="little").reshape(-1, bits), axis=1, bitorder="little")
        return (data - np.uint8(offset)).view(np.int8).reshape(-1, 32)

    return trimmed(regrouped(words, 4 * bits // words.dtype.itemsize, 32, split, np.int8), count)


def nibbles(codes: Tensor, offset: int = 0) -> Tensor:
    """The bytes from which `fields`, with 4 bits and this `offset`, gives `codes` back."""

    def join(pairs: np.ndarray) -> np.ndarray:
        wide = (pairs + offset).view(np.uint16)
        return (wide | wide >> 4).astype(np.uint8)

    return regrouped(codes, 2, 1, join, np.uint8)
