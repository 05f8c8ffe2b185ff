"""The draft length, on devices whose step times are a formula."""

import pytest

from jaxinfer.engine.sizes import adaptive_draft_lengths
from jaxinfer.speculation.acceptance import PROMISING, CheckedAcceptance, DraftRecord
from jaxinfer.speculation.length import DraftLength, StepShape

LENGTHS = (1, 3, 7)
SECONDS = {
    "bound by bandwidth": lambda tokens: 1 + 0.01 * tokens,
    "bound by arithmetic from 4 tokens": lambda tokens: max(1, tokens / 4),
    "bound by arithmetic": lambda tokens: tokens,
}


def rate(rows, acceptance, drafts, seconds):
    return rows * sum(acceptance**number for number in range(1 + drafts)) / seconds(rows * (1 + drafts))


def run(length, rows, acceptance, seconds, steps=3000):
    """Tokens a second."""
    tokens = total = 0
    for _ in range(steps):
        drafts = length.choose(rows, [acceptance] * rows)
        took = seconds(rows * (1 + drafts))
        length.record(StepShape(rows * (1 + drafts), drafts), took)
        tokens, total = tokens + took * rate(rows, acceptance, drafts, seconds), total + took
    return tokens / total


@pytest.mark.parametrize("device", SECONDS)
@pytest.mark.parametrize("acceptance", [0.5, 0.8, 0.97])
def test_it_comes_near_the_best_fixed_length_as_the_load_changes_and_never_loses_to_none(device, acceptance):
    length, seconds = DraftLength(LENGTHS, lambda tokens: tokens), SECONDS[device]
    for rows in (1, 32, 2):
        achieved = run(length, rows, acceptance, seconds)
        assert achieved > 0.93 * max(rate(rows, acceptance, drafts, seconds) for drafts in LENGTHS)
        assert achieved > 0.98 * rate(rows, acceptance, 0, seconds)


def test_a_step_that_compiled_does_not_condemn_its_shape():
    length = DraftLength(LENGTHS, lambda tokens: tokens)
    length.record(StepShape(2, 1), 1000)
    assert run(length, 1, 0.9, SECONDS["bound by bandwidth"]) > 4


def test_a_sequence_is_promising_after_a_run_of_foreseen_tokens_and_not_after_a_few_misses():
    record, promising = DraftRecord(), []
    for token in [1, 1, 1, 1, 0, 0]:
        record.expected = [1]
        record.observe(token)
        promising.append(record.acceptance >= PROMISING)
    assert promising == [False, False, True, True, True, False]


def test_a_model_that_is_always_wrong_is_tried_in_one_step_of_twenty_and_is_trusted_again_once_right():
    judge, record = CheckedAcceptance(), DraftRecord(acceptance=CheckedAcceptance().usual)

    def steps_with_drafts(right, steps):
        tried = 0
        for _ in range(steps):
            if record.acceptance >= PROMISING:
                judge.learn(record, accepted=int(right), rejected=int(not right))
                tried += 1
            else:
                judge.pass_over([record])
        return tried

    assert 50 < steps_with_drafts(False, 2000) < 120
    assert steps_with_drafts(True, 100) > 75


def test_the_lengths_end_at_the_most_that_was_asked_for():
    assert [adaptive_draft_lengths(most) for most in (1, 5, 7)] == [(0, 1), (0, 1, 3, 5), (0, 1, 3, 7)]
