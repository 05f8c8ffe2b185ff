"""Checkpoints whose config and files do not quite agree, or that other tools have written."""

import json
import logging
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.errors import InvalidOption
from jaxinfer.models import read_config
from jaxinfer.models.convert import convert
from tests.convert.writers import write_shards
from tests.models.engines import TOLERANCE, load
from tests.models.params import assert_same_params
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, caplog):
    config = CONFIGS["llama"] | {"tie_word_embeddings": True}
    folder, expected = tiny.write_folder(tmp_path / "tuned", config, tiny.tensors("llama")), tiny.expected("llama")
    with load(folder) as engine:
        np.testing.assert_allclose(engine.logits(expected.prompt), expected.logits, atol=TOLERANCE, rtol=0)
    assert caplog.text.count("has a different head, which is used") == 1
    convert(folder, tmp_path / "converted")
    assert_same_params(tmp_path / "converted", tiny.checkpoint("llama"))


@pytest.mark.parametrize("name", ["llama_tied", "gemma3"])
def test_a_head_that_differs_in_its_last_value_is_untied_and_an_equal_one_is_not(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.models.stored_head._ROWS", 7)
    tensors = tiny.tensors(name)
    head = tensors[TABLE].astype(np.float32)
    assert read_config(tiny.write_folder(tmp_path, CONFIGS[name], tensors | {HEAD: head})).tied
    head[-1, -1] += 1
    assert not read_config(tiny.write_folder(tmp_path, CONFIGS[name], tensors | {HEAD: head})).tied


def test_a_misshapen_head_is_not_dropped(tmp_path):
    tensors = tiny.tensors("llama_tied")
    with pytest.raises(CheckpointError, match=r"lm_head.weight in .* has the shape"):
        read_config(tiny.write_folder(tmp_path, CONFIGS["llama_tied"], tensors | {HEAD: tensors[TABLE][1:]}))


def test_tensors_that_stay_unread_are_named(tmp_path, caplog):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    extra = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32) for layer in range(2)}
    write_shards(tmp_path, "model.safetensors", tiny.tensors("llama") | extra)
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    del index["weight_map"][unlisted := next(iter(extra))]
    path.write_text(json.dumps(index))
    with caplog.at_level(logging.INFO, "jaxinfer"):
        convert(tmp_path, tmp_path / "out", dry_run=True)
    assert f"omits 1 of its shards' tensors, such as {unlisted}" in caplog.text
    assert "leaves 1 of the stored tensors unread: model.layers.*.self_attn.rotary_emb.inv_freq" in caplog.text


def test_dynamic_rope_is_plain_up_to_the_trained_length_and_stops_there(tmp_path, caplog):
    scaling = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}
    assert not CONFIGS["qwen3"].get("rope_scaling")
    folder = tiny.write_folder(tmp_path, CONFIGS["qwen3"] | scaling, tiny.tensors("qwen3"))
    expected = tiny.expected("qwen3")
    with load(folder) as engine:
        np.testing.assert_allclose(engine.logits(expected.prompt), expected.logits, atol=TOLERANCE, rtol=0)
    assert "for the 64 trained positions, so the context stops there" in caplog.text
    with pytest.raises(InvalidOption, match="more than the model's 64 positions"):
        load(folder, max_model_len=65)


@pytest.mark.parametrize(("quantize", "zarr3"), [(None, False), ("int4", False), (None, True)])
def test_a_tree_that_orbax_saved_again_loads(quantize, zarr3, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    convert(tiny.checkpoint("granitemoe"), first, quantize=quantize)
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("weights"))
    tree = ocp.StandardCheckpointer().restore(first / "weights")
    with ocp.PyTreeCheckpointer(use_zarr3=True) if zarr3 else ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(second / "weights", tree)
    assert (second / "weights" / "manifest.ocdbt").exists()
    assert_same_params(second, first, ep=2, tp=2)


def test_a_tree_that_was_edited_on_devices_and_saved_over_itself_loads(tmp_path):
    convert(tiny.checkpoint("llama"), tmp_path)
    by_rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    with ocp.StandardCheckpointer() as checkpointer:
        tree = jax.device_put(checkpointer.restore(tmp_path / "weights"))
        out = tree["layers"]["0"]["attention"]["out"]
        edited = (2 * np.asarray(out["weight"])).astype(jax.numpy.bfloat16)
        out["weight"] = jax.device_put(edited, by_rows)
        checkpointer.save(tmp_path / "weights", tree, force=True)
    weights = tiny.tensors("llama") | {"model.layers.0.self_attn.o_proj.weight": edited}
    assert_same_params(tmp_path, tiny.write_folder(tmp_path / "expected", CONFIGS["llama"], weights))
