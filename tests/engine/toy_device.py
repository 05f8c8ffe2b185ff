"""A stand-in for `Runner`, in plain Python. Its cache holds whole prefixes, so that reading a wrong page shows."""

import math
import zlib
from concurrent.futures import Future
from functools import partial
from itertools import accumulate, cycle, pairwise
from types import SimpleNamespace

import numpy as np

from jaxinfer.cache.groups import CacheGroups
from jaxinfer.engine.inputs import field_sizes, packed_size
from jaxinfer.engine.loop import Loop
from jaxinfer.engine.masks import Masks
from jaxinfer.engine.request import Request
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.sizes import Sizes
from jaxinfer.sampling import ABSENT, OK, SamplingParams

VOCAB = 3


def next_token(history, drawn):
    """The toy model. `drawn` stands for the sampler's feedback, which the history does not give."""
    return zlib.crc32(bytes([*history, drawn % 256])) % VOCAB


def logprob(history, target):
    return -float(zlib.crc32(bytes([*history, target])) % 1000)


def state(history):
    return [logprob(history, 0), logprob(history, 1)]


def continuation(prompt, max_tokens, stop=None, no_repeats=False):
    """What a request gets when it runs alone, with no cache."""
    output = []
    while len(output) < max_tokens and output[-1:] != [stop]:
        token = next_token([*prompt, *output], len(output))
        output.append((token + 1) % VOCAB if no_repeats and output[-1:] == [token] else token)
    return output


class NoRepeats:
    """A constraint that forbids the token drawn last. Under `SteppedMasks` its masks take these steps, in turn."""

    def __init__(self, delays):
        self.delays, self.drawn = cycle(delays), []

    def fill_mask(self, mask):
        if self.drawn:
            mask[0] &= ~(1 << self.drawn[-1])

    def advance(self, token):
        self.drawn.append(token)

    def copy(self):
        twin = NoRepeats([])
        twin.drawn = list(self.drawn)
        return twin


class SteppedMasks(Masks):
    """Without threads or clocks, so that a run can be repeated."""

    def __init__(self):
        super().__init__(VOCAB)
        self._quick_threads = self._slow_threads = self
        self._due, self._now = [], 0

    def request(self, sequence, tokens, drafts, seconds):
        super().request(sequence, tokens, drafts, math.inf)

    def submit(self, function, constraint, *args):
        future = Future()
        self._due.append((self._now + next(constraint.delays), future, partial(function, constraint, *args)))
        self._finish_due()
        return future

    def still_late(self):
        self._now += 1
        self._finish_due()
        return super().still_late()

    def wait(self, *args, **options):
        """Waiting brings no mask nearer."""

    wait_for_a_late_one = wait

    def _finish_due(self):
        for when, future, make_mask in self._due:
            if when <= self._now and not future.cancelled():
                future.set_result(make_mask())
        self._due = [entry for entry in self._due if entry[0] > self._now]


class ToyRank:
    def __init__(self, sizes, windows):
        self.sizes, self.windows = sizes, windows
        self.cache = {}  # (pool, block, offset): (layer, the tokens up to there)
        self.tables = {}  # (slot, page): blocks
        self.states = {}  # by row: a recurrent layer's tokens, and how many of them cannot be taken back
        self.history, self.drawn, self.drafts = {}, {}, {}
        self.hidden, self.logits = [], []  # each is the tokens that it was computed from

    def forward(self, tokens, slots, counts, lengths, new_pages):
        for slot, page, *blocks in np.reshape(new_pages, (-1, 2 + self.sizes.groups.tables)).tolist():
            if blocks[0]:
                self.tables[slot, page] = blocks
        chunks, self.hidden = [], []
        for slot, count, length in zip(slots, counts, lengths, strict=True):
            if count:
                given = tokens[len(self.hidden) :][:count]
                whole = self.history[slot][:length] if length else self.history[slot] + self.drafts[slot][: count - 1]
                assert not length or whole[-count:] == given
                chunks.append((slot, whole, len(whole) - count))
                self.hidden += [whole[: position + 1] for position in range(len(whole) - count, len(whole))]
        assert len({slot for slot, _, _ in chunks}) == len(chunks)
        for slot, whole, start in chunks if self.sizes.groups.states else ():
            known, absorbed = self.states[slot] if start else ([], 0)
            assert absorbed <= start and known[:start] == whole[:start]
            self.states[slot] = whole, start if len(whole) - start <= 1 + self.sizes.max_drafts else len(whole) - 1
        for layer, window in enumerate(self.windows):
            for slot, whole, start in chunks:
                for position in range(start, len(whole)):
                    self.cache[self.address(layer, slot, position)] = layer, whole[: position + 1]
            for slot, whole, start in chunks:
                for position in range(max(0, start + 1 - window) if window else 0, len(whole)):
                    assert self.cache[self.address(layer, slot, position)] == (layer, whole[: position + 1])

    def address(self, layer, slot, position):
        pool, table = self.sizes.groups.placements[layer]
        block = self.tables[slot, position // self.sizes.page_size][table]
        assert 0 < block <= self.sizes.blocks
        return pool, block, position % self.sizes.page_size

    def draw(self, slot, logits, mask):
        assert logits == self.history[slot]
        token = next_token(logits, self.drawn[slot])
        self.history[slot].append(token if mask >> token & 1 else (token + 1) % VOCAB)
        self.drawn[slot] += 1
        return self.history[slot][-1]

    def propose(self, slot):
        """Right two times in three."""
        guess = list(self.history[slot])
        for ahead in range(self.sizes.max_drafts):
            errs = zlib.crc32(bytes(guess[::-1])) % 3 == 0
            guess.append((next_token(guess, self.drawn[slot] + ahead) + errs) % VOCAB)
        self.drafts[slot] = guess[len(self.history[slot]) :]
        return self.drafts[slot]


class ToyRunner:
    def __init__(self, sizes, windows, ranks):
        config = SimpleNamespace(vocab_size=VOCAB, vision=None)
        self.programs = SimpleNamespace(sizes=sizes, engine_config=SimpleNamespace(model_config=config))
        self.ranks, self.sizes = ranks, sizes
        self.devices = [ToyRank(sizes, windows) for _ in range(ranks)]
        self.tokens = self.admissions = self.preemptions = self.accepted_drafts = self.rejected_drafts = 0

    def by_rank(self, array):
        return zip(self.devices, np.reshape(array, (self.ranks, -1)).tolist(), strict=True)

    def admit(self, slot, tokens, prompt_length, feedback):
        self.admissions += 1
        for device, (own,) in self.by_rank(slot):
            device.history[own], device.drafts[own] = tokens.tolist(), []
            device.drawn[own] = int(feedback[0]) if len(tokens) > prompt_length else 0

    def feedback(self, slot):
        self.preemptions += 1
        return np.float32([[device.drawn.get(own, -1), 0] for device, (own,) in self.by_rank(slot)])

    def set_pages(self, slot, blocks):
        for device, (own,) in self.by_rank(slot):
            device.tables |= {(own, page): row for page, row in enumerate(blocks.tolist())}

    def copy_state(self, rows):
        for device, (source, target) in self.by_rank(rows):
            assert max(source, target) < self.sizes.snapshot_rows.stop
            device.states[target] = device.states.get(source)

    def forward(self, packed):
        [bucket] = [n for n in self.sizes.token_buckets if packed_size(n, self.sizes) * self.ranks == len(packed)]
        borders = list(accumulate(field_sizes(bucket, self.sizes), initial=0))
        for device, row in self.by_rank(packed):
            device.forward(*(row[start:end] for start, end in pairwise(borders)))
            assert len(device.hidden) <= self.sizes.max_step_tokens
            self.tokens += len(device.hidden)

    def head(self, rows):
        for device, own in self.by_rank(rows):
            device.logits = [device.hidden[row] if row < len(device.hidden) else None for row in own]

    def score(self, rows, targets):
        logprobs = [
            logprob(device.hidden[row], target) if row < len(device.hidden) else 0
            for (device, own_rows), (_, own_targets) in zip(self.by_rank(rows), self.by_rank(targets), strict=True)
            for row, target in zip(own_rows, own_targets, strict=True)
        ]
        no_alternatives = np.zeros((len(rows), 0))
        return np.float32(logprobs), no_alternatives, no_alternatives, np.ones(len(rows), int)

    def pool(self, segments):
        sums = np.zeros((self.ranks, self.sizes.score_rows, 2), np.float32)
        for rank, (device, own) in enumerate(self.by_rank(segments)):
            for row, segment in enumerate(own):
                if segment < self.sizes.score_rows:
                    sums[rank, segment] += state(device.hidden[row])
        return sums.reshape(-1, 2)

    def score_labels(self, rows, labels):
        by_label = [self.score(rows, labels[:, column])[0] for column in range(VOCAB)]
        return np.stack(by_label, axis=1)

    def sample(self, slots, masks, drafts):
        drafts = np.zeros_like(slots) if drafts is None else drafts
        width = len(slots) // self.ranks
        tokens = np.zeros((1 + drafts.max(), len(slots)), int)
        statuses = np.full_like(tokens, ABSENT)
        for row, slot in enumerate(slots.tolist()):
            device = self.devices[row // width]
            for number in range(1 + drafts[row] if slot >= 0 else 0):
                mask = -1 if masks is None else masks[number, row, 0]
                tokens[number, row] = device.draw(slot, device.logits[number * width + row % width], mask)
                statuses[number, row] = OK
                if number < drafts[row] and tokens[number, row] != device.drafts[slot][number]:
                    self.rejected_drafts += 1
                    break
                self.accepted_drafts += number < drafts[row]
        return [SimpleNamespace(token=token, status=status) for token, status in zip(tokens, statuses, strict=True)]

    def drafts(self, slots):
        nothing = [0] * self.sizes.max_drafts
        return [device.drafts.get(slot) or nothing for device, own in self.by_rank(slots) for slot in own]

    def follow(self, slots):
        if slots is None:
            return None
        nothing = [0] * self.sizes.max_drafts
        return [device.propose(slot) if slot >= 0 else nothing for device, own in self.by_rank(slots) for slot in own]


class ToyEngine:
    """The real loop, schedulers and cache managers, stepped by hand."""

    def __init__(
        self,
        windows=(None,),
        blocks=256,
        page_size=4,
        slots=4,
        step_tokens=16,
        drafts=0,
        ranks=1,
        prefix_cache=True,
        snapshots=0,
    ):
        """With `snapshots`, a recurrent layer follows the others."""
        groups = CacheGroups.of(windows).with_states([len(windows)] if snapshots else [])
        drafting = ((drafts,), "lookup") if drafts else ()
        self.sizes = Sizes(4096, slots, step_tokens, page_size, groups, blocks, False, *drafting, snapshots=snapshots)
        self.runner = ToyRunner(self.sizes, windows, ranks)
        self.loop = Loop(self.runner, prefix_cache)
        self.updates = {}

    def submit(self, prompt, max_tokens=1, n=1, stop=None, costly=False, **request):
        """One client's sequences."""
        client, sequences = object(), []
        for _ in range(n):
            updates = []
            sequence = Sequence(
                Request(prompt, SamplingParams(), **request),
                max_tokens,
                self.sizes.page_size,
                0,
                updates.append,
                client,
            )
            sequence.settings, sequence.stop_ids, sequence.costly = (), frozenset([stop]), costly
            self.updates[sequence] = updates
            self.loop.add(sequence)
            sequences.append(sequence)
        return sequences

    def output(self, sequence):
        return [update.token for update in self.updates[sequence]]

    def step(self, times=1):
        for _ in range(times):
            self.loop.step()

    def steps_until(self, condition, most=5000):
        for steps in range(most):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"still not so after {most} steps")

    def finish(self):
        return self.steps_until(lambda: not self.loop.busy)
