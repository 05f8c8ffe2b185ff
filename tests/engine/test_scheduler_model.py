"""Scheduler and cache together, under any order of events. The toy device checks every page that is read."""

from collections import Counter

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from jaxinfer.cache.groups import CacheGroups
from jaxinfer.engine.request import Pooling
from tests.engine.toy_device import NoRepeats, SteppedMasks, ToyEngine, continuation, logprob, state

STEMS = [[0, 1, 2, 2, 1, 0, 0, 1] * 2, [0, 1, 2, 2, 1, 1, 2, 0] * 2, [2] * 16]
PROMPTS = st.sampled_from([stem[:length] for stem in STEMS for length in range(1, len(stem) + 1)])
MOST_TOKENS = 14
LONGEST = len(STEMS[0]) + MOST_TOKENS
LAYERS = [(None,), (3,), (None, 4), (1, None), (5, 5, None, 5, 5, None), (2, 9, None, 2)]

seen = Counter()  # so that the test cannot pass by never meeting what it is about


class Serving(RuleBasedStateMachine):
    engine = None

    @initialize(
        windows=st.sampled_from(LAYERS),
        page_size=st.sampled_from([1, 2, 4]),
        slots=st.integers(1, 5),
        spare_tokens=st.integers(0, 16),
        spare_blocks=st.sampled_from([0, 1, 4, 12, 100]),
        drafts=st.sampled_from([3, 1, 0]),
        ranks=st.sampled_from([1, 1, 2, 3]),
        prefix_cache=st.sampled_from([True, True, True, False]),
        snapshots=st.sampled_from([0, 0, 0, 1, 6]),
    )
    def start(self, windows, page_size, slots, spare_tokens, spare_blocks, drafts, ranks, prefix_cache, snapshots):
        step_tokens = slots + spare_tokens
        least = CacheGroups.of(windows).blocks_for(LONGEST, page_size, step_tokens)
        self.engine = ToyEngine(
            windows, least + spare_blocks, page_size, slots, step_tokens, drafts, ranks, prefix_cache, snapshots
        )
        self.engine.loop._masks = SteppedMasks()
        self.expected, self.aborted = {}, set()
        self.has_window, self.prefix_cache = any(windows), prefix_cache

    @rule(
        prompt=PROMPTS,
        max_tokens=st.integers(1, MOST_TOKENS),
        n=st.sampled_from([1, 1, 2, 6]),
        stop=st.sampled_from([None, None, None, 2]),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
        background=st.sampled_from([False, False, False, True]),
        salt=st.sampled_from([None, None, None, "a"]),
        costly=st.sampled_from([False] * 7 + [True]),
        score_prompt=st.sampled_from([False, False, False, True]),
    )
    def arrive(self, prompt, max_tokens, n, stop, priority, background, salt, costly, score_prompt):
        options = {"priority": priority, "background": background, "cache_salt": salt, "score_prompt": score_prompt}
        for sequence in self.engine.submit(prompt, max_tokens, n, stop, costly, **options):
            self.expected[sequence] = continuation(prompt, max_tokens, stop)
        self.engine.step()

    @rule(prompt=PROMPTS, priority=st.sampled_from([0, 1]), n=st.sampled_from([1, 3]))
    def arrive_only_to_be_scored(self, prompt, priority, n):
        for sequence in self.engine.submit(prompt, 0, n, priority=priority, score_prompt=True):
            self.expected[sequence] = [None]
        self.engine.step()

    @rule(prompt=PROMPTS, priority=st.sampled_from([0, 1]), kind=st.sampled_from(["mean", "first", "last", "labels"]))
    def arrive_to_be_pooled(self, prompt, priority, kind):
        every = range(len(prompt))
        pooling = Pooling({"mean": every, "first": every[:1]}.get(kind, every[-1:]), (2, 0) * (kind == "labels"))
        for sequence in self.engine.submit(prompt, 0, 2, priority=priority, pooling=pooling):
            self.expected[sequence] = [None]
        self.engine.step()

    @rule(
        prompt=PROMPTS,
        max_tokens=st.integers(1, MOST_TOKENS),
        priority=st.sampled_from([0, 1]),
        delays=st.lists(st.sampled_from([0, 0, 1, 3]), min_size=1, max_size=4),
    )
    def arrive_with_a_constraint(self, prompt, max_tokens, priority, delays):
        [sequence] = self.engine.submit(prompt, max_tokens, priority=priority, constraint=NoRepeats(delays))
        self.expected[sequence] = continuation(prompt, max_tokens, no_repeats=True)
        seen["constraints with late masks"] += any(delays)
        self.engine.step()

    @rule(which=st.integers(0, 20), priority=st.sampled_from([0, -1]))
    def continue_a_conversation(self, which, priority):
        """Its prompt is what another has so far, and one token more, so it can share pages that decodes wrote."""
        if earlier := [sequence for sequence in self.expected if len(sequence.tokens) + 2 <= LONGEST]:
            prompt = [*earlier[which % len(earlier)].tokens, 0]
            [sequence] = self.engine.submit(prompt, 1, priority=priority)
            self.expected[sequence] = continuation(prompt, 1)
            self.engine.step()

    @rule(which=st.integers(0, 20))
    def abort(self, which):
        if live := [sequence for sequence in self.expected if not sequence.done]:
            self.aborted.add(sequence := live[which % len(live)])
            self.engine.loop.drop(sequence)

    @rule(times=st.integers(1, 6))
    def step(self, times):
        self.engine.step(times)

    @invariant()
    def outputs_begin_as_they_would_alone(self):
        for sequence, expected in self.expected.items():
            output = self.engine.output(sequence)
            assert output == expected[: len(output)]

    def teardown(self):
        if self.engine is None:
            return
        self.engine.finish()
        for sequence in self.expected.keys() - self.aborted:
            assert self.engine.output(sequence) == self.expected[sequence]
            assert self.engine.updates[sequence][-1].finish_reason
            if sequence.request.score_prompt:
                self.check_scores(sequence)
            if sequence.request.pooling:
                self.check_vector(sequence)
        for scheduler in self.engine.loop.schedulers:
            self.check_nothing_is_held(scheduler)
        self.count_what_happened()

    def check_scores(self, sequence):
        prompt, scores = sequence.request.prompt, self.engine.updates[sequence][0].prompt_logprobs
        assert [each.logprob for each in scores] == [logprob(prompt[:at], prompt[at]) for at in range(1, len(prompt))]

    def check_vector(self, sequence):
        prompt, (positions, labels) = sequence.request.prompt, sequence.request.pooling
        mean = np.mean([state(prompt[: at + 1]) for at in positions], axis=0)
        expected = [logprob(prompt, label) for label in labels] if labels else mean
        np.testing.assert_allclose(self.engine.updates[sequence][0].pooled, expected, rtol=1e-5)
        seen["vectors after a cached prefix"] += bool(sequence.cached_tokens)

    def check_nothing_is_held(self, scheduler):
        sizes, pool = self.engine.sizes, scheduler.cache._pool
        assert (scheduler.cache.free_slots, scheduler.cache.use) == (sizes.max_num_seqs, 0)
        assert sorted(pool.acquire(sizes.blocks)) == list(range(1, sizes.blocks + 1))
        assert not scheduler.queue._shares and not scheduler.queue._holdings and scheduler.queue.waiting_tokens == 0
        assert not self.engine.loop._masks.pending and not self.engine.loop._costly

    def count_what_happened(self):
        runner = self.engine.runner
        hits = sum(bool(sequence.cached_tokens) for sequence in self.expected)
        preemptions = runner.preemptions
        assert self.prefix_cache or not hits
        seen["aborts"] += len(self.aborted)
        seen["accepted drafts"] += runner.accepted_drafts
        seen["rejected drafts"] += runner.rejected_drafts
        seen["hits with a window"] += hits * self.has_window
        seen["preemptions with the prefix cache"] += preemptions * self.prefix_cache
        seen["preemptions with a window and drafts"] += preemptions * (self.has_window and runner.rejected_drafts > 0)
        seen["hits with a recurrent layer"] += hits * self.engine.sizes.groups.states
        seen["preemptions with a recurrent layer"] += preemptions * self.engine.sizes.groups.states
        seen["rejected drafts with a recurrent layer"] += runner.rejected_drafts * self.engine.sizes.groups.states
        seen["preemptions on several ranks"] += preemptions * (runner.ranks > 1)


def test_every_request_ends_with_its_own_tokens_and_nothing_leaks():
    quick = settings(
        max_examples=120,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Serving, settings=quick)
    assert min(seen.values()) >= 10, seen
