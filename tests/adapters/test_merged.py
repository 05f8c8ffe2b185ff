"""An adapter's folder as the model, against PEFT."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx
from jaxinfer_convert import CheckpointError, locate

from jaxinfer import LLM, load_model
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.models.trainable import plain_decoder
from tests.convert.mock_hub import files_of, mock_hub
from tests.reference import adapters, tiny
from tests.reference.adapters import CASES, PROMPT, ROWS
from tests.tiers import tiers

SMALL = {"dtype": "float32", "max_model_len": 32, "max_step_tokens": 16, "max_num_seqs": 1}
run = nnx.jit(lambda model, ids: model(ids))


def logits_of(folder, **options):
    return run(load_model(folder, **options), np.array([PROMPT]))[0, ROWS]


def merged_tensors(folder, **options):
    config = read_config(files := locate(folder, **options))
    plain_decoder(config, weights := open_weights(files, config), "float32")
    return {name: tensor.read(dtype=np.float32) for name, tensor in weights.taken.items()}


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "case", tiers(CASES, quick=("patterns", "dora", "ends"), slow=("tied_ends", "saved", "tokens", "biases", "experts"))
)
def test_logits_equal_pefts(case):
    np.testing.assert_allclose(logits_of(adapters.folder(case)), adapters.expected(case), atol=2e-3)


@pytest.mark.parametrize("case", tiers(["dora", "grown", "experts", "transposed_experts"]))
def test_on_a_sharded_base(case):
    with LLM(adapters.folder(case), **SMALL, tp=2, ep=2 if "experts" in case else 1) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT)[ROWS], adapters.expected(case), atol=2e-3)


def test_an_anchored_pattern_counts_from_a_decoder_that_was_adapted_by_itself(tmp_path):
    config = adapters.config("patterns") | {"alpha_pattern": {r"^layers\.0.*proj": 3}}
    weights = {name.replace(".model.layers", ".layers"): value for name, value in adapters.tensors("patterns").items()}
    folder = adapters.write(tmp_path, config, weights)
    assert_same_weights(merged_tensors(folder), merged_tensors(adapters.folder("patterns")))


@pytest.mark.parametrize("older", ["a pair for each expert", "swapped axes"])
def test_older_layouts_of_experts_give_the_same_weights(older, tmp_path):
    config, stored, rank = adapters.config("experts"), adapters.tensors("experts"), 4
    weights = {name: value for name, value in stored.items() if ".experts." not in name}
    for name in [name for name in stored if ".experts." in name and "lora_A" in name]:
        a, b = stored[name], stored[name.replace("lora_A", "lora_B")]
        count = len(a) // rank
        pairs = [(a[rank * expert :][:rank], b[:, expert::count]) for expert in range(count)]
        if older == "swapped axes":
            weights[name] = np.concatenate([b.T for _, b in pairs])
            weights[name.replace("lora_A", "lora_B")] = np.stack([a.T for a, _ in pairs], -1).reshape(-1, len(a))
            continue
        home, parts = name.partition(".mlp.")[0], ("w1", "w3") if "base_layer" in name else ("w2",)
        for expert, (a, b) in enumerate(pairs):
            for part, rows in zip(parts, np.split(b, len(parts)), strict=True):
                module = f"{home}.block_sparse_moe.experts.{expert}.{part}"
                weights |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": rows}
    folder = adapters.write(tmp_path, config | {"peft_version": "0.17.1"}, weights)
    assert_same_weights(merged_tensors(folder), merged_tensors(adapters.folder("experts")))


@pytest.mark.parametrize("to", tiers(["safetensors", "orbax"], quick=["safetensors"], slow=["orbax"]))
def test_convert_writes_the_merged_model(to, tmp_path):
    convert(adapters.folder("grown"), tmp_path / "out", to=to)
    assert not (tmp_path / "out" / "adapter_config.json").exists()
    assert_same_weights(merged_tensors(tmp_path / "out"), merged_tensors(adapters.folder("grown")))


@pytest.mark.slow
def test_a_quantised_base_gains_the_float_term_and_is_not_rounded_again(tmp_path):
    convert(tiny.checkpoint("llama"), base := tmp_path / "int4", quantize="int4")
    folder = adapters.folder("some_layers")
    floats, rounded, merged = merged_tensors(tiny.checkpoint("llama")), merged_tensors(base), merged_tensors(folder)
    expected = {name: rounded[name] + (merged[name] - floats[name]) for name in floats}
    assert_same_weights(merged_tensors(folder, base_model=str(base)), expected)


@pytest.mark.slow
def test_an_adapter_on_the_hub_fetches_its_base_at_the_revision_that_it_names(tmp_path):
    config = adapters.config("plain") | {"base_model_name_or_path": "test/base", "revision": "v1"}
    folder = adapters.write(tmp_path / "adapter", config, adapters.tensors("plain"))
    line = [sys.executable, "-m", "jaxinfer_serving", "convert", "test/adapter", "--to", "safetensors"]
    with mock_hub() as hub:
        hub.publish("test/base", files_of(tiny.checkpoint("llama")), "v1")
        hub.publish("test/base", files_of(tiny.checkpoint("qwen2")))
        hub.publish("test/adapter", files_of(folder))
        subprocess.run([*line, tmp_path / "out"], env=os.environ | hub.environment(tmp_path), check=True)
    assert_same_weights(merged_tensors(tmp_path / "out"), merged_tensors(adapters.folder("plain")))


@pytest.mark.exhaustive
def test_quantize_rounds_the_merged_weights(tmp_path):
    convert(adapters.folder("tied_ends"), tmp_path / "merged")
    convert(tmp_path / "merged", tmp_path / "later", quantize="int8")
    convert(adapters.folder("tied_ends"), tmp_path / "at_once", quantize="int8")
    assert_same_weights(merged_tensors(tmp_path / "at_once"), merged_tensors(tmp_path / "later"))


def test_a_base_that_is_gone_is_named_and_can_be_replaced(tmp_path):
    config = adapters.config("plain") | {"base_model_name_or_path": str(tmp_path / "gone")}
    folder = adapters.write(tmp_path / "adapter", config, adapters.tensors("plain"))
    with pytest.raises(CheckpointError, match=r"no folder .*gone\. --base-model"):
        locate(folder)
    base, expected = str(tiny.checkpoint("llama")), merged_tensors(adapters.folder("plain"))
    assert_same_weights(merged_tensors(folder, base_model=base), expected)
    with pytest.raises(CheckpointError, match="is for an adapter"):
        locate(base, base_model=base)

    shutil.copytree(base, folder, dirs_exist_ok=True)
    assert_same_weights(merged_tensors(folder), expected)
    (folder / "adapter_model.safetensors").unlink()  # what merging leaves behind
    assert locate(folder).folder == folder


def test_the_adapters_tokenizer_and_template_go_before_the_bases(tmp_path):
    base, folder = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "base"), tmp_path / "adapter"
    shutil.copytree(adapters.folder("plain"), folder)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        (base / name).write_text("{}")
    (folder / "tokenizer.model").touch()
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "mine"}))
    found = {path.name for path in locate(folder, base_model=str(base)).folder.glob("[tcg]*")}
    assert found == {"config.json", "generation_config.json", "tokenizer.model", "tokenizer_config.json"}


Q = "base_model.model.model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    ("settings", "tensors", "named"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type 'IA3'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"arrow_config": {"top_k": 1}}, {}, "arrow_config"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa_niter_4"),
        ({"r": 8}, {}, "the rank 8"),
        ({"lora_alpha": "big"}, {}, "damaged adapter_config.json"),
        ({"use_dora": True}, {}, "no lora_magnitude_vector"),
        ({}, {Q + "lora_B.weight": np.ones((60, 4), np.float32)}, r"\[60, 64\], and not \[64, 64\]"),
        ({}, {Q + "lora_B.weight": np.full((64, 4), np.nan, np.float32)}, "not finite"),
        ({}, {Q + "lora_B.bias": np.ones(64, np.float32)}, "q_proj.bias, which its base does not have"),
        ({}, {Q + "lora_E.weight": np.ones(4, np.float32)}, "lora_E"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(settings, tensors, named, tmp_path):
    adapters.write(tmp_path, adapters.config("plain") | settings, adapters.tensors("plain") | tensors)
    with pytest.raises(CheckpointError, match=named):
        merged_tensors(tmp_path)
