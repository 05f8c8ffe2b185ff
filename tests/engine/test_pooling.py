"""Pooling beside generation. The head is linear, so transformers' logits tell whether a pooled state is right."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxinfer.engine.request import MAX_LABELS, Pooling
from tests.engine.driver import greedy, load, run, tokens
from tests.engine.toy_device import ToyEngine, state
from tests.reference import tiny

EXPECTED = tiny.expected("llama")
PROMPT, LABELS = EXPECTED.prompt, tuple(range(300, 300 - MAX_LABELS, -1))


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_tokens": 64},
        pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param({"max_num_seqs": 2, "speculate": "llama"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_vectors_are_right_across_chunks_and_cached_prefixes_and_disturb_no_generation(options):
    if "speculate" in options:
        options = options | {"speculate": str(tiny.checkpoint(options["speculate"]))}
    head = tiny.tensors("llama")["lm_head.weight"]
    spans = [range(41), range(40, 41), range(1), range(5, 30), range(2, 3)]
    poolings = [*map(Pooling, spans), Pooling(range(40, 41), LABELS), Pooling(range(1, 2), LABELS[:3])]
    requests = [replace(greedy(PROMPT[: each.positions.stop], 0), pooling=each) for each in poolings]
    with load("llama", page_size=4, **options) as engine:
        before, *pooled, after = run(engine, greedy(PROMPT), *requests, greedy(PROMPT))
        assert engine.stats().cache_use == 0
    assert tokens(before) == tokens(after) == EXPECTED.continuation
    for (positions, labels), (update,) in zip(poolings, pooled, strict=True):
        logits = EXPECTED.logits[positions].mean(axis=0)
        if labels:
            np.testing.assert_allclose(update.pooled, log_softmax(logits)[list(labels)], atol=2e-4)
        else:
            np.testing.assert_allclose(head @ update.pooled, logits, atol=2e-4)
        assert update.cached_tokens <= positions.start
    assert any(update.cached_tokens for (update,) in pooled)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_mean_that_is_preempted_counts_each_position_once(prefix_cache):
    engine, prompt = ToyEngine(slots=1, step_tokens=6, prefix_cache=prefix_cache), [0, 1, 2, 2, 1] * 4
    [sequence] = engine.submit(prompt, 0, pooling=Pooling(range(len(prompt))))
    engine.step(2)
    engine.submit([1], priority=-1)
    engine.finish()
    mean = np.mean([state(prompt[:end]) for end in range(1, len(prompt) + 1)], axis=0)
    assert engine.runner.preemptions == 1
    np.testing.assert_allclose(engine.updates[sequence][0].pooled, mean, rtol=1e-5)
