"""Where the prefix cache keeps a recurrent layer's state. Pages have 4 tokens and steps 16."""

import numpy as np

from tests.engine.toy_device import ToyEngine, continuation

TEXT = np.random.RandomState(0).randint(3, size=200).tolist()


def cached(engine, prompt, **request):
    [sequence] = engine.submit(prompt, 2, **request)
    engine.finish()
    assert engine.output(sequence) == continuation(prompt, 2)
    return sequence.cached_tokens


def other(start, length):
    """`TEXT` up to `start`, and then something else."""
    return TEXT[:start] + [(token + 1) % 3 for token in TEXT[start:length]]


def test_a_repeated_or_continued_prompt_starts_at_the_last_page_before_the_first_ones_end():
    engine = ToyEngine(snapshots=4)
    assert [cached(engine, TEXT[:length]) for length in (12, 12, 30, 31)] == [0, 8, 8, 28]
    assert cached(engine, TEXT[:12], cache_salt="other") == 0


def test_a_common_start_is_found_from_the_third_prompt_on():
    engine = ToyEngine(snapshots=4)
    assert [cached(engine, prompt) for prompt in (TEXT[:15], other(9, 15), other(10, 15))] == [0, 0, 8]


def test_choices_that_arrive_together_read_their_prompt_once():
    engine = ToyEngine(snapshots=4)
    sequences = engine.submit(TEXT[:11], 3, n=4)
    engine.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 8, 8, 8]
    assert all(engine.output(sequence) == continuation(TEXT[:11], 3) for sequence in sequences)


def test_a_long_prompt_keeps_its_latest_milestone_and_evicts_no_other_prompts_snapshot():
    engine = ToyEngine(snapshots=4)
    cached(engine, other(0, 9))
    cached(engine, TEXT[:170])
    assert (cached(engine, other(0, 9)), cached(engine, other(162, 170))) == (8, 160)


def test_the_least_recently_used_snapshot_is_evicted():
    engine, (a, b, c) = ToyEngine(snapshots=2), ([token] * 6 for token in range(3))
    assert [cached(engine, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 4, 0, 4, 0]


def test_without_the_prefix_cache_a_prompt_is_not_cut():
    engine = ToyEngine(snapshots=2, prefix_cache=False)
    [sequence] = engine.submit(TEXT[:15])
    engine.step()
    assert sequence.computed == 15
