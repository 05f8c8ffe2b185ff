"""Random settings and orders in mixed batches, with rows that come and go, against the naive loops."""

import numpy as np
import pytest

from jaxinfer.sampling import OK, SamplingParams
from tests.sampling import naive
from tests.sampling.batch import ROWS, SLOTS, VOCAB, Batch, random_history, random_logits
from tests.tiers import tier

ALPHABET = 6  # histories, biases and stop tokens use these ids, which the logits favour so that they matter
END_IDS = (0,)
CHOICES = [  # each entry is a group of fields that are set together, with the values that they are picked from
    {"logit_bias": [[(1, 2.3), (1, 0.4), (3, False)], [(9_999, 7.7), (2, -1.9)]]},
    {"min_tokens": [1, 3], "stop_token_ids": [[], [4, 5]]},
    {"repeat_penalty": [0.83, 1.37]},
    {"repetition_penalty": [1.21]},
    {"repeat_last_n": [0, 1, 3, 64, 10**12]},
    {"frequency_penalty": [-0.013, 0.11], "presence_penalty": [0, 0.67]},
    {
        "dry_multiplier": [0.81],
        "dry_base": [1.0, 1.13],
        "dry_allowed_length": [0, 1, 2],
        "dry_penalty_last_n": [5, 64, 10**12],
    },
    {"temperature": [0, 0.61, 0.61, 1.7]},
    {"dynatemp_range": [0.31], "dynatemp_exponent": [0.7, 1]},
    {"top_n_sigma": [0.9, 2.7]},
    {"top_k": [1, 5, 40, 500]},
    {"typical_p": [0.23, 0.87]},
    {"top_p": [0, 0.53, 0.91]},
    {"min_p": [0.003, 0.21]},
    {"xtc_probability": [0.5, 1], "xtc_threshold": [0.003, 0.11]},
    {"min_keep": [2, 7, 200]},
    {"mirostat": [0, 0, 1, 2], "mirostat_tau": [1.3, 5], "mirostat_eta": [0.1, 0.7]},
    {"adaptive_target": [-1, 0.1, 0.6], "adaptive_decay": [0, 0.9]},
]


def one_of(rng, values):
    return values[rng.integers(len(values))]


def random_fields(rng):
    fields = {name: one_of(rng, values) for group in CHOICES if rng.random() < 0.35 for name, values in group.items()}
    if "repeat_penalty" in fields:
        fields.pop("repetition_penalty", None)
    if rng.random() < 0.5:
        fields["samplers"] = "".join(rng.choice(list(naive.LETTERS), rng.integers(14)))
    return fields | {"seed": int(rng.integers(2**32))}


def admit_at_random(rng, batch, slot):
    fields, prompt = random_fields(rng), random_history(rng, one_of(rng, [1, 4, 70, 400]), ALPHABET)
    breakers = one_of(rng, [[], [[5]], [[1, 2], [3, 3, 0]]])
    batch.admit(slot, fields, prompt, end_ids=END_IDS, breakers=breakers)
    return naive.Choice(fields, SamplingParams(**fields), prompt, END_IDS, breakers)


SLOW_CASES = [pytest.param(seed, ("tpu", "gpu")[seed % 2], marks=tier(seed, slow=[3])) for seed in range(2, 8)]


@pytest.mark.parametrize(("seed", "platform"), [(0, "tpu"), (1, "tpu"), *SLOW_CASES])
def test_every_row_follows_its_own_chain(seed, platform):
    rng, batch = np.random.default_rng(seed), Batch(platform)
    choices = {slot: admit_at_random(rng, batch, slot) for slot in range(SLOTS)}
    compared = too_close = 0
    for _ in range(60):
        slots = rng.permutation(SLOTS)[: rng.integers(ROWS // 2, ROWS + 1)].tolist()
        logits = np.stack([random_logits(rng) for _ in slots])
        logits[:, :ALPHABET] = logits.max(-1, keepdims=True) + rng.normal(0, 1, (len(slots), ALPHABET))
        allowed = rng.random(logits.shape) < rng.choice([0.5, 1, 1], (len(slots), 1))
        allowed[:, 2] = True
        heads, tails = (batch.final_logits(slots, logits, allowed, [coin] * len(slots)) for coin in (0, 0.9))
        sampled = batch.sample(slots, logits, allowed)
        assert (sampled.status == OK).all()

        for row, (slot, token) in enumerate(zip(slots, sampled.token.tolist(), strict=True)):
            choice = choices[slot]
            try:
                possible = []
                for coin, (final, _) in ((0, heads), (0.9, tails)):
                    expected = choice.distribution(logits[row], allowed[row], coin)
                    actual = naive.softmax(final[row])
                    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-12, err_msg=str(choice.fields))
                    possible.append(expected[token] > 0)
                assert any(possible)
                compared += 1
                choice.accept(token)
                # Adaptive-p's next step depends on how XTC's coin fell, which is not reported.
                leaves = rng.random() < 0.15 or (choice.p.xtc_probability == 0.5 and choice.p.adaptive_target >= 0)
            except naive.TooClose:
                too_close, leaves = too_close + 1, True
            if leaves:
                choices[slot] = admit_at_random(rng, batch, slot)
    assert too_close < 0.05 * compared


def test_a_default_window_does_not_move_the_additive_penalties():
    def penalised(params):
        batch = Batch()
        batch.admit(0, params, [1, 2])
        for token in (3, 4, 5):
            batch.force([0], [token])
        return np.flatnonzero(batch.final_logits([0], np.zeros(VOCAB))[0][0]).tolist()

    request, window = SamplingParams(presence_penalty=1), SamplingParams(repeat_last_n=4)
    assert penalised(request.with_defaults(window)) == [3, 4, 5]
    assert penalised(window.with_defaults(request)) == [2, 3, 4, 5]
