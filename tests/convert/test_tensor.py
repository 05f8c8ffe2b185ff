from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from jaxinfer_convert import stored
from jaxinfer_convert.safetensors_file import open_safetensors
from jaxinfer_convert.tensor import PAD, Source, concatenate, stack
from safetensors.numpy import save_file


def random_index(rng, shape):
    return tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in shape)


def rearrange(rng, tensor, array):
    """One random operation, on a lazy tensor and on the array that it stands for."""
    axis = rng.randint(array.ndim)
    size = array.shape[axis]
    match rng.randint(5):
        case 0:
            return tensor.transpose(), array.swapaxes(-1, -2)
        case 1:
            return concatenate([tensor, tensor], axis), np.concatenate([array, array], axis)
        case 2:
            return stack([tensor, tensor]), np.stack([array, array])
        case 3:
            indices = rng.randint(PAD, size, 5)
        case _:
            indices = np.r_[rng.randint(size) : size, [PAD] * rng.randint(3)].astype(int)
    with_zeros = np.concatenate([array, np.zeros_like(array.take([0], axis))], axis)
    return tensor.take(indices, axis), with_zeros.take(indices, axis)


@pytest.mark.parametrize("window", [stored._WINDOW, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_slice_of_any_rearrangement_equals_numpys(dtype, window, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_WINDOW", window)
    rng = np.random.RandomState(0)
    arrays = {"matrix": rng.randn(33, 40).astype(dtype), "experts": rng.randn(3, 7, 10).astype(dtype)}
    save_file(arrays, tmp_path / "model.safetensors")
    tensors = open_safetensors(tmp_path / "model.safetensors")
    for name in [*arrays] * 60:
        tensor, array = tensors[name], arrays[name]
        for _ in range(rng.randint(4)):
            tensor, array = rearrange(rng, tensor, array)
        assert tensor.shape == array.shape
        for index, wanted in [
            ((), dtype),
            (random_index(rng, array.shape), [dtype, ml_dtypes.bfloat16][rng.randint(2)]),
        ]:
            np.testing.assert_array_equal(tensor.read(index, wanted), array[index].astype(wanted), strict=True)


@dataclass(frozen=True, eq=False)
class Logged(Source):
    reads: list

    def fill(self, box, out):
        self.reads.append((self.name, box))


def test_a_slice_reads_only_its_own_part_of_its_own_sources():
    reads = []
    experts = stack([Logged((8, 6), np.dtype(np.float32), str(number), reads) for number in range(4)])
    shards = concatenate([experts.take(np.arange(5), 1), experts.take(np.r_[5:8, PAD, PAD], 1)], 1)
    shards.read((slice(2, 4), slice(5, 10)))
    assert reads == [(name, (slice(5, 8), slice(0, 6))) for name in "23"]
