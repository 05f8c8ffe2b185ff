"""Each public stage, jitted and vmapped over rows with settings of their own, against the naive loops."""

from contextlib import suppress

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxinfer import sampling
from jaxinfer.sampling import Breakers, truncation
from tests.sampling import naive
from tests.sampling.batch import random_history, random_logits

VOCAB, ROWS = 4999, 96
MIN_KEEP = [0, 1, 1, 3, 129, 700, 10**6]
STAGES = {  # the values that each argument is picked from
    "temperature": [[0, 9e-6, 0.3, 1, 2.5]],
    "dynamic_temperature": [[0, 0.4, 1.3], [0, 0.3, 2], [0, 0.5, 1, 2]],
    "top_n_sigma": [[-1, 0, 0.3, 1.1, 4.2]],
    "top_k": [[-1, 0, 1, 2, 40, 128, 129, 1000, VOCAB - 1, 10**6]],
    "typical": [[0, 0.03, 0.41, 0.93, 1], MIN_KEEP],
    "top_p": [[0, 0.03, 0.41, 0.93, 1], MIN_KEEP],
    "min_p": [[0, 1e-4, 0.07, 0.6, 1], MIN_KEEP],
    "xtc": [[0, 1e-3, 0.02, 0.1, 0.51], MIN_KEEP],
    "mirostat_1": [[-3.0, 2, 6, 10, 14, 300]],
    "mirostat_2": [[-3.0, 2, 6, 10, 14, 300]],
    "adaptive_p": [[0, 0.2, 0.9], [0.05, 0.5]],
}


def assert_same(actual, expected, rtol=2e-5):
    np.testing.assert_array_equal(actual > -np.inf, expected > -np.inf)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=2e-5)


def rows_of_logits(rng):
    return np.stack([random_logits(rng, VOCAB) for _ in range(ROWS)])


def assert_equals_the_naive_stage(name, stage):
    rng = np.random.default_rng(list(name.encode()))
    logits, arguments = rows_of_logits(rng), [rng.choice(values, ROWS) for values in STAGES[name]]
    results = np.asarray(jax.jit(stage)(logits, *arguments))
    reference, compared = getattr(naive, name.removeprefix("dynamic_")), 0
    for result, row, *values in zip(results, logits.astype(np.float64), *arguments, strict=True):
        with suppress(naive.TooClose):
            expected = reference(row, *values)
            # Near 0, a dynamic temperature magnifies the rounding of the entropy.
            assert_same(result, expected, rtol=1e-3 if name == "dynamic_temperature" else 2e-5)
            compared += 1
    assert compared > 0.9 * ROWS


@pytest.mark.parametrize("name", STAGES)
def test_stage_equals_the_naive_one(name):
    assert_equals_the_naive_stage(name, jax.vmap(getattr(sampling, name)))


def without_branches(make_cut):
    return lambda logits, *arguments: make_cut(logits, *arguments).apply(logits, branch=False)


GPU_FORMS = {
    "top_k": without_branches(lambda _, k: truncation.top_k_cut(k)),
    "top_p": without_branches(truncation.top_p_cut),
    "typical": without_branches(truncation.typical_cut),
    "mirostat_2": without_branches(truncation.mirostat_2_cut),
}


@pytest.mark.parametrize("name", GPU_FORMS)
def test_the_search_that_does_not_branch_equals_the_naive_stage(name):
    assert_equals_the_naive_stage(name, GPU_FORMS[name])


def test_the_search_that_does_not_branch_counts_ties_among_logits_whose_exponentials_overflow():
    logits = np.random.default_rng(0).integers(100, 108, (1, 3000)).astype(np.float32)
    kept = jax.jit(GPU_FORMS["top_k"])(logits, np.float32([200]))
    assert np.flatnonzero(kept > -np.inf).tolist() == sorted(np.argsort(-logits[0], kind="stable")[:200])


def test_ties_on_both_sides_of_typicals_centre_are_weighed_apart():
    apply_cut = jax.jit(truncation.Cut.apply, static_argnums=2)
    logits = np.tile(np.float32([1, -1]), 400)[None]
    for mass in (0.5, 3.3, 290.7, 451.9):
        size = np.searchsorted(np.cumsum(np.exp(logits[0] - 1.0, dtype=np.float64)), mass) + 1
        for branch in (True, False):
            kept = apply_cut(truncation.Cut(mass=mass, top=1.0, centre=0.0), logits, branch)
            assert np.flatnonzero(kept > -np.inf).tolist() == list(range(size))


def test_penalties_equal_the_naive_ones():
    rng = np.random.default_rng(0)
    logits, amounts = rows_of_logits(rng), rng.uniform([0.5, -1, -1], [2, 1, 1], (ROWS, 3))
    scaled, counted = rng.integers(100, size=(2, ROWS, 80))
    seen, counts = (np.stack([np.bincount(row, minlength=VOCAB) for row in scope]) for scope in (scaled, counted))
    results = np.asarray(jax.jit(jax.vmap(sampling.penalties))(logits, seen > 0, counts, *amounts.T))
    for row, result in enumerate(results):
        assert_same(result, naive.penalties(logits[row].astype(np.float64), scaled[row], counted[row], *amounts[row]))


@pytest.mark.parametrize("seed", range(4))
def test_dry_equals_the_naive_one(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(ROWS, 12)).astype(np.float32)
    history = np.array([random_history(rng, 600, alphabet=rng.choice([1, 3, 12])) for _ in range(ROWS)])
    # Long sequences taken from the histories, and more of them than are compared together.
    breakers = [
        [],
        [[11]],
        [[1, 2], [1, 2, 0, 1], [7]],
        [row[300 : 305 + i % 17].tolist() for i, row in enumerate(history)],
    ][seed]
    choices = [
        [0, 2, 40, 321, 321, 600, 600, 600],
        [0, 0.8, 0.8, 2, -0.3],
        [1, 1.01, 1.1, 1.75, 40],
        [0, 1, 2, 2, 9],
        [0, 3, 64, 64, 300, 10**9, 10**9],
    ]
    arguments = [rng.choice(values, ROWS) for values in choices]
    results = np.asarray(vmapped_dry(logits, history, *arguments, Breakers.from_sequences(breakers, 12)))
    for row, (length, *settings) in enumerate(zip(*arguments, strict=True)):
        expected = naive.dry(logits[row].astype(np.float64), history[row, :length].tolist(), *settings, breakers)
        assert_same(results[row], expected)
    assert (results != logits).any(-1).sum() > ROWS / 8


vmapped_dry = jax.jit(jax.vmap(sampling.dry, in_axes=(0,) * 7 + (None,)))


def test_overflow_neither_removes_a_token_nor_revives_one():
    logits = np.float32([3e38, -3e38, 1, -np.inf])
    everywhere, twice = np.ones(4, bool), np.full(4, 2)
    for result in (
        jax.jit(sampling.logit_bias)(logits, np.float32([3e38, -3e38, 0, 3e38])),
        jax.jit(sampling.penalties)(logits, everywhere, twice, 1e-30, 3e38, -3e38),
        jax.jit(sampling.penalties)(logits, everywhere, twice, 1e30, -3e38, 0.0),
        jax.jit(sampling.temperature)(logits, 1e-5),
    ):
        assert (np.abs(result[:3]) <= np.float32(1e30)).all()
        assert result[3] == -np.inf


def test_min_tokens_masks_the_stop_set_only_while_early_and_if_something_else_is_live():
    logits, stop_set = np.float32([[1, 2, 3], [1, 2, 3], [1, -np.inf, 3]]), np.array([True, False, True])
    result = jax.jit(sampling.min_tokens)(logits, stop_set, np.array([2, 3, 0]), 3)
    np.testing.assert_array_equal(result, [[-np.inf, 2, -np.inf], logits[1], logits[2]])


def test_logprobs_are_the_log_softmax_with_the_likeliest_in_rank_order():
    rng = np.random.default_rng(0)
    logits, tokens = rows_of_logits(rng), rng.integers(VOCAB, size=ROWS)
    chosen, ids, values = jax.device_get(jax.jit(sampling.logprobs)(logits, tokens))
    expected = log_softmax(logits.astype(np.float64), axis=-1)
    assert_same(chosen, expected[np.arange(ROWS), tokens])
    assert_same(values, -np.sort(-expected)[:, :20])
    possible = values > -np.inf
    np.testing.assert_array_equal(ids[possible], np.argsort(-logits, kind="stable")[:, :20][possible])
    assert ids.max() < VOCAB
