"""What a trainer needs of `LLM`: the logprobs of what was drawn from, seeds for a group, and the cache's memory."""

import gc
import json
import queue
from contextlib import nullcontext

import jax
import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.config import DoesNotFit
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.errors import EngineError, InvalidOption, InvalidRequest
from tests.engine.driver import compilations
from tests.models.engines import TOLERANCE
from tests.reference import tiny
from tests.sampling import naive
from tests.speculation import checkpoints
from tests.tiers import tiers

EXPECTED = tiny.expected("llama")
PROMPT = EXPECTED.prompt[:7]
GREEDY = SamplingParams(temperature=0, max_tokens=len(EXPECTED.continuation))
SIZES = {"dtype": "float32", "tp": 1, "max_num_seqs": 8, "max_step_tokens": 8, "max_model_len": 64, "page_size": 4}
STAGES = [
    {},
    {"temperature": 0.7, "top_k": 3, "min_p": 0.05},  # which would be drawn from the finalists
    {"temperature": 0.2, "top_p": 0.8, "repeat_penalty": 1.3, "frequency_penalty": 0.4},
    {"logit_bias": [(5, 4.0), (6, False), (9, 6.0)], "min_tokens": 12, "stop_token_ids": [9]},
    {"logit_bias": [(5, 30.0), (7, 29.0)]},  # which repeats itself, so that drafts are accepted
    {"adaptive_target": 0.2, "adaptive_decay": 0.5, "min_p": 0.1},
    {"temperature": 0, "presence_penalty": 2},
]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny.checkpoint("llama"), **SIZES, logprobs_mode="processed_logprobs") as llm:
        yield llm


def assert_naive(llm, fields, result, allowed=None):
    choice = naive.Choice(fields, SamplingParams(**fields), PROMPT)
    positions = llm.logits(PROMPT + result.token_ids)[len(PROMPT) - 1 : -1]
    for logits, entry in zip(positions, result.logprobs, strict=True):
        mask = np.isin(np.arange(len(logits)), allowed or range(len(logits)))
        with np.errstate(divide="ignore"):
            expected = np.log(choice.distribution(logits, mask, coin=1))
        ids, values = zip(*((each.token_id, each.logprob) for each in entry.top), strict=True)
        assert len(set(ids)) == 5 and entry.logprob == pytest.approx(expected[entry.token_id], abs=TOLERANCE)
        np.testing.assert_allclose(values, expected[list(ids)], atol=TOLERANCE)
        np.testing.assert_allclose(values, np.sort(expected)[::-1][:5], atol=TOLERANCE)
        choice.accept(entry.token_id)


def sample_stages(llm, **more):
    return llm.generate(
        [PROMPT] * len(STAGES), [SamplingParams(**own, seed=3, max_tokens=12, **more) for own in STAGES]
    )


def test_processed_logprobs_are_those_of_the_naive_sampler_and_change_no_token(llm):
    results = sample_stages(llm, logprobs=5)
    for fields, result in zip(STAGES, results, strict=True):
        assert_naive(llm, fields, result)
    assert [each.token_ids for each in results] == [each.token_ids for each in sample_stages(llm)]
    (masked,) = llm.generate(PROMPT, SamplingParams(allowed_token_ids=[3, 40, 41], logprobs=5, max_tokens=4, seed=1))
    assert_naive(llm, {}, masked, allowed=[3, 40, 41])


@pytest.mark.slow
def test_speculation_gives_the_same_processed_logprobs(llm, monkeypatch):
    monkeypatch.setattr("jaxinfer.engine.config.adaptive_draft_lengths", lambda most, costly: (most,))
    options = SIZES | {"max_step_tokens": 32, "speculate": "ngram", "speculate_tokens": 2}
    with LLM(tiny.checkpoint("llama"), **options, logprobs_mode="processed_logprobs") as drafting:
        results = sample_stages(drafting, logprobs=5)
        assert drafting._pipeline.engine.stats().accepted_drafts
    for fields, result in zip(STAGES, results, strict=True):
        assert_naive(llm, fields, result)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"speculate": "ngram", "speculate_tokens": 2}, {"dp": 2}], ids=str)
def test_warm_up_compiles_all_that_processed_logprobs_need(llm, options):
    with LLM(tiny.checkpoint("llama"), **SIZES | options, logprobs_mode="processed_logprobs") as warm:
        warm.warm_up()
        with compilations() as seen:
            results = sample_stages(warm, logprobs=5)
            warm.generate(PROMPT, GREEDY)
        assert seen == []
    for fields, result in zip(STAGES, results, strict=True):
        assert_naive(llm, fields, result)


def test_a_prompts_logprobs_stay_the_models_own(llm):
    params = SamplingParams(temperature=0.5, top_k=2, max_tokens=1, prompt_logprobs=0)
    (result,) = llm.generate(PROMPT, params)
    for logits, token, place in zip(EXPECTED.logits, PROMPT[1:], result.prompt_logprobs[1:], strict=False):
        assert place[token].logprob == pytest.approx(np.log(naive.softmax(logits)[token]), abs=TOLERANCE)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", None])
def test_other_modes_are_refused(mode):
    with pytest.raises(InvalidOption, match=f"logprobs_mode={mode!r} is not supported; use raw_logprobs or processed"):
        EngineOptions(logprobs_mode=mode)


def test_choices_and_split_seeds_differ_repeatably_and_one_seed_gives_equal_rows(llm):
    def rows(prompts, params):
        return [tuple(result.token_ids) for result in llm.generate(prompts, params)]

    params = SamplingParams(seed=1, max_tokens=8, temperature=2)
    assert len(set(rows([PROMPT] * 8, params))) == 1
    choices, split = rows(PROMPT, params.replace(n=8)), rows([PROMPT] * 8, params.split(8))
    next_seed = rows([PROMPT] * 8, params.replace(seed=2).split(8))
    assert len({*choices, *split, *next_seed}) == 24
    assert (choices[:3], split[:3]) == (rows(PROMPT, params.replace(n=3)), rows([PROMPT] * 3, params.split(3)))
    assert [each.replace(seed=1) for each in params.split(2)] == [params] * 2
    assert SamplingParams(top_k=2).split(2) == [SamplingParams(top_k=2)] * 2
    with pytest.raises(InvalidRequest, match="count=-1 must"):
        params.split(-1)


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def lendable_bytes(llm):
    runner = llm._pipeline.engine._runner
    arrays = (
        runner.cache._replace(expert_counts=None),
        runner.sampler_state,
        getattr(runner.drafter_arrays, "memory", ()),
    )
    return sum(array.nbytes for array in jax.tree.leaves(arrays))


def test_sleep_waits_then_frees_the_memory_and_wake_compiles_nothing(llm):
    engine, updates = llm._pipeline.engine, queue.SimpleQueue()
    llm.generate(EXPECTED.prompt, GREEDY)
    awake, lendable = live_bytes(), lendable_bytes(llm)
    engine.submit([Request(EXPECTED.prompt, GREEDY)], updates.put)
    with compilations() as seen:
        llm.sleep()
        llm.sleep()
        assert [updates.get_nowait().token for _ in EXPECTED.continuation] == EXPECTED.continuation
        assert live_bytes() <= awake - lendable
        for call in (lambda: llm.generate(PROMPT), lambda: llm.logits(PROMPT), lambda: llm.embed(PROMPT), llm.warm_up):
            with pytest.raises(EngineError, match=r"asleep.*call wake\(\)"):
                call()
        llm.wake()
        cache, cached = engine._runner.cache, engine.stats().cached_tokens
        llm.wake()
        assert engine._runner.cache is cache
        assert llm.generate(EXPECTED.prompt, GREEDY)[0].token_ids == EXPECTED.continuation
    assert seen == [] and engine.stats().cached_tokens == cached


def test_the_weights_can_be_changed_and_saved_while_asleep(llm, tmp_path):
    original = llm.params
    llm.sleep()
    llm.update_params({"lm_head.weight": 2 * tiny.tensors("llama")["lm_head.weight"]})
    llm.save(tmp_path / "saved")
    llm.wake()
    doubled = llm.logits(EXPECTED.prompt)
    llm.update_params(original)
    np.testing.assert_allclose(doubled / 2, EXPECTED.logits, atol=TOLERANCE)
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["model_type"] == "llama"


def out_of_memory(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 byte")


def test_a_wake_without_room_keeps_nothing_and_can_be_tried_again(llm, monkeypatch):
    llm.sleep()
    asleep = live_bytes()
    for place in ((llm._pipeline.engine._runner.programs, "allocate"), (jax, "block_until_ready")):
        with monkeypatch.context() as patch, pytest.raises(DoesNotFit, match="still asleep; free some arrays"):
            patch.setattr(*place, out_of_memory)
            llm.wake()
        assert live_bytes() <= asleep
        with pytest.raises(EngineError, match="asleep"):
            llm.generate(PROMPT)
    llm.wake()
    assert llm.generate(EXPECTED.prompt, GREEDY)[0].token_ids == EXPECTED.continuation


@pytest.mark.parametrize("pair", tiers(["hybrid_mtp", "mtp"], slow=["hybrid_mtp"]))
def test_a_drafters_cache_and_recurrent_states_are_freed_and_experts_counts_go_on(pair, monkeypatch):
    monkeypatch.setattr("jaxinfer.engine.config.adaptive_draft_lengths", lambda most, costly: (most,))
    pair, expected = getattr(checkpoints, pair)(), tiny.expected("qwen3_5" if pair == "hybrid_mtp" else "deepseek_v3")
    with LLM(pair.target, **SIZES | {"ep": 1, "max_num_seqs": 1}, speculate="mtp", speculate_tokens=1) as llm:
        engine, loads = llm._pipeline.engine, []
        for watching in (nullcontext([]), compilations()):
            with watching as seen:
                llm.wake()
                assert llm.generate(expected.prompt, GREEDY)[0].token_ids == expected.continuation
                llm.sleep()
            loads.append(engine.stats().expert_load)
        asleep = live_bytes()
        llm.wake()
        assert seen == [] and live_bytes() - asleep == lendable_bytes(llm)
    if loads[0]:
        np.testing.assert_equal(loads[1].experts, {layer: 2 * load for layer, load in loads[0].experts.items()})
