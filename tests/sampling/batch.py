"""Drives the device side as an engine would, at one shape, so that all the tests share a few executables."""

import re
from functools import cache

import jax
import numpy as np

from jaxinfer import sampling
from jaxinfer.engine.compiled import RANK
from jaxinfer.engine.sampler import Sampler, SamplerState
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.parallel.mesh import DATA, MODEL
from jaxinfer.sampling import Breakers, SamplingParams
from jaxinfer.sampling.schedule import Schedule, merge
from jaxinfer.sampling.settings import FloatSettings, IntSettings
from jaxinfer.sampling.state import History, gather, record

ROWS, SLOTS, MAX_LEN = 8, 10, 700
VOCAB = 10_000  # beyond the shortlist's reach, and a multiple of no block size


def mesh_of(device):
    return jax.sharding.Mesh(np.array(device).reshape(1, 1, 1), (DATA, *MODEL))


def placed(tree):
    return jax.device_put(tree, jax.NamedSharding(mesh_of(jax.devices()[0]), RANK))


@cache
def sampler_for(platform, process=None):
    """A GPU has programs that do not branch. A CPU has the same ones as a TPU."""
    return Sampler(mesh_of(jax.devices()[0]), Hardware(platform, interpret=True), process)


@jax.jit
def _record(state, slots, tokens, logprob):
    return record(state, gather(state, slots), tokens, logprob)


def filled(values, padding, dtype):
    values = np.asarray(values, dtype)
    return np.concatenate([values, np.full((ROWS - len(values), *values.shape[1:]), padding, dtype)])


def widened(logits):
    """Rows over a few tokens, as rows of the whole vocabulary with the rest removed."""
    logits = np.atleast_2d(logits)
    return np.pad(logits, ((0, 0), (0, VOCAB - logits.shape[1])), constant_values=-np.inf)


def packed(allowed):
    bits = np.pad(filled(allowed, True, bool), ((0, 0), (0, -VOCAB % 32)), constant_values=True)
    return np.packbits(bits, axis=1, bitorder="little").view(np.int32)


class Batch:
    def __init__(self, platform="tpu", process=None):
        self.sampler = sampler_for(platform, process)
        self.draws = placed(jax.tree.map(np.array, SamplerState.initial(SLOTS + 1, VOCAB, MAX_LEN)))
        self.schedules = [Schedule()] * SLOTS

    def admit(self, slot, fields, prompt=(), *, choice=0, end_ids=(), breakers=()):
        params = fields if isinstance(fields, SamplingParams) else SamplingParams(**fields)
        settings = sampling.prepare(params.replace(dry_sequence_breakers=[]), choice, VOCAB, end_ids, None)
        settings = settings._replace(breakers=Breakers.from_sequences(breakers, VOCAB))
        padded = np.pad(np.asarray(prompt, np.int32), (0, MAX_LEN - len(prompt)))
        history = History(padded, np.int32([len(prompt)] * 2), np.zeros(2, np.float32))
        self.draws = self.sampler.admit(self.draws, np.int32([slot]), settings, history)
        self.schedules[slot] = Schedule.of(settings)

    def inputs(self, slots, logits, allowed):
        logits = np.broadcast_to(widened(logits), (len(slots), VOCAB))
        schedule = merge(frozenset(self.schedules[slot] for slot in slots if slot >= 0))
        if allowed is None and schedule.masks:
            allowed = np.ones((0, VOCAB), bool)
        mask = None if allowed is None else placed(packed(allowed))
        return placed(filled(logits, np.nan, np.float32)), filled(slots, -1, np.int32), mask, schedule

    def sample(self, slots, logits, allowed=None):
        self.draws, sampled = self.sampler.sample(self.draws, *self.inputs(slots, logits, allowed))
        return jax.tree.map(lambda part: np.asarray(part)[: len(slots)], sampled)

    def final_logits(self, slots, logits, allowed=None, coins=None):
        """What each row's token would be drawn from, and the same before adaptive-p. Changes no state."""
        state = self.draws.state
        floats, chance = np.array(state.settings.floats), FloatSettings._fields.index("xtc_probability")
        floats[slots, chance] = np.array(coins or 0) < floats[slots, chance]  # certain, if XTC's coin fell so
        draws = self.draws._replace(state=state._replace(settings=state.settings._replace(floats=placed(floats))))
        batch, before = self.sampler.final_logits(draws, *self.inputs(slots, logits, allowed))
        final, before = (np.array(part, np.float64)[: len(slots)] for part in (batch.logits, before))
        for row in np.flatnonzero(IntSettings(*np.array(state.settings.ints)[slots].T).greedy):
            final[row, np.arange(VOCAB) != final[row].argmax()] = -np.inf
        return final, before

    def force(self, slots, tokens, logprobs=()):
        """Carry on as if these tokens had been drawn."""
        arrays = filled(slots, -1, np.int32), filled(tokens, 0, np.int32), filled(logprobs, 0, np.float32)
        self.draws = self.draws._replace(state=placed(_record(self.draws.state, *arrays)))


def random_logits(rng, vocab=VOCAB):
    """Peaked or flat; sometimes full of ties, sometimes with most tokens already removed."""
    logits = rng.normal(rng.uniform(-3, 3), rng.choice([0.5, 2, 4]), vocab)
    if rng.random() < 0.3:
        logits = np.round(logits * 2) / 2
    if rng.random() < 0.4:
        logits[rng.permutation(vocab)[rng.choice([1, 2, 30, 200]) :]] = -np.inf
    return logits.astype(np.float32)


def random_history(rng, length, alphabet=6):
    """Tokens from a small alphabet, with stretches copied from earlier so that there are long repeats."""
    tokens = []
    while len(tokens) < length:
        start = rng.integers(len(tokens) + 1)
        tokens += tokens[start : start + rng.choice([3, 12, 200])] or rng.integers(alphabet, size=3).tolist()
        tokens += rng.integers(alphabet, size=rng.integers(2)).tolist()
    return tokens[:length]


def sorted_lengths(hlo):
    """The longest dimension of whatever each sort or top-k in a compiled module takes."""
    shapes = dict(re.findall(r"(%[\w.-]+) = \w+\[([0-9,]+)\]", hlo))
    lines = [
        line for line in hlo.splitlines() if re.search(r' (sort|topk)\(|custom_call_target="[^"]*(TopK|Sort)', line)
    ]
    operands = [re.search(r"(?:sort|topk|custom-call)\([^%]*(%[\w.-]+)", line)[1] for line in lines]
    return [max(map(int, shapes[operand].split(","))) for operand in operands]
