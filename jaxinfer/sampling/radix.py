"""Where a prefix of rank order ends, in a fixed number of passes over every row.

`ranking.prefix_end` does less work on most rows, but finds that out on the device. On a GPU the host would wait for
each such answer, and the forward pass before it.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.sampling.ranking import Place, as_score, in_blocks, pick, pick_blocks, running_total

DIGIT_BITS = 3  # found in each pass. With more, arithmetic would take longer than reading the row
TIE_BLOCK = 256

Totals = tuple[Array, Array]  # a number of tokens, and their mass


def prefix_end(
    score_of: Callable[[Array], Array],
    logits: Float[Array, "rows vocab"],
    top: Float[Array, " rows"],
    count: Float[Array, " rows"],
    mass: Float[Array, " rows"],
) -> Place:
    """As `ranking.prefix_end`. Scores and weights are computed afresh in each pass, which then reads one array."""

    def enough(totals: Totals) -> Bool[Array, "rows n"]:
        short_of_mass = totals[1] < mass[:, None]  # a cut by count has no `top`, so its unused masses may be NaN
        return (totals[0] >= jnp.maximum(count, 1)[:, None]) & ~short_of_mass

    def fix_digit(number: Array, key: Array) -> Array:
        shift = jnp.maximum(32 - DIGIT_BITS * (number + 1), 0).astype(jnp.uint32)
        trials = key[:, None] + (jnp.arange(1, 2**DIGIT_BITS, dtype=jnp.uint32) << shift)
        scores = score_of(logits)
        groups = [scores >= floor[:, None] for floor in as_score(trials).T]
        reached = enough(_totals(groups, jnp.exp(logits - top[:, None])))
        return jnp.where(reached, trials, key[:, None]).max(-1)

    score = as_score(lax.fori_loop(0, -(-32 // DIGIT_BITS), fix_digit, jnp.zeros(len(logits), jnp.uint32)))
    score = jnp.where(jnp.isnan(score), -jnp.inf, score)  # the goal is out of reach
    return Place(score, _last_tied(score_of, logits, top, score, enough))


def _totals(groups: list[Bool[Array, "... n"]], weights: Float[Array, "... n"]) -> Totals:
    """The totals of each group of tokens, along a new last axis. One reduction makes all, so it reads the row once."""
    terms = [jnp.where(members, each, 0.0) for each in (jnp.ones_like(weights), weights) for members in groups]
    zeros = [np.float32(0)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [weights.ndim - 1])
    return jnp.stack(sums[: len(groups)], -1), jnp.stack(sums[len(groups) :], -1)


def _last_tied(
    score_of: Callable[[Array], Array], logits: Array, top: Array, score: Array, enough: Callable[[Totals], Array]
) -> Int[Array, " rows"]:
    """Of the tokens that have `score`, the one that completes the prefix: first its block of ids, then its place."""

    def first(reached: Bool[Array, "rows n"]) -> Array:  # or the last, if rounding leaves the total just short
        places = jnp.arange(reached.shape[-1])
        return jnp.where(reached, places, places[-1]).min(-1)

    blocks, scores = in_blocks(logits, TIE_BLOCK), in_blocks(score_of(logits), TIE_BLOCK)
    level = score[:, None, None]
    totals = _totals([scores > level, scores == level], jnp.exp(blocks - top[:, None, None]))
    tied = [each[..., 1] for each in totals]
    through = [each[..., 0].sum(-1, keepdims=True) + running_total(own) for each, own in zip(totals, tied, strict=True)]
    block = first(enough((through[0], through[1])))

    count, mass = (pick(end - own, block)[:, None] for end, own in zip(through, tied, strict=True))
    inside = pick_blocks(blocks, block[:, None])[:, 0]
    members = score_of(inside) == score[:, None]
    count += running_total(jnp.where(members, 1.0, 0.0))
    mass += running_total(jnp.where(members, jnp.exp(inside - top[:, None]), 0))
    return block * TIE_BLOCK + first(enough((count, mass)))
