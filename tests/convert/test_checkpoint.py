import json
import re

import numpy as np
import pytest
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.checkpoint import open_checkpoint
from safetensors.numpy import save

from tests.convert.writers import write_shards

TENSORS = {name: np.full((20, 20), number, np.float32) for number, name in enumerate("abcd")}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
FILES = ["model.safetensors", "pytorch_model.bin"]


def refused(folder, message):
    with pytest.raises(CheckpointError, match=re.escape(message)) as error:
        open_checkpoint(folder)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-30]), "is truncated"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:20]), "is truncated"),
        (lambda shard: shard.write_bytes(b""), "is truncated"),
        (lambda shard: shard.write_bytes(LFS_POINTER), "is a Git LFS pointer"),
        (lambda shard: shard.write_bytes(b"GGUF\3\0\0\0"), "is in GGUF format"),
    ],
)
def test_bad_shard_is_named_with_the_cause(file, damage, message, tmp_path):
    write_shards(tmp_path, file, TENSORS)
    (shard,) = tmp_path.glob("*-00002-*")
    damage(shard)
    refused(tmp_path, f"{shard} {message}")


@pytest.mark.parametrize("file", FILES)
def test_files_that_the_index_does_not_list_are_not_opened(file, tmp_path):
    write_shards(tmp_path, file, TENSORS)
    for stray in ("training_args.bin", "consolidated.safetensors"):
        (tmp_path / stray).write_bytes(b"not weights")
    assert [tensor.read()[3, 4] for tensor in open_checkpoint(tmp_path).values()] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "../other.safetensors"}, "not a path inside the model's folder"),
        ({"a": "/other.safetensors"}, "not a path inside the model's folder"),
        ({"a": 3}, "not a path inside the model's folder"),
        ({"b": "model-00001-of-00003.safetensors"}, "lacks b, which model.safetensors.index.json places there"),
        (None, "has no weight_map"),
    ],
)
def test_bad_index_is_refused(weight_map, message, tmp_path):
    write_shards(tmp_path, "model.safetensors", TENSORS)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    refused(tmp_path, message)


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("README.md", b"", "has no weights"),
        ("model-Q4_K_M.gguf", b"GGUF", "is in GGUF format"),
        ("model-00001-of-00002.safetensors", b"", "model.safetensors.index.json is missing"),
        ("model.safetensors", b"<!DOCTYPE html><html>", "is not a safetensors file"),
        ("model.safetensors", save(TENSORS).replace(b"[20,20]", b"[20,21]"), "damaged safetensors header at"),
        ("model.safetensors", save(TENSORS).replace(b"shape", b"shap3"), "damaged safetensors header"),
        ("model.safetensors", save(TENSORS).replace(b"F32", b"C64"), "has the type 'C64'"),
    ],
    ids=range(7),
)
def test_folder_without_usable_weights_says_what_it_has(file, data, message, tmp_path):
    (tmp_path / file).write_bytes(data)
    refused(tmp_path, message)


def test_file_that_shrinks_after_it_was_opened_is_not_read_as_garbage(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(save(TENSORS))
    tensors = open_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(save(TENSORS)[:-1])
    with pytest.raises(CheckpointError, match="is truncated"):
        tensors["d"].read()
