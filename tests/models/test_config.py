import json
import re

import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.layers.rope import LinearScaling, Rope
from jaxinfer.models import read_config
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS


@pytest.fixture
def read(tmp_path):
    def read(config, without=(), **changes):
        values = {key: value for key, value in (config | changes).items() if key not in without}
        (tmp_path / "config.json").write_text(json.dumps(values))
        return read_config(tmp_path)

    return read


@pytest.mark.parametrize("name", [name for name in tiny.NAMES if not name.startswith(("xverse", "yi_vl", "kimi"))])
def test_config_as_transformers_5_saves_it_means_the_same(name, read):
    new = tiny.manifest(name)["new_config"]
    assert "rope_parameters" in new or "layers_block_type" in new
    # It echoes the old keys that it was given, which a file that it wrote from scratch would not have.
    old_keys = ("rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern")
    assert read(new, without=old_keys) == read(CONFIGS[name])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_and_crlf_change_nothing(encoding, read, tmp_path):
    plain = read(CONFIGS["llama"])
    text = json.dumps(CONFIGS["llama"], indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_config(tmp_path) == plain


def test_absent_window_is_mistrals_default_and_null_is_none(read):
    assert read(CONFIGS["mistral"], without=["sliding_window"]).window == 4096
    assert read(CONFIGS["mistral"], sliding_window=None).window is None
    assert read(CONFIGS["mixtral"]).window is None


def test_qwen_window_counts_only_when_switched_on(read):
    assert read(CONFIGS["qwen2"]).sliding_layers == {1}
    assert read(CONFIGS["qwen2"], use_sliding_window=False).sliding_layers == set()


def test_layer_types_win_over_the_familys_rule(read):
    assert read(CONFIGS["gpt_oss"], layer_types=["full_attention", "sliding_attention"]).sliding_layers == {1}


def test_yarn_added_by_hand_lengthens_the_context(read):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert read(tiny.manifest("qwen3")["new_config"], rope_scaling=yarn).max_positions == 1024


def test_xverse_renormalises_unless_told_not_to(read):
    assert read(CONFIGS["xverse_moe"]).experts.renormalise
    assert not read(CONFIGS["xverse_moe"], norm_topk_prob=False).experts.renormalise
    assert read(CONFIGS["xverse_moe"], architectures=["XverseMoeForCausalLM"]) == read(CONFIGS["xverse_moe"])


@pytest.mark.parametrize("count", [None, 0])
def test_xverse_without_experts_is_dense(count, read):
    assert read(CONFIGS["xverse_moe"], num_experts=count).num_experts == 0


def test_multimodal_gemma_takes_the_defaults_of_transformers(read):
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = read({"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text})
    assert (config.heads, config.kv_heads, config.head_dim, config.vocab_size) == (8, 4, 256, 262208)
    assert (config.rope, config.sliding_rope) == (Rope(256, 1e6, LinearScaling(8.0)), Rope(256, 1e4))
    assert set(range(34)) - config.sliding_layers == {5, 11, 17, 23, 29}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"architectures": ["MambaForCausalLM"]}, "architecture 'MambaForCausalLM' is not supported"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "Classification' is not supported"),
        ("llama", {"architectures": ["BertModel"]}, "'BertModel' is not supported"),
        ("llama", {"architectures": ["LlamaModel"], "is_causal": False}, "bidirectional"),
        ("llama", {"architectures": None, "model_type": "bert"}, "model_type 'bert' is not supported"),
        ("llama", {"rope_scaling": {"type": "spiral", "factor": 2}}, "rope_type is 'spiral', but must be"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor is missing"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ("llama", {"hidden_act": "tanh"}, "hidden_act is 'tanh'"),
        ("llama", {"hidden_size": "64"}, "hidden_size is '64', but must be a positive integer"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"vocab_size": None}, "vocab_size is missing"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ("llama", {"num_key_value_heads": 3}, "3 key-value heads do not divide 4"),
        ("llama", {"head_dim": 15}, "heads of size 15"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of 4 experts"),
        ("deepseek_v3", {"n_group": 3}, "2 of 3 groups do not suit 16 experts"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 2}, "layer_types must list"),
        ("gemma3", {"use_bidirectional_attention": True}, "is an encoder"),
        ("yi_vl", {"mm_vision_tower": "../elsewhere"}, "not a path inside the model's folder"),
        ("yi_vl", {"mm_vision_tower": "/elsewhere"}, "not a path inside the model's folder"),
        ("yi_vl", {}, "vit/clip/config.json is missing"),
    ],
)
def test_bad_config_gets_one_line_naming_the_cause(name, changes, message, read):
    with pytest.raises(CheckpointError, match=re.escape(message)) as error:
        read(CONFIGS[name], **changes)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("text", "message"), [('{"a": ', "is not valid JSON"), ("[]", "must hold a JSON object")])
def test_config_that_is_no_json_object_is_refused(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        read_config(tmp_path)


def test_multimodal_gemma_may_be_untied_at_the_top_level(read):
    config = {"model_type": "gemma3", "text_config": {"hidden_size": 64}}
    assert read(config).tied and not read(config, tie_word_embeddings=False).tied
