"""Exporting gives back the checkpoint that a folder came from, as the safetensors library reads it."""

import numpy as np
import pytest
from jaxinfer_convert import CheckpointError, read_json, resolve, safetensors_file
from jaxinfer_serving.cli.commands import build_parser
from safetensors.numpy import load_file

from jaxinfer.errors import InvalidOption
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.models.trainable import plain_decoder
from tests.models.params import lazy_params
from tests.reference import adapters, tiny, tiny_quantized, vision
from tests.reference.tiny_configs import CONFIGS
from tests.tiers import tiers


def stored(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name], array, err_msg=name, strict=True)


def floats(folder):
    config = read_config(folder)
    decoder = plain_decoder(config, open_weights(folder, config), "float32")
    return {name: lazy.read() for name, lazy in lazy_params(decoder).items()}


@pytest.mark.parametrize("name", tiers([name for name in tiny.NAMES if name != "yi_vl"], ["gpt_oss", "qwen3_next"]))
def test_a_converted_folder_becomes_its_checkpoint_again(name, tmp_path):
    mapping = convert(tiny.checkpoint(name), tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "out", to="safetensors")
    kept = {key: array for key, array in tiny.tensors(name).items() if f"{key} -> dropped" not in mapping}
    assert_same(stored(tmp_path / "out"), kept)
    assert read_config(tmp_path / "out") == read_config(tmp_path / "orbax")


@pytest.mark.parametrize("name", tiers(vision.CASES, slow=["gemma3"]))
def test_a_vision_tower_goes_along(name, tmp_path):
    convert(vision.checkpoint(name), tmp_path, to="safetensors")
    assert_same(stored(tmp_path), vision.tensors(name))


def test_the_command_writes_files_of_bounded_size_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "SHARD_BYTES", 200_000)
    monkeypatch.setattr(safetensors_file, "_WRITE_BYTES", 5000)
    fused = tiny.draw(CONFIGS["qwen3_moe"], tiny.manifest("qwen3_moe")["fused_shapes"], seed=1)
    fused |= {name: array for name, array in tiny.tensors("qwen3_moe").items() if ".experts." not in name}
    source, out = tiny.write_folder(tmp_path / "source", CONFIGS["qwen3_moe"], fused), tmp_path / "out"
    args = build_parser().parse_args(["convert", str(source), str(out), "--to", "safetensors"])
    args.run(args)
    assert_same(stored(out), fused)
    files = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    sizes = [[array.nbytes for array in arrays.values()] for arrays in files.values()]
    assert len(files) > 1 and all(sum(each) <= 200_000 or len(each) == 1 for each in sizes)
    index = read_json(out / "model.safetensors.index.json")
    assert index["weight_map"] == {name: file for file, arrays in files.items() for name in arrays}


@pytest.mark.parametrize("name", ["gptq", "mxfp4"])
def test_quantised_weights_become_the_floats_that_they_stand_for(name, tmp_path):
    convert(tiny_quantized.checkpoint(name), tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "out", to="safetensors")
    assert read_config(tmp_path / "out").scheme is None
    assert_same(floats(tmp_path / "out"), floats(tiny_quantized.checkpoint(name)))


def test_a_head_that_training_untied_is_untied_in_the_config(tmp_path):
    weights = tiny.tensors("llama_tied")
    weights["lm_head.weight"] = 2 * weights["model.embed_tokens.weight"]
    source = tiny.write_folder(tmp_path / "source", CONFIGS["llama_tied"] | {"dtype": "float16"}, weights)
    convert(source, tmp_path / "out", to="safetensors")
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["tie_word_embeddings"], config["dtype"]) == (False, weights["lm_head.weight"].dtype.name)


def test_what_transformers_could_not_load_is_refused(tmp_path):
    with pytest.raises(InvalidOption, match="quantize=int8"):
        convert(tiny.checkpoint("llama"), tmp_path, to="safetensors", quantize="int8")
    with pytest.raises(CheckpointError, match="vision tower from the subfolder"):
        convert(tiny.checkpoint("yi_vl"), tmp_path, to="safetensors")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("case", tiers(adapters.CASES, ["tied_ends"]))
def test_an_adapter_is_exported_merged(case, tmp_path):
    convert(adapters.folder(case), tmp_path, to="safetensors")
    assert_same(floats(tmp_path), floats(resolve(adapters.folder(case))))
