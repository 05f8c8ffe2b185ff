"""Drives the device side as an engine would, at one shape, so that all the tests share a few executables."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import sampling
from jaxinfer.sampling import Breakers, SamplingParams, chain
from jaxinfer.sampling.state import gather, record

ROWS, SLOTS, MAX_LEN = 8, 10, 700
VOCAB = 10_000  # beyond the shortlist's reach, and a multiple of no block size

admit = jax.jit(sampling.admit)
sample = jax.jit(sampling.sample, donate_argnums=0)


@jax.jit
def _distribution(state, logits, slots, mask, coin):
    rows = gather(state, slots)
    before = chain.run(state, rows, chain.first_steps(rows, mask, rows.present), logits, mask, coin)
    steered = sampling.adaptive_p(before, rows.reals.adaptive_target, rows.recent)
    final = jnp.where(rows.integers.adaptive[:, None] > 0, steered, before)
    return final, before, rows.integers.greedy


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
    allowed = np.ones((0, VOCAB), bool) if allowed is None else allowed
    bits = np.pad(filled(allowed, True, bool), ((0, 0), (0, -VOCAB % 32)), constant_values=True)
    return np.packbits(bits, axis=1, bitorder="little").view(np.int32)


class Batch:
    def __init__(self):
        self.state = sampling.initial_state(SLOTS, VOCAB, MAX_LEN)

    def admit(self, slot, fields, prompt=(), *, choice=0, end_ids=(), breakers=()):
        params = fields if isinstance(fields, SamplingParams) else SamplingParams(**fields)
        settings = sampling.prepare(params.replace(dry_sequence_breakers=[]), choice, VOCAB, end_ids, None)
        settings = settings._replace(breakers=Breakers.from_sequences(breakers, VOCAB))
        padded = np.pad(np.asarray(prompt, np.int32), (0, MAX_LEN - len(prompt)))
        self.state = admit(self.state, slot, settings, padded, len(prompt))

    def inputs(self, slots, logits, allowed):
        logits = np.broadcast_to(widened(logits), (len(slots), VOCAB))
        return filled(logits, np.nan, np.float32), filled(slots, -1, np.int32), packed(allowed)

    def sample(self, slots, logits, allowed=None):
        self.state, sampled = sample(self.state, *self.inputs(slots, logits, allowed))
        return jax.tree.map(lambda part: np.asarray(part)[: len(slots)], sampled)

    def final_logits(self, slots, logits, allowed=None, coins=()):
        """What each row's token would be drawn from, and the same before adaptive-p. Changes no state."""
        results = _distribution(self.state, *self.inputs(slots, logits, allowed), filled(coins, 0, np.float32))
        final, before, greedy = (np.array(part, np.float64)[: len(slots)] for part in results)
        for row in np.flatnonzero(greedy):
            final[row, np.arange(VOCAB) != final[row].argmax()] = -np.inf
        return final, before

    def force(self, slots, tokens, logprobs=()):
        """Carry on as if these tokens had been drawn."""
        arrays = filled(slots, -1, np.int32), filled(tokens, 0, np.int32), filled(logprobs, 0, np.float32)
        self.state = _record(self.state, *arrays)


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
