"""The engine on tiny checkpoints, against what transformers computes from them."""

import gc
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from jaxinfer.engine import engine as engine_module
from jaxinfer.engine import warmup
from jaxinfer.engine.request import Pooling, Request
from jaxinfer.errors import EngineError, InvalidOption, InvalidRequest, Overloaded
from jaxinfer.sampling import SamplingParams
from tests.engine.driver import compilations, greedy, load, run, tokens
from tests.reference import tiny

EXPECTED = tiny.expected("granitemoe")
PROMPT, CONTINUATION = EXPECTED.prompt, EXPECTED.continuation
LOGPROBS = log_softmax(EXPECTED.logits, axis=-1)
PROMPT_LOGPROBS = LOGPROBS[np.arange(len(PROMPT) - 1), PROMPT[1:]]


@pytest.fixture(scope="module")
def engine():
    with load() as engine:
        yield engine


def assert_right_in_a_crowd(engine):
    """The reference prompt, from several points of its own continuation, among prompts that are its prefixes."""
    resumed = [greedy(PROMPT + CONTINUATION[:skip], len(CONTINUATION) - skip) for skip in (0, 1, 5)]
    cuts = (1, 3, 17, 30)
    requests = [greedy(PROMPT[:cut], 20, logprobs=0) for cut in cuts] + resumed + [greedy(PROMPT, 0, score_prompt=True)]
    *results, (scored,) = run(engine, *requests)
    for cut, updates in zip(cuts, results, strict=False):
        assert updates[0].token == LOGPROBS[cut - 1].argmax()
        assert updates[0].logprobs.logprob == pytest.approx(LOGPROBS[cut - 1].max(), abs=2e-3)
    assert [tokens(updates) for updates in results[len(cuts) :]] == [CONTINUATION[skip:] for skip in (0, 1, 5)]
    np.testing.assert_allclose([entry.logprob for entry in scored.prompt_logprobs], PROMPT_LOGPROBS, atol=2e-3)
    assert engine.stats().cache_use == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"page_size": 1, "max_step_tokens": 13},
        pytest.param({"page_size": 64, "max_step_tokens": 128}, marks=pytest.mark.slow),
        pytest.param({"dp": 2, "ep": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_results_do_not_depend_on_chunks_pages_neighbours_or_ranks(options):
    with load(**options) as engine:
        assert_right_in_a_crowd(engine)
        np.testing.assert_allclose(engine.logits(PROMPT), EXPECTED.logits, atol=2e-3)


def test_results_do_not_depend_on_preemption():
    with load(page_size=4, kv_cache_tokens=64, prefix_cache=False) as engine:
        assert_right_in_a_crowd(engine)
        before = engine.stats().prompt_tokens
        together = run(engine, *[greedy(PROMPT[:cut], 30) for cut in (5, 6, 7, 8)])
        assert engine.stats().prompt_tokens - before > 5 + 6 + 7 + 8  # so some prompt was computed twice
        assert [tokens(each) for each in together] == [
            tokens(*run(engine, greedy(PROMPT[:n], 30))) for n in (5, 6, 7, 8)
        ]


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_windows_give_pages_back_and_the_prefix_cache_stays_right(name):
    expected = tiny.expected(name)
    whole = expected.prompt + expected.continuation
    with load(name, page_size=2, kv_cache_tokens=40, max_model_len=len(whole), max_num_seqs=1) as engine:
        assert len(whole) > engine.sizes.kv_cache_tokens
        first, again = run(engine, greedy(expected.prompt, 6)), run(engine, greedy(whole[:-6], 6))
        assert tokens(*first) + tokens(*again) == expected.continuation
        assert again[0][0].cached_tokens >= len(expected.prompt)
        np.testing.assert_allclose(engine.logits(expected.prompt), expected.logits, atol=2e-3)


def test_a_request_with_logprobs_may_end_on_a_stop_token_while_the_next_step_is_in_flight(engine):
    (stopped,) = run(engine, greedy(PROMPT, logprobs=1, stop_token_ids=[CONTINUATION[2]]))
    assert stopped[-1].finish_reason == "stop" and all(update.logprobs for update in stopped)
    (later,) = run(engine, greedy(PROMPT))
    assert tokens(later) == CONTINUATION[:12]


def test_a_likeliest_token_has_one_logprob_however_the_device_rounds(engine, monkeypatch):
    score = engine._runner.score

    def rounded_apart(*arguments):
        logprob, *rest = score(*arguments)
        return np.nextafter(logprob, np.float32(0)), *rest

    monkeypatch.setattr(engine._runner, "score", rounded_apart)
    ((update,),) = run(engine, greedy(PROMPT + CONTINUATION, 0, score_prompt=True, logprobs=1))
    scores = update.prompt_logprobs[len(PROMPT) - 1 :]
    assert [each.top for each in scores] == [((t, each.logprob),) for t, each in zip(CONTINUATION, scores, strict=True)]


def test_scores_that_are_not_numbers_are_an_error(engine):
    params = engine.params
    engine.update_params(params | {"head": jax.tree.map(lambda weight: weight * np.nan, params["head"])})
    try:
        ((update,),) = run(engine, greedy(PROMPT, 0, score_prompt=True))
    finally:
        engine.update_params(params)
    assert isinstance(update.error, EngineError) and "not numbers" in str(update.error)


def test_closing_does_not_wait_for_the_requests_that_a_change_of_weights_waits_for():
    with load(max_num_seqs=1, max_step_tokens=1) as engine, ThreadPoolExecutor(1) as thread:
        params, posted, post = engine.params, threading.Event(), engine._inbox.put
        engine.submit([greedy(PROMPT[:1], 60, ignore_eos=True)] * 200, lambda update: None)
        engine._inbox = SimpleNamespace(
            put=lambda task: (post(task), posted.set()), get=engine._inbox.get, empty=engine._inbox.empty
        )
        swap = thread.submit(engine.update_params, params)
        assert posted.wait(600)
        engine.close()
    assert isinstance(swap.exception(), EngineError)
    assert engine.stats().generated_tokens < 200 * 60


def test_a_cached_prefix_is_reported_and_changes_neither_tokens_nor_prompt_logprobs(engine):
    run(engine, greedy(PROMPT))
    again, scored = run(engine, greedy(PROMPT), greedy(PROMPT, score_prompt=True))
    assert again[0].cached_tokens == (len(PROMPT) - 1) // 16 * 16
    assert tokens(again) == tokens(scored) == CONTINUATION
    np.testing.assert_allclose([entry.logprob for entry in scored[0].prompt_logprobs], PROMPT_LOGPROBS, atol=2e-3)


def test_flushing_forgets_prefixes_and_spares_a_running_request(engine):
    run(engine, greedy(PROMPT))
    news = queue.SimpleQueue()
    engine.submit([greedy(PROMPT)], news.put)
    first = news.get(timeout=900)
    engine.flush_cache()
    assert first.cached_tokens > 0
    assert tokens([first, *(news.get(timeout=900) for _ in CONTINUATION[1:])]) == CONTINUATION
    (updates,) = run(engine, greedy(PROMPT))
    assert (updates[0].cached_tokens, tokens(updates)) == (0, CONTINUATION)
    assert engine.stats().cache_use == 0


def test_a_cancelled_prefill_frees_its_pages_and_leaves_nothing_wrong():
    with load(page_size=4) as engine:
        news, tickets, known = queue.SimpleQueue(), [], threading.Event()

        def cancel_the_other(update):  # this runs between two steps, when the long prompt is partly read
            known.wait()
            tickets[0].cancel(1)
            news.put(update)

        tickets.append(engine.submit([greedy([7], 1), greedy(PROMPT)], cancel_the_other))
        known.set()
        assert news.get(timeout=900).index == 0
        (updates,) = run(engine, greedy(PROMPT))
        assert 0 < updates[0].cached_tokens < 24
        assert tokens(updates) == CONTINUATION
        assert news.empty()
        assert engine.stats().cache_use == 0


def test_a_stop_token_ends_the_output_and_the_token_in_flight_is_dropped(engine):
    stop = CONTINUATION[3]
    (updates,) = run(engine, greedy(PROMPT, stop_token_ids=[stop]))
    assert tokens(updates) == CONTINUATION[: CONTINUATION.index(stop) + 1]
    assert updates[-1].finish_reason == "stop"


def test_the_output_is_cut_to_fit_the_context(engine):
    (updates,) = run(engine, greedy([5] * 60, 100))
    assert (len(updates), updates[-1].finish_reason) == (4, "length")


def test_nothing_compiles_after_warm_up():
    class Anything:
        def fill_mask(self, mask):
            mask[0] = 0

        def advance(self, token):
            assert token >= 32

    rng = random.Random(0)
    settings = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "logprobs": 3},
        {"mirostat": 2, "seed": 1},
        {"logit_bias": {3: 5}, "repeat_penalty": 1.2, "min_tokens": 1},
    ]
    with load(tp=2, max_num_seqs=8, max_step_tokens=16) as engine:
        with compilations() as seen:
            warmup.Compilation.of(engine._runner.programs).start().wait(progress=False)
        assert seen
        with compilations() as seen:
            engine.warm_up()  # its runs must find the programs that were compiled from abstract arrays
            for count in (1, 2, 9, 14, 1):
                requests = [
                    Request(
                        PROMPT[: rng.randint(1, 40)],
                        SamplingParams(max_tokens=rng.randint(1, 20), **rng.choice(settings)),
                        constraint=rng.choice([None, None, Anything()]),
                        score_prompt=rng.random() < 0.2,
                    )
                    for _ in range(count)
                ]
                assert all(tokens(updates) for updates in run(engine, *requests))
            engine.logits(PROMPT)
            run(engine, *(replace(greedy(PROMPT, 0), pooling=Pooling(range(3, 4), labels)) for labels in [(), (5,)]))
        assert seen == []


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (greedy([]), "empty"),
        (greedy([1, 301]), "token 301"),
        (greedy([-1]), "token -1"),
        (greedy([1] * 64), "64 tokens"),
        (greedy([1], 0), "max_tokens=0"),
        (greedy([1] * 60, 10, min_tokens=5), "min_tokens=5"),
    ],
)
def test_one_bad_request_refuses_the_whole_submission(engine, request_, words):
    with pytest.raises(InvalidRequest, match=words):
        engine.submit([greedy(PROMPT), request_], print)
    assert engine.stats().waiting == engine.stats().running == 0


def test_a_full_queue_refuses_more(engine, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_WAITING", 3)
    with pytest.raises(Overloaded, match="limit is 3"):
        engine.submit([greedy([1])] * 4, print)


def test_a_queue_that_bulk_requests_have_filled_still_takes_a_single_one(engine, monkeypatch):
    monkeypatch.setattr(engine, "_posted", engine_module.MAX_WAITING)
    with pytest.raises(Overloaded):
        engine.submit([greedy([1])] * 2, print)
    assert tokens(*run(engine, greedy(PROMPT))) == CONTINUATION
    engine.params  # noqa: B018  (waits until the engine has counted the request)


def test_a_constraint_that_raises_fails_its_request_alone(engine):
    class Broken:
        def fill_mask(self, mask):
            raise InvalidRequest("no such rule")

    failed, healthy = run(engine, replace(greedy(PROMPT), constraint=Broken()), greedy(PROMPT))
    assert str(failed[-1].error) == "no such rule"
    assert tokens(healthy) == CONTINUATION


def test_when_a_step_raises_everyone_hears_of_it():
    def explode(logits, history, length):
        raise MemoryError("out of device memory")

    with load(logits_fn=explode, max_num_seqs=1) as engine:
        for (update,) in run(engine, greedy([1]), greedy([2]), greedy([3])):
            assert isinstance(update.error, EngineError)
        assert isinstance(engine.failure, MemoryError)
        with pytest.raises(EngineError, match="out of device memory"):
            engine.submit([greedy([1])], print)


def test_a_logits_function_sees_the_history():
    def count_up(logits, history, length):
        return jnp.where(jnp.arange(len(logits)) == history[length - 1] + 1, logits, -jnp.inf)

    with load(logits_fn=count_up) as engine:
        assert tokens(*run(engine, greedy([40], 4))) == [41, 42, 43, 44]


def test_closing_frees_the_arrays():
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    with load() as engine:
        run(engine, greedy(PROMPT))
        assert sum(array.nbytes for array in jax.live_arrays()) > before
    gc.collect()
    assert sum(array.nbytes for array in jax.live_arrays()) <= before
    with pytest.raises(EngineError, match="closed"):
        engine.logits(PROMPT)


def test_bfloat16_stays_near_float32_and_new_params_need_no_compiling_and_no_stale_cache():
    expected = tiny.expected("llama")
    with load("llama", dtype="bfloat16") as engine:
        logits, original = engine.logits(expected.prompt), engine.params
        assert np.abs(logits - expected.logits).mean() < 0.02 * expected.logits.std()
        assert original["embed"]["table"].dtype == jnp.bfloat16
        run(engine, greedy(expected.prompt))

        doubled = jax.tree.map(np.asarray, original)
        doubled["head"]["weight"] = 2 * doubled["head"]["weight"]
        with compilations() as seen:
            engine.update_params(doubled)
            assert run(engine, greedy(expected.prompt))[0][0].cached_tokens == 0
            np.testing.assert_array_equal(engine.logits(expected.prompt), 2 * logits)
        assert seen == []

        doubled["head"]["weight"] = doubled["head"]["weight"][1:]
        with pytest.raises(InvalidOption, match=r"head\.weight has shape"):
            engine.update_params(doubled)


def test_a_trace_has_the_states_that_give_the_logits_and_the_routers_choices(engine):
    trace, weights, config = engine.trace(PROMPT), tiny.tensors("granitemoe"), engine.config
    table = weights["model.embed_tokens.weight"].astype(np.float32)
    np.testing.assert_allclose(trace.hidden_states[0], table[PROMPT] * config.embedding_scale, rtol=1e-5)
    last = trace.hidden_states[-1]
    normed = last / np.sqrt((last**2).mean(-1, keepdims=True) + config.norm_eps) * weights["model.norm.weight"]
    np.testing.assert_allclose(normed @ table.T * config.logit_scale, EXPECTED.logits, atol=2e-3)
    assert list(trace.experts) == list(range(config.layers))

    # With attention silenced, a layer's router sees the normalised input of the layer.
    with load() as other:
        params = other.params
        params["layers"][0]["attention"]["out"]["weight"] *= 0
        other.update_params(params)
        trace = other.trace(PROMPT)
    x = trace.hidden_states[0]
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)
    x = x * weights["model.layers.0.post_attention_layernorm.weight"]
    scores = x @ weights["model.layers.0.block_sparse_moe.router.layer.weight"].astype(np.float32).T
    best = np.argsort(-scores)[:, : config.experts.top_k]
    np.testing.assert_array_equal(trace.experts[0], best)
    np.testing.assert_allclose(trace.expert_weights[0], softmax(np.take_along_axis(scores, best, -1), -1), atol=1e-4)


def test_a_request_can_be_cancelled_while_new_params_wait_for_it(engine):
    params, updates, waiting = engine.params, [], threading.Event()

    def sink(update):
        waiting.wait()
        updates.append(update)
        if len(updates) == 5:
            ticket.cancel()

    ticket = engine.submit([greedy([1, 2, 3], 40, ignore_eos=True)], sink)
    threading.Timer(0.5, waiting.set).start()
    engine.update_params(params)
    assert len(updates) == 5
