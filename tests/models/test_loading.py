"""Every layout of one model gives the same parameters, and a checkpoint that differs from its config is refused."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jaxinfer_convert import CheckpointError

from jaxinfer.errors import InvalidOption
from jaxinfer.models import read_config
from tests.convert.writers import write_shards, write_torch_file
from tests.models.params import assert_same_params, build, lazy_params
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS, TOWER, TOWER_FOLDER


def fused(name):
    """The tensors as transformers 5 holds them in memory, with one for all of a layer's experts."""
    old, new = tiny.tensors(name), {}
    for key, shape in tiny.manifest(name)["fused_shapes"].items():
        layer = re.match(r"model\.layers\.\d+\.", key)[0]

        def pop(ending, layer=layer, shape=shape):
            names = [each for each in old if each.startswith(layer) and re.search(ending + r"\.weight$", each)]
            names.sort(key=lambda each: [int(number) for number in re.findall(r"\d+", each)])
            return np.stack([old.pop(each) for each in names]).reshape(shape[0], -1, shape[-1])

        if key.endswith("gate_up_proj"):
            parts = ["input_linear"] if name == "granitemoe" else [r"\d\.(gate_proj|w1)", r"\d\.(up_proj|w3)"]
            new[key] = np.concatenate([pop(part) for part in parts], axis=1)
        elif key.endswith("down_proj"):
            new[key] = pop(r"(output_linear|\d\.down_proj|\d\.w2)")
        else:
            new[key] = pop(r"(router\.layer|moe\.gate)").reshape(shape)
    return old | new


@pytest.mark.parametrize(
    "name", ["granitemoe", "qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "deepseek_v2", "deepseek_v3"]
)
def test_fused_experts_load_as_the_published_layout_does(name, tmp_path):
    assert_same_params(tiny.write_folder(tmp_path, CONFIGS[name], fused(name)), tiny.checkpoint(name), ep=2, tp=2)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_shards_load_as_one_file_does(file, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["xverse_moe"]))
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(40, np.float32)}
    write_shards(tmp_path, file, tiny.tensors("xverse_moe") | extra)
    assert_same_params(tmp_path, tiny.checkpoint("xverse_moe"), ep=2, tp=2)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_tied_table_may_be_stored_under_either_name_or_both(names, tmp_path):
    tensors = tiny.tensors("llama_tied")
    tensors |= dict.fromkeys(names, tensors.pop("model.embed_tokens.weight"))
    assert_same_params(tiny.write_folder(tmp_path, CONFIGS["llama_tied"], tensors), tiny.checkpoint("llama_tied"))


def test_deepseeks_extra_prediction_layer_is_dropped(tmp_path):
    tensors = tiny.tensors("deepseek_v3") | {"model.layers.2.eh_proj.weight": np.ones((4, 4), np.float32)}
    assert_same_params(tiny.write_folder(tmp_path, CONFIGS["deepseek_v3"], tensors), tiny.checkpoint("deepseek_v3"))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma_loads_as_its_text_model(prefix, tmp_path):
    config = {"model_type": "gemma3", "text_config": CONFIGS["gemma3"]}
    tensors = {prefix + name.removeprefix("model."): value for name, value in tiny.tensors("gemma3").items()}
    tensors["vision_tower.vision_model.post_layernorm.weight"] = np.ones(4, np.float32)
    assert_same_params(tiny.write_folder(tmp_path, config, tensors), tiny.checkpoint("gemma3"))


@pytest.fixture
def yi_vl(tmp_path):
    """A copy whose tower has no weights, and those weights."""
    shutil.copytree(tiny.checkpoint("yi_vl"), tmp_path, dirs_exist_ok=True)
    (tmp_path / TOWER_FOLDER / "model.safetensors").unlink()
    entry = tiny.manifest("yi_vl")
    tower = tiny.draw(CONFIGS["yi_vl"], entry["tower_shapes"], entry["seed"])
    return tmp_path, {f"vision_model.{name}": value for name, value in tower.items()}


def test_tower_as_published_wins_over_the_copy_in_the_main_shards(yi_vl):
    folder, tower = yi_vl
    (folder / TOWER_FOLDER / "config.json").write_text(json.dumps({"model_type": "clip", "vision_config": TOWER}))
    write_torch_file(folder / TOWER_FOLDER / "pytorch_model.bin", tower | {"logit_scale": np.ones((), np.float32)})
    copy = {f"model.vision_tower.vision_tower.{name}": -value for name, value in tower.items()}
    assert_same_params(
        tiny.write_folder(folder, CONFIGS["yi_vl"], tiny.tensors("yi_vl") | copy), tiny.checkpoint("yi_vl")
    )


def test_copy_of_the_tower_serves_when_its_folder_has_no_weights(yi_vl):
    folder, tower = yi_vl
    copy = {f"model.vision_tower.vision_tower.{name}": value for name, value in tower.items()}
    assert_same_params(
        tiny.write_folder(folder, CONFIGS["yi_vl"], tiny.tensors("yi_vl") | copy), tiny.checkpoint("yi_vl")
    )


def test_preprocessor_config_gives_the_pixel_statistics(yi_vl):
    folder, _ = yi_vl
    (folder / TOWER_FOLDER / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.25, 0]}')
    vision = read_config(folder).vision
    assert (vision.mean, vision.image_size, vision.most_tokens) == ((0.5, 0.25, 0), 28, 16)
    assert vision.framing.background == (127, 63, 0)


EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("qwen3_moe", EXPERT, None, "lacks the tensor {}"),
        ("qwen3_moe", "lm_head.weight", None, "lacks the tensor {}"),
        ("qwen3_moe", EXPERT, np.ones((64, 25), np.float32), r"{} .* \[64, 25\], but config.json implies \[25, 64\]"),
        ("qwen3_moe", EXPERT, np.ones((25, 64), np.int8), "{} .* has the type int8"),
        ("qwen3_moe", EXPERT.replace("5", "8"), np.ones((25, 64), np.float32), "unexpected tensor {}"),
        ("llama", "model.layers.0.self_attn.q_proj.bias", np.ones(64, np.float32), "unexpected tensor {}"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj", np.ones(3, np.float32), r"{} .* implies \[4, 64, 74\]"),
    ],
)
def test_missing_unexpected_or_misshapen_tensor_is_named(name, tensor, value, message, tmp_path):
    tensors = {key: each for key, each in (tiny.tensors(name) | {tensor: value}).items() if each is not None}
    with pytest.raises(CheckpointError, match=message.format(tensor)):
        build(tiny.write_folder(tmp_path, CONFIGS[name], tensors))


def test_ep_that_does_not_divide_the_experts_says_what_would():
    with pytest.raises(InvalidOption, match="ep=3 does not divide 8 experts; use 1, 2, 4 or 8"):
        build(tiny.checkpoint("granitemoe"), ep=3)


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3", "yi_vl"])
def test_abstract_weights_declare_what_real_ones_do(name):
    def declared(abstract):
        params = lazy_params(build(tiny.checkpoint(name), 2, 2, jnp.bfloat16, abstract))
        return {path: (lazy.shape, lazy.dtype, lazy.spec, lazy.role) for path, lazy in params.items()}

    assert declared(abstract=True) == declared(abstract=False)


def test_routers_and_norms_stay_in_float32():
    params = lazy_params(build(tiny.checkpoint("granitemoe"), dtype=jnp.bfloat16))
    wide = {name for name, lazy in params.items() if lazy.dtype == np.float32}
    assert wide == {name for name in params if "norm" in name or "router" in name}


def test_fused_params_know_their_pytorch_paths():
    params = lazy_params(build(tiny.checkpoint("mixtral"), tp=2))
    assert params["layers.1.attention.qkv.weight"].paths == tuple(f"model.layers.1.self_attn.{x}_proj" for x in "qkv")
    down = tuple(f"model.layers.0.block_sparse_moe.experts.{expert}.w2" for expert in range(4))
    assert params["layers.0.mlp.experts.down"].paths == down


@pytest.mark.parametrize(("name", "alike"), [("xverse_moe", True), ("olmoe", True), ("gemma3", False)])
def test_layers_have_equal_graphs_exactly_when_they_are_alike(name, alike):
    first, second = map(nnx.graphdef, build(tiny.checkpoint(name), tp=2).layers)
    assert (len({first, second}) == 1) == alike
