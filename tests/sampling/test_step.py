import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import chi2_contingency, chisquare

from jaxinfer import sampling
from jaxinfer.sampling import NAN, NOTHING_LIVE, OK, SamplingParams
from tests.sampling import batch as harness
from tests.sampling import naive
from tests.sampling.batch import MAX_LEN, ROWS, VOCAB, Batch, random_logits
from tests.sampling.test_chain import admit_at_random, random_fields

EVERY_ROW = list(range(ROWS))
RICH = {"temperature": 1.3, "top_p": 0.97, "repeat_penalty": 1.2, "dry_multiplier": 0.8, "xtc_probability": 0.5}


def spread_logits():
    """Likely tokens that share a block or a place in their blocks, one in the last, part-filled block, and a tail."""
    logits = np.random.default_rng(0).normal(-8.5, 0.5, VOCAB)
    logits[[0, 1, 2, 128, 129, 5000, VOCAB - 1]] = [1, 0.5, -1, 0.8, 0, -0.5, 0.3]
    return logits.astype(np.float32)


def assert_follows(tokens, probabilities):
    """Chi-squared, with a bin for each likely token and four for the rest."""
    assert (probabilities[tokens] > 0).all()
    bins = np.where(probabilities > 0.005, np.arange(VOCAB) + 4, np.arange(VOCAB) * 4 // VOCAB)
    expected = np.bincount(bins, probabilities) * len(tokens)
    observed = np.bincount(bins[tokens], minlength=len(expected))
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 1.4, "top_k": 5}, {"xtc_probability": 0.3, "xtc_threshold": 0.12}], ids=str
)
def test_draws_follow_the_distribution(fields):
    batch, logits = Batch(), spread_logits()
    for row in EVERY_ROW:
        batch.admit(row, fields | {"seed": 1}, choice=row)
    tokens = np.stack([batch.sample(EVERY_ROW, logits).token for _ in range(400)])
    choice = naive.Choice(fields, SamplingParams(**fields), [])
    heads, tails = (choice.distribution(logits, np.ones(VOCAB, bool), coin) for coin in (0, 1))
    assert_follows(tokens.ravel(), 0.3 * heads + 0.7 * tails)
    for one, other in ((tokens[1:], tokens[:-1]), (tokens[:, 1:], tokens[:, :-1])):  # by position, then by choice
        assert chi2_contingency(np.bincount((2 * (one < 3) + (other < 3)).ravel()).reshape(2, 2)).pvalue > 1e-3


def test_the_public_draw_follows_the_distribution():
    logits = spread_logits()
    tokens = jax.jit(jax.vmap(sampling.draw, (None, 0)))(logits, jax.random.split(jax.random.key(0), 20_000))
    assert_follows(np.asarray(tokens), naive.softmax(logits.astype(np.float64)))


def tokens_alone(fields, logits, choice=0):
    batch = Batch()
    batch.admit(0, fields, [1, 2], choice=choice)
    return [batch.sample([0], row).token[0] for row in logits]


@pytest.mark.parametrize("fields", [RICH, {"temperature": 0}, {"mirostat": 2}, {"adaptive_target": 0.2}], ids=str)
def test_a_seeded_row_ignores_its_neighbours_its_place_and_its_pauses(fields):
    rng, fields = np.random.default_rng(0), fields | {"seed": 7}
    logits = [random_logits(rng) for _ in range(12)]
    batch, tokens = Batch(), []
    for slot in EVERY_ROW:
        admit_at_random(rng, batch, slot)
    batch.sample(EVERY_ROW, logits[0])
    batch.admit(5, fields, [1, 2])  # into a slot that has been used
    while len(tokens) < len(logits):
        slots = rng.permutation(ROWS)[:6].tolist()
        sampled = batch.sample(slots, [logits[len(tokens)] if slot == 5 else random_logits(rng) for slot in slots])
        tokens += [sampled.token[slots.index(5)]] if 5 in slots else []
        admit_at_random(rng, batch, int(rng.integers(5)))
    assert tokens == tokens_alone(fields, logits)


def test_rounding_in_the_logits_does_not_change_seeded_tokens():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, (100, VOCAB))
    noisy = logits + rng.normal(0, 1e-4, logits.shape)
    assert tokens_alone({"seed": 1}, logits) == tokens_alone({"seed": 1}, noisy)


def test_other_seeds_other_choices_and_no_seed_give_other_tokens():
    flat = np.zeros((3, VOCAB))
    runs = [({"seed": 0}, 0), ({"seed": 0}, 1), ({"seed": 1}, 0), ({"seed": 2**32}, 0), ({}, 0), ({"seed": -1}, 0)]
    assert len({tuple(tokens_alone(fields, flat, choice)) for fields, choice in runs}) == len(runs)


@pytest.mark.parametrize("extra", [{}, {"presence_penalty": 1}], ids=["shortcut", "chain"])
def test_greedy_takes_the_lowest_id_among_equals(extra):
    logits = np.full(VOCAB, -1.0)
    logits[[300, 301, 9000]] = -0.0, 0.0, 0.0
    assert tokens_alone({"temperature": 0} | extra, [logits]) == [300]


@pytest.mark.parametrize("seed", range(6))
def test_a_bad_row_fails_alone(seed):
    rng = np.random.default_rng(seed)
    requests = [random_fields(rng) if seed else {"temperature": 0} for _ in EVERY_ROW]
    logits, allowed = rng.normal(0, 2, (ROWS, VOCAB)), np.ones((ROWS, VOCAB), bool)

    def run():
        batch = Batch()
        for row, fields in enumerate(requests):
            batch.admit(row, fields, [1, 2, 1, 2])
        return batch.sample(EVERY_ROW, logits, allowed)

    healthy = run()
    logits[0], logits[1, 77], logits[2, VOCAB - 1], logits[3] = np.nan, np.nan, np.inf, -np.inf
    allowed[4] = not seed
    sampled = run()
    assert sampled.status.tolist() == [NAN, NAN, NAN, NOTHING_LIVE, NOTHING_LIVE if seed else OK, OK, OK, OK]
    assert sampled.token.tolist() == np.where(sampled.status == OK, healthy.token, 0).tolist()


def test_padding_rows_and_full_histories_leave_other_slots_alone():
    batch = Batch()
    for slot in range(harness.SLOTS):
        batch.admit(slot, RICH, [3] * MAX_LEN if slot == 4 else [slot])
    before = jax.tree.map(np.array, batch.state)
    batch.sample([-1, 4, -1], spread_logits())
    others = np.arange(harness.SLOTS) != 4
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(batch.state), strict=True):
        np.testing.assert_array_equal(old[others], np.asarray(new)[others])


def test_logprobs_are_the_models_own_whatever_the_stages_do():
    batch, logits = Batch(), spread_logits()
    batch.admit(0, {"logprobs": 0, "temperature": 0, "logit_bias": {77: 50}})
    sampled, expected = batch.sample([0], logits), log_softmax(logits.astype(np.float64))
    assert sampled.token[0] == 77
    np.testing.assert_allclose(sampled.logprob[0], expected[77], atol=1e-5)
    np.testing.assert_array_equal(sampled.top_ids[0], np.argsort(-logits)[:20])
    np.testing.assert_allclose(sampled.top_logprobs[0], np.sort(expected)[::-1][:20], atol=1e-5)


def test_one_executable_serves_all_settings():
    rng, batch = np.random.default_rng(0), Batch()
    for _ in range(5):
        for slot in EVERY_ROW:
            admit_at_random(rng, batch, slot)
        batch.sample(EVERY_ROW, spread_logits())
    assert harness.sample._cache_size() == harness.admit._cache_size() == 1


def test_the_state_is_updated_in_place_and_nothing_sorts_the_vocabulary():
    state = Batch().state
    arguments = np.zeros((ROWS, VOCAB), np.float32), np.zeros(ROWS, np.int32), harness.packed(None)
    text = harness.sample.lower(state, *arguments).compile().as_text()
    tables = {",".join(map(str, leaf.shape)) for leaf in jax.tree.leaves(state) if leaf.size >= state.history.size}
    assert not tables & set(re.findall(r"\[([0-9,]+)\]\S* copy\(", text))
    assert max(harness.sorted_lengths(text)) < VOCAB / 2


@pytest.mark.slow
def test_a_users_function_sees_the_history_and_cannot_undo_a_mask():
    def count_on(logits, history, length):
        return -jnp.abs(jnp.arange(len(logits)) - history[length - 1] - 1.25)

    batch, allowed = Batch(), np.arange(VOCAB)[None] != 13
    batch.admit(2, {"temperature": 0}, [4, 10])
    sample, tokens = jax.jit(sampling.sample, static_argnames="process"), []
    for _ in range(4):
        batch.state, sampled = sample(batch.state, *batch.inputs([2], np.zeros(VOCAB), allowed), process=count_on)
        tokens.append(sampled.token[0])
    assert tokens == [11, 12, 14, 15]


def test_a_step_ends_on_slots_that_were_never_admitted():
    assert Batch().sample([-1, 0], spread_logits()).status.tolist() == [OK, OK]
