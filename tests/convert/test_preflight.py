"""What is refused before the weights are downloaded, and that nothing which would load is."""

import json
import shutil
from unittest.mock import Mock

import jax
import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer import SamplingParams
from jaxinfer.engine import startup
from jaxinfer.engine.config import EngineConfig, weight_bytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.preflight import check_fit
from jaxinfer.errors import InvalidOption
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.models.loading import smallest_weights
from jaxinfer.text.pipeline import Pipeline
from tests.convert.mock_hub import files_of
from tests.reference import tiny, tiny_quantized
from tests.reference.tiny_configs import CONFIGS


def upload(store, config=None, files=None):
    changed = {"config.json": json.dumps(CONFIGS["granitemoe"] | (config or {})).encode()}
    return store.upload("bucket/model", files_of(tiny.checkpoint("granitemoe")) | changed | (files or {}))


def assert_no_weights_fetched(store):
    assert not [name for name in store.downloads if not name.endswith(".json")]


@pytest.mark.parametrize(
    ("config", "files", "options", "words"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, {}, {}, "(?i)mamba"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, {}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, {"quantize": "int8"}, "quantised already"),
        ({}, {"tokenizer.json": b"{}"}, {}, "tokenizer.json"),
        ({}, {"jaxinfer.json": b'{"format_version": 2}', "weights/a": b""}, {}, "format version 2"),
        ({}, {}, {"ep": 3}, "ep=3 does not divide"),
        ({}, {}, {"max_model_len": 10**6}, "more than the model's"),
        ({}, {}, {"kv_cache_tokens": 10**12}, "does not fit"),
        ({"vocab_size": 10**6, "hidden_size": 2**20}, {}, {}, "leaves no room"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(store, config, files, options, words):
    with pytest.raises(ValueError, match=words):
        Pipeline.load(upload(store, config, files), EngineOptions(**options))
    assert_no_weights_fetched(store)


def test_an_unknown_architecture_is_refused_first_as_a_drafter_and_in_conversion(store, tmp_path):
    url = upload(store, {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"]})
    with pytest.raises(CheckpointError, match="'DeepseekV4ForCausalLM' is not supported"):
        Pipeline.load(tiny.checkpoint("llama"), EngineOptions(speculate=url))
    with pytest.raises(CheckpointError, match="'DeepseekV4ForCausalLM' is not supported"):
        convert(url, tmp_path / "out")
    assert_no_weights_fetched(store)


def test_a_sampling_default_outside_the_vocabulary_is_refused_first(store):
    with pytest.raises(ValueError, match="logit_bias"):
        Pipeline.load(upload(store), defaults=SamplingParams(logit_bias={10**6: 1}))
    assert_no_weights_fetched(store)


def test_a_shard_that_was_never_uploaded_is_missed_first(store):
    index = json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).encode()
    url = upload(store, files={"model.safetensors.index.json": index, "a.safetensors": b"a"})
    del store.objects["bucket/model/model.safetensors"]
    with pytest.raises(CheckpointError, match=r"lacks b\.safetensors"):
        Pipeline.load(url)
    assert_no_weights_fetched(store)


def test_a_disk_without_room_is_refused_first_and_matters_no_more_once_the_weights_are_there(store, monkeypatch):
    url, size = upload(store), (tiny.checkpoint("granitemoe") / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", usage := Mock(return_value=Mock(total=10**9, free=size - 1)))
    for load in (Pipeline.load, lambda url: convert(url, "unused", dry_run=True)):
        with pytest.raises(CheckpointError, match=r"GB free; make room, or set XDG_CACHE_HOME"):
            load(url)
    assert_no_weights_fetched(store)
    for usage.return_value.free in (size, 0):
        assert convert(url, "unused", dry_run=True)
    assert store.downloads.count("model.safetensors") == 1


def test_convert_checks_the_model_and_the_folder_to_make_first(store, tmp_path):
    with pytest.raises(CheckpointError, match="bitsandbytes"):
        convert(upload(store, {"quantization_config": {"quant_method": "bitsandbytes"}}), tmp_path / "out")
    with pytest.raises(CheckpointError, match="already exists"):
        convert(upload(store), tmp_path)
    assert_no_weights_fetched(store)


def test_the_check_counts_on_the_memory_that_is_free(store, monkeypatch):
    monkeypatch.setattr(startup, "memory_budget", lambda *_: 10_000)
    with pytest.raises(InvalidOption, match="try quantize"):
        Pipeline.load(upload(store))
    assert_no_weights_fetched(store)


@pytest.mark.parametrize("mesh", [{"tp": 1}, {"ep": 2, "tp": 2}], ids=["one device", "four"])
@pytest.mark.parametrize("name", [name for name, case in tiny_quantized.CASES.items() if not case.options])
def test_no_quantised_checkpoint_is_smaller_than_the_check_assumes(name, mesh):
    folder = tiny_quantized.checkpoint(name)
    config = read_config(folder)
    real, assumed = (
        EngineConfig.resolve(config, weights, EngineOptions(**mesh), jax.devices())
        for weights in (open_weights(folder, config), smallest_weights(config))
    )
    assert weight_bytes(assumed.model, assumed.mesh) <= weight_bytes(real.model, real.mesh)


@pytest.mark.parametrize("name", tiny.MAIN_NAMES)
@pytest.mark.parametrize("quantization", [None, {"quant_method": "gptq", "bits": 4}], ids=["float", "gptq"])
def test_every_family_passes_the_check(name, quantization, tmp_path):
    folder = shutil.copytree(tiny.checkpoint(name), tmp_path / name)
    if quantization:
        (folder / "config.json").write_text(json.dumps(CONFIGS[name] | {"quantization_config": quantization}))
    check_fit(read_config(folder), EngineOptions(), 10**9)
    with pytest.raises(InvalidOption, match="leaves no room"):
        check_fit(read_config(folder), EngineOptions(tp=1), 10**4)


def test_quantize_skip_may_name_modules_as_only_the_checkpoint_does(store):
    """The config does not say whether experts are stored fused or one by one, and the two have different names."""
    entry = tiny.manifest("mixtral")
    shapes = {name: shape for name, shape in entry["shapes"].items() if "block_sparse_moe" not in name} | entry[
        "fused_shapes"
    ]
    weights = tiny.draw(CONFIGS["mixtral"], shapes, entry["seed"])
    folder = tiny.write_folder(tiny.scratch() / "fused-mixtral", CONFIGS["mixtral"], weights)
    options = EngineOptions(quantize="int8", quantize_skip=("gate_up_proj",), tp=1)
    Pipeline.load(store.upload("bucket/model", files_of(folder)), options).close()
    assert "model.safetensors" in store.downloads
