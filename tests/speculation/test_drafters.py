"""Draft models and heads. A miswired one would give the same text slowly, so their own logits are compared."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import jax
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.doctor import examination
from jaxinfer.engine import config as engine_config
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.guesser import Guesser
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.errors import InvalidOption
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.models.drafters import eagle3, open_drafter
from jaxinfer.models.fields import Fields
from jaxinfer.plan import plan, targets
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.pipeline import Pipeline
from tests.engine.driver import SMALL, compilations, greedy, run, tokens
from tests.plan import absent_tpus
from tests.reference import tiny
from tests.speculation import checkpoints
from tests.text.tiny_tokenizer import write_tokenizer

SIZES = {"page_size": 4, "max_num_seqs": 2, "max_step_tokens": 16, "speculate_tokens": 3}


@pytest.fixture(autouse=True)
def every_draft_is_checked(monkeypatch):
    monkeypatch.setattr(engine_config, "adaptive_draft_lengths", lambda most, costly: (most,))


def load(target, speculate, **options):
    return closing(Engine.load(target, EngineOptions(**SMALL | SIZES | {"speculate": speculate} | options)))


@pytest.fixture
def guesses(monkeypatch):
    """Each draft's history, the drafts before it, and its logits."""
    seen, guess = [], Guesser.guess

    def spy(self, sampler_state, logits, slots, mask, schedule, numbers):
        state, upcoming = jax.tree.map(np.array, sampler_state)
        ranks = len(state.history) // (SIZES["max_num_seqs"] + 1)
        for row in np.flatnonzero(slots >= 0):
            slot = slots[row] + row // (len(slots) // ranks) * len(state.history) // ranks
            history = state.history[slot, : state.lengths[slot, 1]]
            seen.append((history, upcoming.tokens[slot, 1 : numbers[row]], np.array(logits)[row]))
        return guess(self, sampler_state, logits, slots, mask, schedule, numbers)

    monkeypatch.setattr(Guesser, "guess", spy)
    return seen


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3", "glm4_moe", "qwen3_5"])
def test_the_reference_has_the_layers_of_transformers(name):
    expected = tiny.expected(name)
    np.testing.assert_allclose(checkpoints.reference(name).logits(expected.prompt), expected.logits, atol=2e-4)


@pytest.mark.parametrize(
    ("pair", "options"),
    [
        (checkpoints.mtp, {}),
        pytest.param(checkpoints.eagle3_original, {}, marks=pytest.mark.slow),
        pytest.param(checkpoints.glm_mtp, {"dp": 2, "dp_attention": True}, marks=pytest.mark.slow),
        pytest.param(checkpoints.hybrid_mtp, {}, marks=pytest.mark.slow),
        pytest.param(checkpoints.draft_model, {"dp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param(checkpoints.eagle3_speculators, {"tp": 2, "kernels": "gpu"}, marks=pytest.mark.exhaustive),
        pytest.param(checkpoints.eagle3_with_a_norm_for_each_tap, {"kernels": "tpu"}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_draft_logits_match_the_reference_at_every_depth(pair, options, guesses):
    """A bias leaves two ids, so that even a random drafter is often right. The first prompt takes two chunks."""
    pair, prompt = pair(), tiny.expected("qwen3").prompt
    bias = dict.fromkeys(checkpoints.KEPT_IDS[3:5].tolist(), 100)
    params = SamplingParams(seed=1, max_tokens=14, temperature=4, logit_bias=bias)
    with load(pair.target, pair.speculate, **options) as engine:
        results = run(engine, Request(prompt[:19], params), Request([300, *prompt[5:9]], replace(params, seed=2)))
    assert np.sum([updates[-1].drafts for updates in results], axis=0).min() > 1  # accepted, and rejected
    assert {len(drafts) for _, drafts, _ in guesses} == {0, 1, 2}
    for history, drafts, logits in guesses:
        np.testing.assert_allclose(logits, pair.logits(history, drafts), atol=2e-3)


@pytest.mark.slow
def test_the_target_as_its_own_draft_model_is_never_wrong_since_the_noise_is_shared():
    """Through windows, preemption and a prefix that the draft model has read for an earlier request."""
    folder, expected = tiny.checkpoint("gemma3"), tiny.expected("gemma3")
    sampled = [Request(expected.prompt[:13], SamplingParams(seed=seed, max_tokens=40, top_k=50)) for seed in (1, 2, 3)]
    with load(folder, folder, kv_cache_tokens=56, max_model_len=56, max_num_seqs=3) as engine:
        [first] = run(engine, greedy(expected.prompt))
        results = run(engine, *sampled)
        prompt_tokens = engine.stats().prompt_tokens
    assert tokens(first) == expected.continuation and len(set(tokens(results[0]))) > 10
    assert results[0][-1].cached_tokens and prompt_tokens > len(expected.prompt) + 3  # so one was preempted
    for updates in (first, *results):
        assert updates[-1].drafts.rejected == 0 and updates[-1].drafts.accepted >= len(updates) // 2


@pytest.mark.slow
@pytest.mark.parametrize("path", ["token", "state", "eagle3"])
def test_a_head_that_is_right_by_design_has_every_draft_accepted(path, tmp_path):
    with load(*checkpoints.right_by_design(path, tmp_path), max_step_tokens=8, max_num_seqs=1) as engine:
        [updates] = run(engine, greedy(checkpoints.CYCLE[:2], 13))
    assert tokens(updates) == (checkpoints.CYCLE * 3)[2:15] and updates[-1].drafts == (9, 0)


@pytest.mark.slow
@pytest.mark.parametrize("pair", [checkpoints.draft_model, checkpoints.eagle3_original])
def test_nothing_compiles_after_warm_up(pair):
    with load(*pair()[:2], speculate_tokens=2, max_step_tokens=8, max_num_seqs=1) as engine:
        engine.warm_up()
        with compilations() as seen:
            sampled = Request([5] * 21, SamplingParams(seed=1, max_tokens=9, min_tokens=3, top_p=0.9))
            results = run(engine, greedy([7, 8, 9]), sampled)
    assert seen == [] and all(updates[-1].drafts for updates in results)


def test_a_drafters_weights_and_cache_come_out_of_the_memory_budget():
    pair = checkpoints.draft_model()
    config = read_config(pair.target)

    def resolve(**options):
        options = EngineOptions(tp=1, max_num_seqs=32, max_step_tokens=32, **options)
        return engine_config.EngineConfig.resolve(config, abstract_weights(config), options, jax.devices(), 10**7)

    plain, drafting = resolve(), resolve(speculate=pair.speculate)
    assert drafting.sizes.blocks < plain.sizes.blocks and drafting.cache_bytes < plain.cache_bytes < 10**7


def test_the_logits_of_a_full_batch_with_every_draft_come_out_of_the_memory_budget():
    config = replace(read_config(tiny.checkpoint("qwen3")), vocab_size=2048, max_positions=2**14)

    def cache_bytes(**options):
        options = EngineOptions(tp=1, **options)
        devices = absent_tpus.devices("v6e-1")
        return engine_config.EngineConfig.resolve(config, abstract_weights(config), options, devices, 2**28).cache_bytes

    assert cache_bytes() - cache_bytes(speculate="ngram", speculate_tokens=31) > 256 * 31 * 2048 * 4


def test_a_plan_that_does_not_fit_counts_the_drafter_and_offers_to_drop_it(monkeypatch, tmp_path):
    monkeypatch.setattr(targets.Target, "devices", lambda target: absent_tpus.devices(target.name))
    monkeypatch.setattr(targets, "sizes", lambda chip, sizes=targets.sizes: sizes(chip)[:1])
    monkeypatch.setattr(targets, "CHIPS", targets.CHIPS[:1])
    huge = tiny.CONFIGS["qwen3"] | {"vocab_size": 2**17}
    (tmp_path / "config.json").write_text(json.dumps(huge))
    options = EngineOptions(speculate=tmp_path, memory_fraction=0.0005, max_num_seqs=2, max_step_tokens=16)
    found = plan(tiny.checkpoint("qwen3"), "v5e-1", options)
    assert not found.fits and found.weights_bytes_per_device >= 2**17 * 64 * 2
    assert found.alternatives == ("no --speculate",)


def test_the_doctor_keeps_a_head_whose_layers_it_leaves_out_and_says_that_it_times_no_drafts(monkeypatch):
    pair = checkpoints.eagle3_original()
    monkeypatch.setattr(examination, "CPU_BYTES", 1)
    monkeypatch.setattr(examination.Examination, "rates", None)
    doctor = examination.Examination(read_config(pair.target), EngineOptions(tp=1, speculate=pair.speculate))
    assert doctor.engine_config.model_config.layers < max(doctor.engine_config.taps)
    assert "without drafts" in str(next(doctor.time_steps()))


def test_by_default_a_head_reads_a_low_a_middle_and_a_high_layer():
    fields = Fields(checkpoints.eagle3_layer(draft_vocab_size=50), tiny.scratch())
    assert eagle3.read(fields, replace(read_config(tiny.checkpoint("qwen3")), layers=32)).taps == (2, 16, 29)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 128}, "for a model with a hidden size of 128"),
        ({"num_hidden_layers": 2}, "head of 2 layers"),
        ({"eagle_config": None}, r"after \[2, 1, -1\] layers, but the model has 2"),
        ({"draft_vocab_size": 60}, r"d2t of shape \[60\]"),
        ({"speculators_model_type": "eagle"}, "supported values: eagle3"),
    ],
)
def test_a_head_that_does_not_suit_the_model_is_refused_with_the_cause(changes, message, tmp_path):
    pair = checkpoints.eagle3_original()
    file = shutil.copytree(pair.speculate, tmp_path / "head") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(CheckpointError, match=message):
        open_drafter(str(file.parent), read_config(pair.target), pair.target)


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path):
    target, draft = (shutil.copytree(tiny.checkpoint("qwen3"), tmp_path / name) for name in ("target", "draft"))
    write_tokenizer(target, added=list("ⅠⅡⅢⅣ"))
    write_tokenizer(draft, added=list("ⅣⅢⅡⅠ"))
    with pytest.raises(InvalidOption, match="another tokenizer: 4 of 263 ids differ"):
        Pipeline.load(target, EngineOptions(speculate=draft))


def test_mtp_is_refused_for_a_converted_folder(tmp_path):
    convert(checkpoints.mtp().target, tmp_path / "converted")
    with pytest.raises(InvalidOption, match="needs the original checkpoint"):
        open_drafter("mtp", read_config(tmp_path / "converted"), tmp_path / "converted")
