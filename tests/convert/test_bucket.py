"""Models in a bucket, which is always the one in memory."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError, resolve

from jaxinfer import LLM
from jaxinfer.models.convert import convert
from tests.convert.mock_hub import files_of
from tests.convert.test_hub import CLUTTER, NEEDED
from tests.reference import tiny
from tests.serving.servers import ROOT

MODEL = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"first"}


def model_files(folder):
    return {name: content for name, content in files_of(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("converted", [False, True], ids=["safetensors", "converted"])
def test_a_model_in_a_bucket_gives_the_reference_logits(store, tmp_path, converted):
    url = store.upload("bucket/source", files_of(tiny.checkpoint("llama")))
    if converted:
        convert(url, tmp_path / "converted")
        url = store.upload("bucket/converted", files_of(tmp_path / "converted"))
    expected = tiny.expected("llama")
    with LLM(url, dtype="float32", tp=1, progress=True) as llm:
        np.testing.assert_allclose(llm.logits(expected.prompt), expected.logits, atol=2e-3)


@pytest.mark.parametrize("repo", NEEDED)
def test_only_the_needed_objects_are_copied_and_only_once(store, repo):
    needed = {name: text.encode() for name, text in NEEDED[repo].items()}
    url = store.upload(repo, {name: text.encode() for name, text in CLUTTER.items()} | needed)
    assert model_files(resolve(url)) == model_files(resolve(f"{url}/")) == needed
    assert len(store.downloads) == len(needed)


def test_the_copy_follows_objects_that_are_replaced_or_removed(store):
    url = store.upload("bucket/model", MODEL)
    resolve(url)
    store.upload("bucket/model", {"model.safetensors": b"other"})  # of the same size
    del store.objects["bucket/model/tokenizer.json"]
    assert model_files(resolve(url)) == {"config.json": b"{}", "model.safetensors": b"other"}
    assert store.downloads.count("config.json") == 1


def test_models_of_the_same_name_in_two_buckets_are_kept_apart(store):
    assert resolve(store.upload("one/model", MODEL)) != resolve(store.upload("two/model", MODEL))


def test_a_transfer_cut_short_leaves_no_file_and_is_made_again(store, monkeypatch):
    url = store.upload("bucket/model", MODEL)
    folder = resolve(url, weights=False)
    with monkeypatch.context() as patch:
        patch.setattr(store, "get_file", lambda _, target: open(target, "w").close())
        with pytest.raises(CheckpointError, match=r"arrived with 0 bytes.*run the command again"):
            resolve(url)
    assert not (folder / "model.safetensors").exists()
    (folder / ".partial-of-a-killed-process").mkdir()
    assert model_files(resolve(url)) == MODEL
    assert not list(folder.glob(".partial*"))


def test_loaders_that_share_the_cache_fetch_each_object_once(store, monkeypatch):
    url, get_file = store.upload("bucket/model", MODEL), store.get_file
    monkeypatch.setattr(store, "get_file", lambda *paths: (time.sleep(0.1), get_file(*paths)))
    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(resolve, [url] * 4))  # all of them, since a loader at work has drafts in the folder
    assert [model_files(folder) for folder in folders] == [MODEL] * 4
    assert sorted(store.downloads) == sorted(MODEL)


def test_folder_markers_and_names_that_leave_the_folder_are_not_copied(store, tmp_path):
    files = {"config.json": b"{}", "jaxinfer.json": b'{"format_version": 1}', "weights/a/0": b"chunk"}
    url = store.upload("bucket/model", files | {"weights/": b"", "weights/../../../outside": b"x"})
    assert model_files(resolve(url)) == files
    assert not list(tmp_path.rglob("outside"))


def test_what_cannot_be_read_gets_the_cause_and_the_remedy(store, monkeypatch):
    with pytest.raises(CheckpointError, match=r"gs://bucket/absent has no config\.json"):
        resolve("gs://bucket/absent")
    with pytest.raises(CheckpointError, match="a URL that starts with gs://"):
        resolve("ftp://bucket/model")
    monkeypatch.setattr(store, "info", Mock(side_effect=OSError("Forbidden")))
    with pytest.raises(CheckpointError, match=r"cannot be read: Forbidden; .* credentials"):
        resolve("gs://bucket/model")
    monkeypatch.setattr(fsspec, "url_to_fs", Mock(side_effect=ImportError("Install s3fs to access S3")))
    with pytest.raises(CheckpointError, match="Install s3fs"):
        resolve("s3://bucket/model")


COMMANDS_ON_A_BUCKET = """
import sys
import fsspec
from fsspec.implementations.memory import MemoryFileSystem
from jaxinfer_serving.cli import main

class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("s3://"))

fsspec.register_implementation("s3", Bucket, clobber=True)
Bucket().pipe_file("s3://bucket/in.jsonl", b'{"prompt": [1, 2], "max_tokens": 1}')
main(["convert", *sys.argv[1:]])
main(["batch", sys.argv[2], "-i", "s3://bucket/in.jsonl", "-o", "s3://bucket/out.jsonl", "--tp", "1"])
assert Bucket().exists("s3://bucket/out.jsonl")
"""


@pytest.mark.slow
def test_tensorflow_is_not_imported_even_if_it_is_installed(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; print('TensorFlow was imported', flush=True); os._exit(1)")
    environment = {name: value for name, value in os.environ.items() if name != "EPATH_USE_TF"}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    line = [sys.executable, "-c", COMMANDS_ON_A_BUCKET, tiny.checkpoint("llama"), tmp_path / "converted"]
    child = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
