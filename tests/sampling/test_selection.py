import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import chi2_contingency, chisquare

from jaxinfer import sampling
from jaxinfer.engine.compiled import RANK, abstract
from jaxinfer.sampling import ABSENT, NAN, NOTHING_LIVE, OK, SamplingParams
from jaxinfer.sampling.schedule import Schedule, merge
from jaxinfer.sampling.settings import FINALISTS, Op
from tests.engine.driver import compilations
from tests.sampling import batch as harness
from tests.sampling import naive
from tests.sampling.batch import MAX_LEN, ROWS, VOCAB, Batch, random_logits, sorted_lengths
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


def tokens_alone(fields, logits, choice=0, platform="tpu"):
    batch = Batch(platform)
    batch.admit(0, fields, [1, 2], choice=choice)
    return [batch.sample([0], row).token[0] for row in logits]


ALONE = [  # by themselves these run few programs, and different ones
    {"temperature": 0},
    {"temperature": 0, "min_tokens": 3, "logit_bias": {5: 4}},
    {},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0.6, "top_p": 0.9},
    {"top_k": 300, "temperature": 2, "samplers": "kt"},
    RICH,
    {"mirostat": 2},
    {"adaptive_target": 0.2},
]


@pytest.mark.parametrize("platform", ["tpu", pytest.param("gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fields", ALONE, ids=str)
def test_a_seeded_row_ignores_its_place_its_pauses_and_the_programs_that_its_neighbours_need(fields, platform):
    rng, fields = np.random.default_rng(0), fields | {"seed": 7}
    logits = [random_logits(rng) for _ in range(12)]
    batch, tokens = Batch(platform), []
    for slot in EVERY_ROW:
        admit_at_random(rng, batch, slot)
    batch.sample(EVERY_ROW, logits[0])
    batch.admit(5, fields, [1, 2])  # into a slot that has been used
    while len(tokens) < len(logits):
        slots = rng.permutation(ROWS)[:6].tolist()
        sampled = batch.sample(slots, [logits[len(tokens)] if slot == 5 else random_logits(rng) for slot in slots])
        tokens += [sampled.token[slots.index(5)]] if 5 in slots else []
        admit_at_random(rng, batch, int(rng.integers(5)))
    assert tokens == tokens_alone(fields, logits, platform=platform) == tokens_alone(fields, logits)


WITH_FINALISTS = [
    {"temperature": 0},
    {"temperature": 0, "presence_penalty": 2, "top_p": 0.5, "samplers": "pet"},
    {"temperature": 0, "top_k": 9, "xtc_probability": 1, "xtc_threshold": 0.05, "samplers": "kxt"},
    {"top_k": 1},
    {"temperature": 3, "top_k": FINALISTS},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_keep": 3},
    {"temperature": 1.4, "top_k": 40, "top_p": 0.95, "min_p": 0.1, "xtc_probability": 0.5, "xtc_threshold": 0.03},
    {"temperature": 0.5, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "samplers": "edskypmxt"},
    {"temperature": 2, "top_k": 20, "repetition_penalty": 1.5, "top_n_sigma": 1, "logit_bias": {7: 3}},
    {"temperature": 2, "top_k": 30, "top_p": 0.7, "samplers": "ttk"},
    {"temperature": 2, "top_k": 30, "top_p": 0.7, "samplers": "ptk"},
    {"temperature": 1e-4, "top_k": 3, "logit_bias": {9: 1e28, 700: 1e29, 8000: 1e27, 9000: 1e30}},  # clipped to ties
]


def schedule_of(*requests):
    own = (Schedule.of(sampling.prepare(SamplingParams(**fields), 0, VOCAB, (), None)) for fields in requests)
    return merge(frozenset(own))


@pytest.mark.parametrize("platform", ["tpu", pytest.param("cpu", marks=pytest.mark.slow)])
def test_the_finalists_give_the_tokens_and_the_state_that_the_whole_vocabulary_gives(platform):
    rng, narrow, wide = np.random.default_rng(0), Batch(platform), Batch(platform)
    wide.admit(ROWS - 1, {"seed": 0})  # a plain draw, for which every row keeps all its tokens
    for seed in range(30):
        picked = [WITH_FINALISTS[index] for index in rng.integers(len(WITH_FINALISTS), size=rng.integers(3))]
        requests = [*picked, WITH_FINALISTS[3 + seed % 9]]
        slots = list(range(len(requests)))
        assert schedule_of(*requests).has_finalists and not schedule_of(*requests, {}).has_finalists
        for slot, fields in enumerate(requests):
            for batch in (narrow, wide):
                batch.admit(slot, fields | {"seed": seed}, [1, 2])
        for _ in range(6):
            logits = np.stack([random_logits(rng) for _ in range(len(slots) + 1)])
            logits[:, 100:140] = logits.max(-1, keepdims=True) - rng.integers(4, size=(len(logits), 40))  # two blocks
            expected = wide.sample([*slots, ROWS - 1], logits).token[:-1]
            assert narrow.sample(slots, logits[:-1]).token.tolist() == expected.tolist(), requests
        for part in ("history", "lengths", "counts"):
            ours, theirs = (np.asarray(getattr(batch.draws.state, part))[slots] for batch in (narrow, wide))
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": FINALISTS + 1},
        {"top_p": 0.1},
        {"top_k": 5, "adaptive_target": 0.3},
        {"top_k": 5, "presence_penalty": 1, "samplers": "ke"},
        {"top_k": 5, "typical_p": 0.5},
    ],
    ids=str,
)
def test_one_row_that_may_need_other_tokens_or_stages_rules_the_finalists_out(fields):
    assert not schedule_of({"top_k": 5}, fields).has_finalists


def test_a_temperature_that_makes_ties_among_the_finalists_favours_the_lower_id():
    logits = np.zeros(VOCAB)
    logits[np.arange(100) * 100 + 50] = np.linspace(1e28, 1e29, 100)  # all are clipped to one value
    assert tokens_alone({"temperature": 1e-4, "top_k": 1}, [logits]) == [50]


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


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}], ids=str)
def test_a_sampler_of_one_launch_reports_bad_rows_and_padding(fields):
    batch, logits = Batch(), np.tile(spread_logits(), (6, 1))
    for slot in range(5):
        batch.admit(slot, fields, [1, 2])
    logits[0, 77], logits[1, VOCAB - 1], logits[2], logits[3] = np.nan, np.inf, np.nan, -np.inf
    logits[4:, 600] = 9
    sampled = batch.sample([0, 1, 2, 3, 4, -1], logits)
    assert sampled.status.tolist() == [NAN, NAN, NAN, NOTHING_LIVE, OK, ABSENT]
    assert sampled.token.tolist() == [0, 0, 0, 0, 600, 0]
    assert np.asarray(batch.draws.state.lengths)[4:, 1].tolist() == [3] + [0] * (harness.SLOTS - 4)


def test_padding_rows_and_full_histories_leave_other_slots_alone():
    batch = Batch()
    for slot in range(harness.SLOTS):
        batch.admit(slot, RICH, [3] * MAX_LEN if slot == 4 else [slot])
    before = jax.tree.map(np.array, batch.draws.state)
    batch.sample([-1, 4, -1], spread_logits())
    others = np.arange(harness.SLOTS + 1) != 4
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(batch.draws.state), strict=True):
        np.testing.assert_array_equal(old[others], np.asarray(new)[others])


def test_logprobs_are_the_models_own_whatever_the_stages_do():
    batch, logits = Batch(), spread_logits()
    batch.admit(0, {"logprobs": 0, "temperature": 0, "logit_bias": {77: 50}})
    sampled, expected = batch.sample([0], logits), log_softmax(logits.astype(np.float64))
    assert sampled.token[0] == 77
    np.testing.assert_allclose(sampled.logprob[0], expected[77], atol=1e-5)
    np.testing.assert_array_equal(sampled.top_ids[0], np.argsort(-logits)[:20])
    np.testing.assert_allclose(sampled.top_logprobs[0], np.sort(expected)[::-1][:20], atol=1e-5)


def compiled_programs():
    batch = Batch()
    draws = abstract(harness.mesh_of(jax.devices()[0]), RANK, batch.draws)
    return [shape.compile() for shape in [batch.sampler.admit_shape(draws), *batch.sampler.shapes(draws, ROWS)]]


def test_the_listed_programs_serve_all_settings():
    rng, batch = np.random.default_rng(0), Batch()
    compiled_programs()
    with compilations() as seen:
        for _ in range(5):
            for slot in EVERY_ROW:
                admit_at_random(rng, batch, slot)
            batch.sample(EVERY_ROW, spread_logits())
        for fields in WITH_FINALISTS:
            batch.admit(0, fields, [1, 2])
            batch.sample([0], spread_logits())
    assert seen == []


def test_the_state_is_updated_in_place_and_nothing_sorts_the_vocabulary():
    state, text = Batch().draws.state, "".join(program.as_text() for program in compiled_programs())
    tables = {",".join(map(str, leaf.shape)) for leaf in jax.tree.leaves(state) if leaf.size >= state.history.size}
    assert not tables & set(re.findall(r"\[([0-9,]+)\]\S* copy\(", text))
    assert max(size for program in compiled_programs() for size in sorted_lengths(program.as_text())) < VOCAB / 2


def test_requests_in_the_default_order_share_their_turns():
    def turns(*requests):
        return schedule_of(*requests).turns

    usual = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}
    assert turns(usual, {"top_k": 5}, {"temperature": 0}) == (Op.TOP_K,)
    assert turns(usual | {"presence_penalty": 1}, usual | {"min_p": 0.1}) == (
        (Op.PENALTIES, Op.TEMPERATURE, Op.TOP_K, Op.MIN_P)
    )


@pytest.mark.slow
def test_a_users_function_sees_the_history_and_cannot_undo_a_mask():
    def count_on(logits, history, length):
        return -jnp.abs(jnp.arange(len(logits)) - history[length - 1] - 1.25)

    batch, allowed = Batch(process=count_on), np.arange(VOCAB)[None] != 13
    batch.admit(2, {"temperature": 0}, [4, 10])
    tokens = [batch.sample([2], np.zeros(VOCAB), mask).token[0] for mask in (None, allowed, allowed, None)]
    assert tokens == [11, 12, 14, 15]


def test_a_step_ends_on_slots_that_were_never_admitted():
    assert Batch().sample([-1, 0], spread_logits()).status.tolist() == [ABSENT, OK]
