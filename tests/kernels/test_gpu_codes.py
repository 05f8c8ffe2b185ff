"""The PTX that unpacks codes, which Pallas's interpreter cannot run: emulated, against NumPy's own small types."""

import ml_dtypes
import numpy as np
import pytest

from jaxinfer.kernels.matmul.gpu_codes import DECODERS
from tests.kernels import ptx


def planes_of(data, kind):
    if kind == "int8":
        return [data.view(np.int8)]
    if kind == "fp8":  # its two NaNs are read as the numbers that their bits would spell, as on every back end
        return [np.where(data & 127 == 127, np.where(data > 127, -480, 480), data.view(ml_dtypes.float8_e4m3fn))]
    number = {"int4": ml_dtypes.int4, "fp4": ml_dtypes.float4_e2m1fn}[kind]
    return [(data & 15).view(number), (data >> 4).view(number)]


def words():
    """Every byte in every place of a word: among zeros, among ones, and among random neighbours."""
    rng, byte = np.random.default_rng(0), np.arange(256, dtype=np.uint8)
    alone = [np.where(np.arange(4) == place, byte[:, None], np.uint8(rest)) for place in range(4) for rest in (0, 255)]
    return np.concatenate([*alone, np.stack([rng.permutation(byte) for _ in range(4)], axis=1)])


@pytest.mark.parametrize("kind", DECODERS)
def test_every_byte_is_decoded_exactly_whatever_its_neighbours(kind):
    decoder, data = DECODERS[kind], words()
    for code, expected in zip(decoder.planes, planes_of(data, kind), strict=True):
        results = [ptx.run(code, {"$2": word}) for word in data.view("<u4")[:, 0].tolist()]
        values = np.array([[*ptx.to_pair(result["$0"]), *ptx.to_pair(result["$1"])] for result in results])
        np.testing.assert_array_equal((values - decoder.offset) / decoder.unit, expected.astype(np.float64))
