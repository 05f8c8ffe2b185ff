"""The families with recurrent layers against transformers, through all that the engine does with a sequence's state."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError

from benchmarks.support.shapes import write_config
from jaxinfer.engine.config import DoesNotFit, EngineConfig, weight_bytes
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.runner import Runner
from jaxinfer.errors import InvalidOption
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.convert import convert
from tests.engine import driver
from tests.engine.driver import greedy, run, tokens
from tests.engine.test_drafts import Replay
from tests.models.engines import TOLERANCE
from tests.models.params import assert_same_params
from tests.models.test_families import assert_logits
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS
from tests.tiers import tiers

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nemotron_h", {}),
        pytest.param("qwen3_next", {}, marks=SLOW),
        pytest.param("granite4", {"step": 1}, marks=SLOW),
        pytest.param("nemotron_h", {"tp": 4, "kernels": "gpu"}, marks=SLOW),  # padded heads, and groups that are spread
    ],
    ids=str,
)
def test_hybrid_matches_transformers_in_many_chunks(name, options):
    assert_logits(tiny.checkpoint(name), name, prefix_cache=False, **options)


@pytest.mark.parametrize("name", tiers(["qwen3_next", "qwen3_5", "granite4", "granite4_dense"], slow=["qwen3_5"]))
def test_converted_hybrid_matches_transformers_in_one_chunk_on_two_devices(name, tmp_path):
    convert(tiny.checkpoint(name), tmp_path / "out")
    assert_logits(tmp_path / "out", name, tp=2, step=64, prefix_cache=False)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h"])
def test_a_converted_hybrid_has_the_params_of_its_source(name, tmp_path):
    convert(tiny.checkpoint(name), tmp_path / "out")
    assert_same_params(tmp_path / "out", tiny.checkpoint(name), ep=2, tp=2)


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=SLOW), pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.exhaustive)], ids=str
)
def test_states_survive_mixed_batches_rejected_drafts_preemption_and_snapshots(options, monkeypatch):
    preempted, feedback = [], Runner.feedback
    monkeypatch.setattr(Runner, "feedback", lambda *args: preempted.append(True) or feedback(*args))
    expected = tiny.expected("qwen3_5_moe")
    script = expected.prompt + expected.continuation
    sizes = {"page_size": 4, "max_num_seqs": 3, "max_step_tokens": 16, "kv_cache_tokens": 92, "max_model_len": 56}
    with driver.load("qwen3_5_moe", drafter=Replay([script], period=3), **sizes | options) as engine:
        apart = [replace(greedy(expected.prompt), cache_salt=str(salt)) for salt in range(4 if options else 2)]
        results = run(engine, *apart)
        assert preempted
        assert min(np.sum([updates[-1].drafts for updates in results], axis=0)) > 1  # accepted, and rejected
        assert [tokens(updates) for updates in results] == [expected.continuation] * len(apart)

        starts = [41, 41, 46, 23, 22]
        results = run(engine, *(greedy(script[:start], 4, logprobs=0) for start in starts))
    assert [tokens(updates) for updates in results[:3]] == [script[start : start + 4] for start in starts[:3]]
    assert max(updates[-1].cached_tokens for updates in results) == 40
    best = jax.nn.log_softmax(expected.logits).max(axis=1).tolist()
    for start, updates in zip(starts, results, strict=True):
        assert start > 41 or updates[0].logprobs.logprob == pytest.approx(best[start - 1], abs=TOLERANCE)


def resolve(folder, memory, **options):
    config = read_config(folder)
    return EngineConfig.resolve(config, abstract_weights(config), EngineOptions(**options), jax.devices()[:1], memory)


def test_states_take_their_share_of_the_memory_and_limit_the_default_batch(tmp_path):
    folder, row = write_config(tmp_path, "qwen3-next-80b", num_hidden_layers=4, num_experts=16), 3 * 32 * 128 * 128 * 4
    roomy = resolve(folder, None)
    assert roomy.sizes.max_num_seqs == 32 and roomy.sizes.snapshots == 64
    assert 97 * row < roomy.state_bytes < 1.1 * 97 * row
    assert resolve(folder, None, prefix_cache=False).state_bytes < 1.1 * 33 * row

    weights = weight_bytes(roomy.model, roomy.mesh)
    memory = int(1.06 * weights) + 2**30
    tight = resolve(folder, memory)
    assert tight.sizes.max_num_seqs < 32 and weights + tight.state_bytes + tight.cache_bytes < memory
    with pytest.raises(DoesNotFit, match=r"recurrent states 1\.\d GB .* smaller max_num_seqs"):
        resolve(folder, memory, max_num_seqs=200)


def test_a_draft_model_with_recurrent_layers_is_refused():
    with pytest.raises(InvalidOption, match="has recurrent layers"):
        resolve(tiny.checkpoint("qwen3"), None, speculate=tiny.checkpoint("qwen3_5"))


def test_the_published_qwen3_5_wraps_the_text_model_beside_a_tower_and_a_head(tmp_path):
    weights = {name.replace("model.language_model.", "model."): each for name, each in tiny.tensors("qwen3_5").items()}
    wrapped = {name.replace("model.", "model.language_model."): each for name, each in weights.items()}
    wrapped |= dict.fromkeys(("model.visual.pos_embed.weight", "mtp.fc.weight"), np.zeros((2, 2), np.float32))
    config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    tiny.write_folder(tmp_path / "wrapped", config | {"text_config": CONFIGS["qwen3_5"]}, wrapped)
    assert_same_params(tmp_path / "wrapped", tiny.write_folder(tmp_path / "plain", CONFIGS["qwen3_5"], weights))


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("qwen3_next", {"layer_types": ["linear_attention", "sliding_attention", "x"]}, "layer_types must list"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "4 key heads or groups do not divide 6"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("granite4", {"layer_types": None}, "no layer has attention"),
        ("granite4", {"time_step_limit": [2, 1]}, "time_step_limit is"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern must give"),
        ("nemotron_h", {"hybrid_override_pattern": None}, "layers_block_type must give"),
        ("nemotron_h", {"mlp_bias": True}, "not supported together with moe_latent_size"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(name, changes, problem, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    with pytest.raises(CheckpointError, match=problem):
        read_config(tmp_path)
