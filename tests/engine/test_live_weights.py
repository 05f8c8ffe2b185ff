"""Weights into a running engine and out of it, against what loading a checkpoint with those weights gives."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxinfer_convert import CheckpointError, resolve
from safetensors.numpy import load_file

import jaxinfer
from jaxinfer.engine import live_weights
from jaxinfer.errors import InvalidOption
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.models.layout import by_path
from jaxinfer.models.trainable import plain_decoder
from tests.engine.driver import compilations
from tests.models.engines import TOLERANCE, load
from tests.models.params import assert_same_params, build, lazy_params
from tests.reference import adapters, tiny
from tests.reference.tiny_configs import CONFIGS
from tests.text.scripted import write_scripted
from tests.tiers import tiers

QUERY, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"
FAMILIES = [name for name in tiny.NAMES if name != "yi_vl"]
SHARDED = {"ep": 1, "tp": 4}  # which pads, and repeats KV heads


@pytest.fixture(scope="module")
def llama():
    with load(tiny.checkpoint("llama")) as engine:
        yield engine


@pytest.fixture
def engine(llama):
    original = llama.params
    yield llama
    llama.update_params(original)


def retrained(name, kind="shapes"):
    return tiny.draw(CONFIGS[name], tiny.manifest(name)[kind], seed=12345)


def assert_holds(engine, folder, **mesh):
    held = by_path(engine.params)
    for name, lazy in lazy_params(build(folder, **mesh, dtype=engine.engine_config.kernels.dtype)).items():
        np.testing.assert_array_equal(np.asarray(held[name]), lazy.read(), err_msg=name)


def canonical(folder):
    weights = open_weights(folder, config := read_config(folder))
    plain_decoder(config, weights, "float32")
    return weights.taken


def scattered(array):
    """Over two devices that are not the engine's first, along the last axis if that divides."""
    mesh = Mesh(jax.devices()[:1:-1], ("trainer",))
    spec = jax.P() if array.shape[-1] % 2 else jax.P(*[None] * (array.ndim - 1), "trainer")
    return jax.device_put(array, NamedSharding(mesh, spec))


@pytest.mark.parametrize("name", tiers(FAMILIES, slow=["gpt_oss", "deepseek_v3"]))
def test_a_trainers_state_and_a_checkpoints_tensors_are_arranged_for_the_mesh_and_back(name, tmp_path):
    mesh = {"ep": 2, "tp": 2} if name in ("gpt_oss", "qwen3_moe") else SHARDED
    new = tiny.write_folder(tmp_path / "new", CONFIGS[name], retrained(name))
    with load(tiny.checkpoint(name), **mesh, dtype="bfloat16") as engine:
        engine.update_params(jaxinfer.load_model(new))
        assert_holds(engine, new, **mesh)
        saved, wanted = engine.canonical_tensors(), canonical(new)
        engine.update_params(tiny.tensors(name))
        assert_holds(engine, tiny.checkpoint(name), **mesh)
    assert saved.keys() == wanted.keys()
    for key, tensor in saved.items():
        np.testing.assert_array_equal(tensor.read(), wanted[key].read(dtype=tensor.dtype), err_msg=key)


def test_one_expert_or_all_of_them_fused_can_come_from_other_devices_without_passing_the_host(tmp_path):
    name, mesh = "qwen3_moe", {"ep": 2, "tp": 2}
    fused = {key: array for key, array in retrained(name, "fused_shapes").items() if ".1.mlp.experts.down" in key}
    single = {key: array for key, array in retrained(name).items() if ".1.mlp.experts.2.up" in key or key == QUERY}
    assert (len(fused), len(single)) == (1, 2)
    kept = {key: array for key, array in tiny.tensors(name).items() if not re.search(r"1.mlp.experts.*down", key)}
    given = jax.tree.map(scattered, fused | single)
    with load(tiny.checkpoint(name), **mesh) as engine:
        jax.config.update("jax_transfer_guard", "disallow")  # for the engine's thread too
        try:
            engine.update_params(given)
        finally:
            jax.config.update("jax_transfer_guard", "allow")
        assert_holds(engine, tiny.write_folder(tmp_path, CONFIGS[name], kept | fused | single), **mesh)


@pytest.mark.parametrize("form", [nnx.state, lambda model: nnx.to_pure_dict(nnx.state(model, nnx.Param))])
def test_the_engine_keeps_its_own_copy_and_compiles_no_step(engine, form):
    expected, state = tiny.expected("llama"), form(jaxinfer.load_model(tiny.checkpoint("llama")))
    engine.update_params(retrained("llama"))
    assert np.abs(engine.logits(expected.prompt) - expected.logits).max() > 1
    engine.update_params(state)
    for leaf in jax.tree.leaves(state):
        leaf.delete()
    with compilations() as seen:
        np.testing.assert_allclose(engine.logits(expected.prompt), expected.logits, atol=TOLERANCE)
    assert seen == []


def test_each_old_leaf_is_let_go_before_the_next_is_made(llama, monkeypatch):
    old, overwritten = [], live_weights.overwritten

    def watched(array, *rest):
        assert all(each() is None for each in old)
        old.append(weakref.ref(array))
        return overwritten(array, *rest)

    llama.update_params(tiny.tensors("llama"))  # arrays that no other test holds
    gc.collect()
    monkeypatch.setattr(live_weights, "overwritten", watched)
    llama.update_params(tiny.tensors("llama"))
    assert len(old) == len(jax.tree.leaves(llama.params))


def deleted():
    array = jnp.zeros(3)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        (QUERY.replace("q_proj", "q_prj"), lambda: np.zeros(3), f"no weight .*q_prj.*nearest name is {QUERY}"),
        (QUERY, lambda: np.zeros((3, 3)), rf"{QUERY} has shape \(3, 3\), but the model needs"),
        (QUERY, lambda: np.zeros(3, np.int8), f"{QUERY} has the type int8"),
        (QUERY, lambda: [1.0], f"{QUERY} is a list"),
        (QUERY, deleted, f"{QUERY} has been deleted or donated"),
    ],
)
def test_one_bad_tensor_is_refused_by_name_and_none_is_taken(engine, name, array, message):
    with pytest.raises(InvalidOption, match=message):
        engine.update_params({NORM: retrained("llama")[NORM], name: array()})
    assert_holds(engine, tiny.checkpoint("llama"))


def test_a_whole_model_cannot_leave_some_of_the_old_weights(engine):
    model = jaxinfer.load_model(tiny.checkpoint("llama"))
    del model.decoder.layers[1]
    with pytest.raises(InvalidOption, match=r"lacks decoder\.layers\.1\."):
        engine.update_params(model)


def test_a_tied_table_has_one_value_and_a_quantised_weight_takes_no_floats():
    new = retrained("llama_tied")
    table = new["model.embed_tokens.weight"]
    with load(tiny.checkpoint("llama_tied"), quantize="int8", quantize_skip=("lm_head",)) as engine:
        engine.update_params({"model.embed_tokens.weight": table, "lm_head.weight": table.copy()})
        with pytest.raises(InvalidOption, match=r"lm_head\.weight are the same weight"):
            engine.update_params({"model.embed_tokens.weight": 2 * table, "lm_head.weight": table})
        with pytest.raises(InvalidOption, match=r"layers\.0\..*_proj is quantised"):
            engine.update_params(tiny.tensors("llama_tied"))
        np.testing.assert_array_equal(engine.params["embed"]["table"], table.astype(np.float32))


def test_saved_weights_give_the_same_logits_on_another_mesh(tmp_path):
    source, prompt = write_scripted(tmp_path / "source"), list(range(8))
    shapes = {name: array.shape for name, array in load_file(source / "model.safetensors").items()}
    new = tiny.draw(CONFIGS["llama"] | {"torch_dtype": "float32"}, shapes, seed=1)
    sizes = {"dtype": "float32", "dp": 1, "max_num_seqs": 1, "max_step_tokens": 8}
    with jaxinfer.LLM(source, tp=2, **sizes) as llm:
        llm.update_params(new)
        (source / "model.safetensors").unlink()
        llm.save(tmp_path / "saved")
        with pytest.raises(CheckpointError, match="already exists"):
            llm.save(tmp_path / "saved")
        logits, tokens = llm.logits(prompt), llm.tokenize("Two and two")
    with jaxinfer.LLM(tmp_path / "saved", tp=1, **sizes) as llm:
        np.testing.assert_allclose(llm.logits(prompt), logits, atol=TOLERANCE)
        assert llm.tokenize("Two and two") == tokens
    convert(tmp_path / "saved", tmp_path / "exported", to="safetensors")
    np.testing.assert_equal(load_file(tmp_path / "exported" / "model.safetensors"), new)


def test_a_quantised_engine_rounds_a_folders_weights_as_it_did_its_own_and_is_not_saved(tmp_path):
    new = tiny.write_folder(tmp_path, CONFIGS["llama"], retrained("llama"))
    with load(tiny.checkpoint("llama"), quantize="int4") as engine, load(new, quantize="int4") as fresh:
        engine.load_weights(new)
        jax.tree.map(np.testing.assert_array_equal, engine.params, fresh.params)
        with pytest.raises(InvalidOption, match="is quantised, and cannot be saved"):
            engine.canonical_tensors()


@pytest.mark.parametrize("case", tiers(["tied_ends", "grown", "biases", "experts"], slow=["grown"]))
def test_an_adapter_that_is_the_model_is_saved_merged(case, tmp_path):
    with jaxinfer.LLM(adapters.folder(case), dtype="float32", tp=1, dp=1, enable_lora=True) as llm:
        llm.update_params(jaxinfer.load_model(adapters.folder(case)))
        llm.save(tmp_path)
    assert_same_params(tmp_path, resolve(adapters.folder(case)))
