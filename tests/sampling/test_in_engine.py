"""What the sampler promises a request, kept through the scheduler: slots, chunks, row buckets and preemption."""

import jax
import numpy as np
import pytest

from jaxinfer.engine.request import Request
from jaxinfer.errors import EngineError
from jaxinfer.sampling import SamplingParams
from tests.engine.driver import greedy, load, run, tokens
from tests.reference import tiny

EXPECTED = tiny.expected("llama")
STATEFUL = [  # between them, these use every part of a slot: the key, the counts, the history and both feedbacks
    {"temperature": 1.5, "top_k": 6, "repeat_penalty": 1.3, "repeat_last_n": 5, "frequency_penalty": 0.4},
    {"top_k": 3, "dry_multiplier": 2, "dry_allowed_length": 1, "dry_sequence_breakers": [], "xtc_probability": 0.5},
    {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
    {"adaptive_target": 0.2, "adaptive_decay": 0.5, "min_p": 0.01},
]
SEEDED = [
    Request(EXPECTED.prompt[: 5 + seed], SamplingParams(seed=seed, max_tokens=24, **fields))
    for seed, fields in enumerate(STATEFUL)
]


@pytest.fixture(scope="module")
def engine():
    with load("llama", page_size=4, kv_cache_tokens=64, prefix_cache=False) as engine:
        yield engine


def run_counting_preemption(engine, requests):
    """Each request's tokens, and how many prompt tokens were computed more than once."""
    before = engine.stats().prompt_tokens
    results = [tokens(updates) for updates in run(engine, *requests)]
    engine.params  # noqa: B018  (waits until the engine has counted its last step)
    return results, engine.stats().prompt_tokens - before - sum(len(request.prompt) for request in requests)


def test_a_seeded_request_gives_the_same_tokens_alone_in_a_crowd_and_after_preemption(engine):
    alone = [tokens(*run(engine, request)) for request in SEEDED]
    reseeded = [Request(request.prompt, request.params.replace(seed=99)) for request in SEEDED]
    assert all(tokens(*run(engine, other)) != own for other, own in zip(reseeded, alone, strict=True))

    for request, own in zip(SEEDED, alone, strict=True):
        crowd = [Request([7], SamplingParams(max_tokens=7, **fields)) for fields in STATEFUL[1:]]
        results, recomputed = run_counting_preemption(engine, [*crowd, request, *crowd[:1]])
        assert (results[len(crowd)], recomputed) == (own, 0)

    for order in (slice(None), slice(None, None, -1)):  # the newest are preempted, so each takes a turn at that
        results, recomputed = run_counting_preemption(engine, SEEDED[order])
        assert results == alone[order]
        assert recomputed >= sum(len(request.prompt) for request in SEEDED[order][2:])


def test_a_row_of_nan_fails_its_request_alone_and_leaves_nothing_in_its_pages_or_slot(engine):
    healthy = greedy(EXPECTED.prompt[:9], 8)
    own = tokens(*run(engine, healthy))
    poison = max(set(range(engine.vocab_size)) - {*healthy.prompt, *own})
    original = engine.params
    params = jax.tree.map(np.array, original)
    params["embed"]["table"][poison] = np.nan
    engine.update_params(params)
    try:
        late = greedy([1, 2], 8, logit_bias={poison: 100})  # draws the token, and so fails in decode
        first, beside, second = run(engine, greedy([3, poison] * 10), healthy, late)
        assert [update.token for update in first + second] == [None, poison, None]
        assert isinstance(first[-1].error, EngineError) and "not numbers" in str(second[-1].error)
        assert tokens(beside) == own
        run(engine, greedy([poison] * 60))  # fills the cache with NaN
        assert [tokens(updates) for updates in run(engine, *[healthy] * 3)] == [own] * 3
    finally:
        engine.update_params(original)
