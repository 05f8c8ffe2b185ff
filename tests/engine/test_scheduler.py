"""What the scheduler promises, counted in steps of a toy device."""

import subprocess
import sys
import threading

import pytest

from jaxinfer.engine import loop
from tests.engine.toy_device import NoRepeats, SteppedMasks, ToyEngine, continuation

FIRST_TOKEN = 2  # steps on an idle engine: one launches it, and the next collects it


def steps_to_first_token(engine, sequence):
    return engine.steps_until(lambda: engine.output(sequence))


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prefill():
    engine = ToyEngine()
    [stream] = engine.submit([1], 50)
    engine.step()
    [long] = engine.submit([2] * 160)
    engine.step(10)
    assert (len(engine.output(stream)), long.computed) == (10, 150)


@pytest.mark.parametrize("windows", [(None,), (6, 6, None)])
@pytest.mark.parametrize("step_tokens", [8, 200])
def test_requests_that_arrive_together_compute_their_common_prefix_once(step_tokens, windows):
    engine = ToyEngine(windows, step_tokens=step_tokens)
    sequences = [engine.submit([1] * 40 + [last])[0] for last in range(4)]
    engine.finish()
    assert engine.runner.tokens == 40 + 4
    assert [each.cached_tokens for each in sequences] == [0, 40, 40, 40]


def test_prefixes_are_shared_only_under_equal_salts():
    engine = ToyEngine()
    sequences = [engine.submit([1] * 9, cache_salt=salt)[0] for salt in (None, "a", "", "a", None, "\ud800")]
    engine.finish()
    assert [each.cached_tokens for each in sequences] == [0, 0, 0, 8, 8, 0]


def test_a_window_lets_a_sequence_outgrow_the_cache():
    engine = ToyEngine((8,), blocks=7)
    [sequence] = engine.submit([0, 1, 2] * 40, 100)
    engine.finish()
    assert engine.output(sequence) == continuation([0, 1, 2] * 40, 100)
    assert engine.runner.admissions == 1


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("prompt_length", "blocks", "step_tokens"), [(1, 256, 8), (100, 256, 16), (20, 16, 16)])
def test_a_bulk_request_does_not_make_another_wait(prompt_length, blocks, step_tokens, ranks):
    engine = ToyEngine(slots=8, step_tokens=step_tokens, blocks=blocks, ranks=ranks, prefix_cache=False)
    bulk = engine.submit([1] * prompt_length, 32, n=40)
    for _ in range(5):
        engine.step(7)
        [chat] = engine.submit([2])
        its_turn = not any(each in scheduler.running for each in bulk for scheduler in engine.loop.schedulers)
        assert steps_to_first_token(engine, chat) <= FIRST_TOKEN + its_turn
    engine.finish()
    assert [engine.output(each) for each in bulk] == [continuation([1] * prompt_length, 32)] * 40


def test_background_requests_give_up_every_slot_whatever_their_priority():
    engine = ToyEngine()
    for _ in range(8):
        engine.submit([1], 32, background=True, priority=-5)
    engine.step(3)
    chats = [engine.submit([2], 20, priority=5)[0] for _ in range(4)]
    engine.step(FIRST_TOKEN)
    assert all(map(engine.output, chats))


def test_two_bulk_requests_get_equal_shares_and_then_stop_preempting():
    engine = ToyEngine(slots=7)
    first = engine.submit([1], 30, n=20)
    engine.step(3)
    second = engine.submit([2], 30, n=20)
    engine.step(10)
    running = engine.loop.schedulers[0].running
    assert [sum(each in running for each in own) for own in (first, second)] == [4, 3]
    engine.finish()
    assert engine.runner.admissions == 40 + 3


def test_bulk_requests_take_turns_at_a_single_slot():
    engine = ToyEngine(slots=1)
    first, second = engine.submit([1], 3, n=2), engine.submit([2], 3, n=2)
    engine.steps_until(lambda: second[0].done)
    assert [each.done for each in first] == [True, False]


def test_a_long_prompt_is_read_to_its_end_before_a_later_one_begins():
    engine = ToyEngine()
    [first], [second] = engine.submit([1] * 64), engine.submit([2] * 64)
    engine.step(4)
    assert (first.computed, second.computed) == (64, 0)


def test_lower_priority_values_start_first_and_ties_go_by_arrival():
    engine = ToyEngine(slots=1)
    sequences = [engine.submit([1], 3, priority=priority)[0] for priority in (1, 0, -3, 0, 1)]
    order = []
    while engine.loop.busy:
        engine.step()
        order += [index for index, each in enumerate(sequences) if each.done and index not in order]
    assert order == [2, 1, 3, 0, 4]


@pytest.mark.parametrize(("priorities", "loser"), [((0, 0), 1), ((1, 0), 0)])
def test_when_the_cache_is_full_the_highest_priority_value_is_preempted_and_then_the_newest(priorities, loser):
    engine = ToyEngine(blocks=8)
    sequences = [engine.submit([first], 30, priority=priority)[0] for first, priority in enumerate(priorities)]
    engine.steps_until(lambda: any(each.done for each in sequences))
    assert [each.done for each in sequences] == [index != loser for index in range(2)]


def test_an_urgent_request_takes_the_place_of_a_running_one():
    engine = ToyEngine(slots=1)
    [ordinary] = engine.submit([1], 30)
    engine.step(5)
    [urgent] = engine.submit([2], priority=-1)
    assert steps_to_first_token(engine, urgent) == FIRST_TOKEN
    engine.finish()
    assert engine.output(ordinary) == continuation([1], 30)


def test_a_short_prompt_passes_a_long_one_which_keeps_half_of_each_step():
    engine = ToyEngine(slots=40, step_tokens=40)
    [long] = engine.submit([1] * 400)
    engine.step()
    chats = [engine.submit([2, 0, index % 3, index // 3, 1])[0] for index in range(9)]
    engine.step()
    assert long.computed == 40 + 20
    engine.step()
    assert [bool(engine.output(chat)) for chat in chats] == [True] * 4 + [False] * 5


def test_a_rank_with_free_slots_is_used_although_another_has_more_cache():
    engine = ToyEngine(ranks=2)
    for length in [500] + [10] * 9:
        engine.submit([1] * length)
    assert [len(scheduler.queue.waiting) for scheduler in engine.loop.schedulers] == [5, 5]


def test_a_bulk_request_is_spread_over_the_ranks_although_it_may_displace_on_only_one():
    engine = ToyEngine(ranks=2, slots=1)
    engine.submit([1], 30, background=True)
    engine.submit([1], 30)
    engine.step()
    engine.submit([2], 30, n=20)
    assert [len(scheduler.queue.waiting) for scheduler in engine.loop.schedulers] == [10, 10]


def test_a_newcomer_goes_to_the_rank_where_it_may_displace():
    engine = ToyEngine(ranks=2, slots=1)
    for background in (False, True, True, True):
        engine.submit([1], 30, background=background)
    engine.submit([1] * 50, 30, background=True)
    engine.submit([1] * 99, 30, background=True)
    engine.step()
    [chat] = engine.submit([2])
    assert steps_to_first_token(engine, chat) == FIRST_TOKEN


@pytest.mark.parametrize("model", [{}, {"windows": (8, None)}, {"windows": (8,)}, {"snapshots": 8}])
def test_a_conversation_returns_to_the_rank_that_holds_most_of_it(model):
    engine = ToyEngine(ranks=3, **model)
    turns = [engine.submit([1] * 8 + [number] * 13, 2)[0] for number in (0, 1, 2)]
    engine.finish()
    for turn in turns[::-1]:
        [later] = engine.submit([*turn.tokens, 0], 30)
        engine.step()
        assert (later.rank, later.cached_tokens) == (turn.rank, 20)
    assert [turn.rank for turn in turns] == [0, 1, 2]


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [
        ({"slots": 16}, [0, 0, 0, 1, 0, 1]),  # it is never more than three ahead
        ({"slots": 2}, [0, 0, 1, 1]),
        ({"slots": 16, "blocks": 12}, [0, 0, 1]),
    ],
)
def test_the_rank_with_the_prefix_is_passed_over_once_it_is_much_busier_or_full(sizes, ranks):
    engine = ToyEngine(ranks=2, **sizes)
    engine.submit([1] * 21)
    engine.finish()
    assert [engine.submit([1] * 20 + [2] * 4)[0].rank for _ in ranks] == ranks


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_next_turn_of_a_conversation_finds_the_whole_reply_cached(drafts):
    engine = ToyEngine(drafts=drafts)
    [first] = engine.submit([1, 2], 39)
    engine.finish()
    [second] = engine.submit([*first.tokens, 0])
    engine.finish()
    assert second.cached_tokens == 40


def test_accepted_drafts_save_steps():
    plain, drafting = ToyEngine(), ToyEngine(drafts=3)
    outputs = []
    for engine in (plain, drafting):
        [sequence] = engine.submit([1, 2], 100)
        engine.finish()
        outputs.append(engine.output(sequence))
    assert outputs == [continuation([1, 2], 100)] * 2
    assert drafting.loop.stats().steps == plain.loop.stats().steps - drafting.runner.accepted_drafts < 60


@pytest.mark.parametrize(("drafts", "cached"), [(0, 40), (3, 32)])
def test_the_next_turn_of_a_conversation_finds_the_pages_that_decodes_wrote(drafts, cached):
    """Pages are offered when a sequence reserves, which with drafts is up to two steps' tokens ahead."""
    engine = ToyEngine(drafts=drafts)
    [first] = engine.submit([1, 2], 41)
    engine.finish()
    [second] = engine.submit([*first.tokens, 0], 5)
    engine.finish()
    assert second.cached_tokens >= cached
    assert engine.output(second) == continuation([*first.tokens, 0], 5)


def test_a_page_is_not_shared_while_its_last_token_waits_for_room_for_its_drafts():
    engine = ToyEngine(blocks=2, page_size=16, step_tokens=64, drafts=3)
    engine.submit([1], 14)
    [stalled] = engine.submit([2] * 15, 7)
    engine.step(3)
    assert (stalled.computed, len(stalled.tokens)) == (15, 16)
    [urgent] = engine.submit([*stalled.tokens, 0], priority=-1)
    engine.finish()
    assert urgent.cached_tokens == 0


def test_a_long_prompt_that_needs_room_waits_for_the_short_ones_that_have_passed_it():
    engine = ToyEngine((8,), blocks=7)
    prompts = [[0, 1, 2] * 30, [0], [1], [2]]
    sequences = engine.submit(prompts[0])
    engine.step()
    sequences += [engine.submit(prompt)[0] for prompt in prompts[1:]]
    engine.step()
    assert [each.computed for each in sequences] == [16, 1, 1, 1]
    engine.finish()
    assert [engine.output(each) for each in sequences] == [continuation(prompt, 1) for prompt in prompts]


def test_a_preempted_sequence_goes_on_before_its_clients_others_start():
    engine = ToyEngine(slots=1)
    first, second = engine.submit([1], 10, n=2)
    engine.step(3)
    engine.submit([2], priority=-1)
    engine.steps_until(lambda: first.done)
    assert not engine.output(second)


def test_a_costly_sampler_joins_few_of_the_others_steps_and_runs_freely_alone():
    engine = ToyEngine()
    [costly], [stream] = engine.submit([1], 50, costly=True), engine.submit([2], 2 * loop.COSTLY_PERIOD + 1)
    engine.steps_until(lambda: stream.done)
    assert len(engine.output(costly)) == 1 + 2
    assert engine.finish() <= 50 - 3 + 1
    assert engine.output(costly) == continuation([1], 50)


def test_a_costly_sampler_does_not_give_way_to_a_batch_job():
    engine = ToyEngine()
    engine.submit([2], 100, background=True)
    [costly] = engine.submit([1], 20, costly=True)
    assert engine.steps_until(lambda: costly.done) == 20 + 1


class Gated:
    """A constraint whose masks are ready only when the test says so."""

    def __init__(self):
        self.permits, self.tokens = threading.Semaphore(0), []

    def fill_mask(self, mask):
        assert self.permits.acquire(timeout=600)

    def advance(self, token):
        self.tokens.append(token)


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_row_whose_mask_is_late_sits_out_while_the_others_go_on(drafts):
    engine, constraint = ToyEngine((3, None), page_size=2, drafts=drafts), Gated()
    [slow], [stream] = engine.submit([1, 0, 2, 2], 6, constraint=constraint), engine.submit([2], 4000)
    for given in range(6):
        before = len(engine.output(stream))
        engine.step(4)
        assert len(engine.output(slow)) == given and len(engine.output(stream)) >= before + 3
        constraint.permits.release()
        engine.loop._masks.pending[slow].result()
        assert engine.steps_until(lambda count=given: len(engine.output(slow)) > count) == FIRST_TOKEN
    assert engine.output(slow) == continuation([1, 0, 2, 2], 6)
    assert constraint.tokens == engine.output(slow)[:-1]


def test_a_sequence_that_is_preempted_while_its_mask_is_late_keeps_that_mask():
    engine, constraint = ToyEngine(slots=1), NoRepeats(delays=[0, 9])
    engine.loop._masks = SteppedMasks()
    [slow] = engine.submit([1], 8, constraint=constraint)
    engine.step(3)
    engine.submit([2], priority=-1)
    engine.steps_until(lambda: len(engine.output(slow)) == 2)
    assert engine.runner.preemptions == 1 and constraint.drawn[:1] == engine.output(slow)[:1]
    engine.finish()
    assert engine.output(slow) == continuation([1], 8, no_repeats=True)


def test_the_scheduler_does_not_import_jax():
    check = "import sys, jaxinfer.engine.scheduler; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
