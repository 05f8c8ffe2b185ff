"""What the logits of the tiny checkpoints do not show: other layouts of the same weights, limits and refusals."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.drafters import open_drafter
from tests.models.engines import load
from tests.models.params import assert_same_params, build, lazy_params, loaded
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS

SPARE = np.ones(4, np.float32)


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder)


def resolve(config, **options):
    return EngineConfig.resolve(config, abstract_weights(config), EngineOptions(tp=1, **options), jax.devices())


@pytest.mark.parametrize(
    ("name", "model_type", "architecture", "prefix", "tower"),
    [
        ("gemma4", "gemma4", "Gemma4", "model.language_model.", "model.audio_tower"),
        ("gemma4_unified", "gemma4_unified", "Gemma4Unified", "model.language_model.", "model.vision_embedder"),
        ("llama4", "llama4", "Llama4", "language_model.model.", "vision_model"),
        ("kimi_k2", "kimi_k25", "KimiK25", "language_model.model.", "mm_projector"),
    ],
)
def test_multimodal_checkpoint_loads_as_its_text_model(name, model_type, architecture, prefix, tower, tmp_path):
    architectures = [f"{architecture}ForConditionalGeneration"]
    config = {"model_type": model_type, "architectures": architectures, "text_config": CONFIGS[name]}
    head = "lm_head." if prefix.startswith("model.") else "language_model.lm_head."
    renamed = {
        re.sub(r"^model\.", prefix, key).replace("lm_head.", head): each for key, each in tiny.tensors(name).items()
    }
    tiny.write_folder(tmp_path, config, renamed | {f"{tower}.norm.weight": SPARE})
    assert_same_params(tmp_path, tiny.checkpoint(name))


def test_quantisation_may_be_described_inside_text_config(tmp_path):
    text = CONFIGS["kimi_k2"] | {"quantization_config": {"quant_method": "fp8"}}
    assert read(tmp_path, {"model_type": "kimi_k25", "text_config": text}).scheme == read(tmp_path, text).scheme
    assert read_config(tmp_path).scheme is not None


def test_gemma_4_skips_the_keys_of_layers_that_share_a_cache_and_of_no_others(tmp_path):
    def with_spare(layer):
        spare = {f"model.layers.{layer}.self_attn.{name}.weight": SPARE for name in ("k_proj", "v_norm")}
        return tiny.write_folder(tmp_path, CONFIGS["gemma4"], spare | tiny.tensors("gemma4"))

    assert_same_params(with_spare(3), tiny.checkpoint("gemma4"))
    with pytest.raises(CheckpointError, match="unexpected tensor"):
        build(with_spare(2))


def test_a_layer_reads_a_shared_fp8_cache_with_its_owners_scales(tmp_path):
    scales = {f"model.layers.{layer}.self_attn.k_scale": np.float32(1 + layer) for layer in range(5)}
    tiny.write_folder(tmp_path, CONFIGS["gemma4"], tiny.tensors("gemma4") | scales)
    layers = loaded(build(tmp_path, kv_cache_dtype="fp8").layers)
    assert [layer.attention.k_scale[0] for layer in layers] == [1, 2, 3, 2, 3]


@pytest.mark.parametrize(("name", "fused"), [("llama4", "feed_forward.experts"), ("gemma4_moe", "experts")])
def test_experts_may_be_stored_one_by_one_as_quantisers_leave_them(name, fused, tmp_path):
    tensors = tiny.tensors(name)
    for prefix in [key.removesuffix(".down_proj") for key in tensors if key.endswith(f"{fused}.down_proj")]:
        gate_up, down = (tensors.pop(f"{prefix}.{part}_proj") for part in ("gate_up", "down"))
        if name == "llama4":
            gate_up, down = gate_up.swapaxes(1, 2), down.swapaxes(1, 2)
        for part, stack in zip(("gate", "up", "down"), (*np.split(gate_up, 2, axis=1), down), strict=True):
            tensors |= {f"{prefix}.{expert}.{part}_proj.weight": each for expert, each in enumerate(stack)}
    assert_same_params(tiny.write_folder(tmp_path, CONFIGS[name], tensors), tiny.checkpoint(name))


@pytest.mark.parametrize("name", ["phi3", pytest.param("minimax_m2", marks=pytest.mark.slow)])
def test_fp8_blocks_give_the_logits_of_the_floats_that_they_stand_for(name, tmp_path):
    """MiniMax's list names its router by one word, and Phi's blocks straddle the projections of a fused tensor."""
    skipped = ["gate", "e_score_correction_bias", "lm_head"]
    fp8 = {
        "quant_method": "fp8",
        "fmt": "float8_e4m3fn",
        "weight_block_size": [24, 16],
        "modules_to_not_convert": skipped,
    }
    floats, packed, rng = tiny.tensors(name), tiny.tensors(name), np.random.RandomState(0)
    for key in filter(re.compile(r"(_proj|w\d)\.weight").search, list(floats)):
        rows, columns = floats[key].shape
        scales = packed[f"{key}_scale_inv"] = rng.uniform(0.01, 0.02, (-(-rows // 24), -(-columns // 16))).astype("f4")
        spread = scales.repeat(24, axis=0).repeat(16, axis=1)[:rows, :columns]
        packed[key] = (floats[key] / spread).astype(ml_dtypes.float8_e4m3fn)
        floats[key] = packed[key].astype(np.float32) * spread

    def logits(folder, config, tensors):
        with load(tiny.write_folder(tmp_path / folder, config, tensors)) as engine:
            return engine.logits(tiny.expected(name).prompt[:8])

    ours = logits("packed", CONFIGS[name] | {"quantization_config": fp8}, packed)
    np.testing.assert_allclose(ours, logits("floats", CONFIGS[name], floats), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_attention_stops_the_context_where_it_would_begin_and_says_so(name, tmp_path):
    config = read_config(tiny.checkpoint(name))
    assert resolve(config).sizes.max_model_len == 64 and "for 64 tokens (index_topk)" in config.notices[0]
    with pytest.raises(InvalidOption, match="sparse attention is not implemented"):
        resolve(config, max_model_len=65)
    assert not read(tmp_path, CONFIGS[name] | {"index_topk": 256}).notices


@pytest.mark.parametrize("name", ["deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"])
def test_the_mtp_head_is_the_layer_after_the_last(name):
    config = read_config(tiny.checkpoint(name))
    engine_config = resolve(config, speculate="mtp")
    paths = {path for lazy in lazy_params(engine_config.drafter).values() for path in lazy.paths}
    assert {"model.layers.2.eh_proj", "model.layers.2.mlp.gate", "model.layers.2.self_attn.kv_b_proj"} <= paths


@pytest.mark.parametrize(("asked", "context", "key"), [(None, 64, "short"), (64, 64, "short"), (65, 65, "long")])
def test_long_rope_is_chosen_by_the_context_and_is_short_by_default(asked, context, key):
    engine_config = resolve(read_config(tiny.checkpoint("phi3")), max_model_len=asked)
    assert engine_config.sizes.max_model_len == context
    assert list(engine_config.model.embed.config.rope.divisors) == CONFIGS["phi3"]["rope_scaling"][f"{key}_factor"]


def test_llama_4_as_first_published_has_the_usual_layers(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
    changes = {"num_hidden_layers": 8, "no_rope_layers": [], "attn_temperature_tuning": 4, "rope_scaling": scaling}
    config = read(tmp_path, CONFIGS["llama4"] | changes)
    assert config.layers_without_rope == {3, 7} == set(range(8)) - config.sliding_layers and config.query_growth
    assert np.isfinite(config.rope.frequencies()).all()


def test_a_small_gemma_4_is_refused_as_a_draft_model():
    with pytest.raises(InvalidOption, match="per-layer embeddings"):
        open_drafter(str(tiny.checkpoint("gemma4")), read_config(tiny.checkpoint("gemma4_moe")), None)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no cache to share"),
        ("gemma4", {"global_head_dim": 24}, "no multiple of head_dim"),
        ("gemma4", {"vocab_size_per_layer_input": 7}, "differs from vocab_size"),
        ("gemma4", {"per_layer_config": {"04": {"head_dim": 32}}}, "all full layers the same heads"),
        ("gemma4", {"per_layer_config": {"04": {"hidden_size": 32}}}, "only a layer's head sizes"),
        ("gemma4_moe", {"num_key_value_heads": 3}, "3 key-value heads do not divide 8"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "sparse or dense for each of 2 layers"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "more than full attention"),
        ("phi3", {"partial_rotary_factor": 1.0}, "short_factor must list 8 positive numbers"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must list"),
        ("deepseek_v32", {"architectures": ["DeepseekV4ForCausalLM"]}, "'DeepseekV4ForCausalLM' is not supported"),
    ],
)
def test_bad_config_names_the_cause(name, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        read(tmp_path, CONFIGS[name] | changes)
