import math
import pickle
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.torch_file import open_torch_file

from tests.convert.writers import pickled_dict, pickled_tensor, write_archive

SAVED = Path(__file__).parents[1] / "reference" / "torch_save.bin"


def test_file_that_torch_wrote_reads_back():
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = {
        "float32": base,
        "bfloat16": base.astype(ml_dtypes.bfloat16),
        "float16": base.astype(np.float16),
        "int64": base.astype(np.int64),
        "float8": base.astype(ml_dtypes.float8_e4m3fn),
        "transposed": base.T,
        "view": base[1:, 2:5],
        "expanded": np.broadcast_to(base[0], (3, 6)),
        "scalar": np.array(base[2, 3]),
        "empty": np.zeros((0, 3), np.float32),
        "parameter": -base,
    }
    tensors = open_torch_file(SAVED)
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        for index in [(), (slice(1, 3), slice(1, None))[: array.ndim]]:
            np.testing.assert_array_equal(tensors[name].read(index), array[index], strict=True, err_msg=name)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_pickle_that_would_call_a_function_is_refused_and_does_not_run(protocol, tmp_path):
    marker = tmp_path / "ran"

    class Toucher:
        def __reduce__(self):
            return Path.touch, (marker,)

    path = write_archive(tmp_path / "model.bin", {"data.pkl": pickle.dumps({"weight": Toucher()}, protocol)})
    with pytest.raises(CheckpointError, match="is not plain tensors"):
        open_torch_file(path)
    assert not marker.exists()


@pytest.mark.parametrize(("shape", "strides", "first"), [([5], [1], 0), ([4], [1], 1), ([2], [4], 0), ([2], [-1], 1)])
def test_tensor_cannot_reach_outside_its_storage(shape, strides, first, tmp_path):
    entries = {"data.pkl": pickled_dict({"weight": pickled_tensor("0", shape, strides, first)}), "data/0": bytes(16)}
    with pytest.raises(CheckpointError, match="is not a PyTorch file"):
        open_torch_file(write_archive(tmp_path / "model.bin", entries))


def test_training_state_and_the_old_format_are_told_apart(tmp_path):
    with pytest.raises(CheckpointError, match="is not a dictionary of tensors"):
        open_torch_file(write_archive(tmp_path / "new.bin", {"data.pkl": pickle.dumps({"epoch": 3}, 2)}))
    (tmp_path / "old.bin").write_bytes(pickle.dumps({}, 2))
    with pytest.raises(CheckpointError, match="is a bare pickle"):
        open_torch_file(tmp_path / "old.bin")


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        removed = rng.choice([1, 1, 1, 0, 8])
        data[at : at + removed] = rng.choice([rng.randbytes(removed), data[other : other + rng.randint(0, 8)]])
    return bytes(data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of escapes in what happens to parse as an old string
@pytest.mark.parametrize("rounds", [600, pytest.param(30_000, marks=pytest.mark.exhaustive)])
def test_mutated_files_are_read_or_refused_in_one_line(rounds, tmp_path):
    rng, path, refusals = random.Random(0), tmp_path / "model.bin", 0
    with zipfile.ZipFile(SAVED) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    for round_ in range(rounds):
        if round_ % 2:
            write_archive(path, entries | {"data.pkl": mutate(rng, entries["data.pkl"])})
        else:
            path.write_bytes(mutate(rng, SAVED.read_bytes()))
        try:
            for tensor in open_torch_file(path).values():
                if math.prod(max(size, 1) for size in tensor.shape) < 10_000:  # a model would have checked the shape
                    assert tensor.read().shape == tensor.shape
        except CheckpointError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert rounds / 2 < refusals < rounds
