"""Exact answers about rank order (descending score, ties to the lower id) without sorting the vocabulary."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt

from jaxinfer.sampling.settings import SHORTLIST

BLOCK = 32  # tokens that one maximum stands for
SEARCH_ROUNDS = 8  # a round of the search takes this fraction of the rows, so that rows with no need of it cost little


def padded(scores: Float[Array, "... vocab"], multiple: int) -> Float[Array, "... padded"]:
    extra = -scores.shape[-1] % multiple
    return jnp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(0, extra)], constant_values=-jnp.inf) if extra else scores


def in_blocks(scores: Float[Array, "... vocab"], size: int) -> Float[Array, "... blocks size"]:
    return padded(scores, size).reshape(*scores.shape[:-1], -1, size)


def pick(values: Array, index: Int[Array, "..."]) -> Array:
    """`values[..., index]`, with an index for each row."""
    return jnp.take_along_axis(values, index[..., None], -1, mode="promise_in_bounds")[..., 0]


def pick_blocks(blocks: Float[Array, "... blocks size"], index: Int[Array, "... n"]) -> Float[Array, "... n size"]:
    return jnp.take_along_axis(blocks, index[..., None], -2, mode="promise_in_bounds")


def best(scores: Float[Array, "... vocab"], last: bool = False) -> Int[Array, "..."]:
    """The first, or last, id with the top score. Block maxima come first, as XLA vectorises `max` but not `argmax`."""

    def argmax(values: Array) -> Array:
        return values.shape[-1] - 1 - values[..., ::-1].argmax(-1) if last else values.argmax(-1)

    blocks = in_blocks(scores, 128)
    block = argmax(blocks.max(-1))
    return block * 128 + argmax(pick_blocks(blocks, block[..., None])[..., 0, :])


def shortlist(
    scores: Float[Array, "... vocab"], k: int, rescale: Callable[[Array], Array] | None = None
) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """The first `k` scores in rank order, and their ids. They lie in the `k` blocks whose maxima rank first.

    The answer is that for `rescale(scores)`, though few are rescaled. It may make ties, but never reverse an order.
    """

    def top_k(values: Array) -> tuple[Array, Array]:
        values = rescale(values) if rescale else values
        values = jnp.where(values == 0, 0, values)  # or -0.0 would rank after 0.0
        # Without the barrier XLA merges a later slice into this, no longer sees a top-k, and sorts.
        # One barrier for the pair would abort the compiler on a mesh of several devices.
        found, places = lax.top_k(values, min(k, values.shape[-1]))
        return lax.optimization_barrier(found), lax.optimization_barrier(places)

    blocks = in_blocks(scores, BLOCK)
    chosen = jnp.sort(top_k(blocks.max(-1))[1])  # back in order of id, which decides ties
    values, places = top_k(pick_blocks(blocks, chosen).reshape(*scores.shape[:-1], -1))
    block, offset = lax.div(places, jnp.int32(BLOCK)), places & (BLOCK - 1)
    return values, jnp.take_along_axis(chosen, block, -1, mode="promise_in_bounds") * BLOCK + offset


def running_total(values: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """For a short axis. On a GPU this is one plain kernel, where `cumsum` is several."""
    return jnp.where(jnp.tri(values.shape[-1], dtype=bool), values[..., None, :], 0).sum(-1)


def as_score(key: UInt[Array, "..."]) -> Float[Array, "..."]:
    """The float that a key stands for. Keys are in the same order as their floats, so a search can fix bit by bit."""
    sign = jnp.uint32(1 << 31)
    return lax.bitcast_convert_type(jnp.where(key >= sign, key ^ sign, ~key), jnp.float32)


class Place(NamedTuple):
    """A place in rank order."""

    score: Float[Array, "..."]
    token: Int[Array, "..."]

    def covers(self, scores: Float[Array, "... vocab"]) -> Bool[Array, "... vocab"]:
        """Which tokens stand at or before this place."""
        score, token = self.score[..., None], self.token[..., None]
        return (scores > score) | ((scores == score) & (jnp.arange(scores.shape[-1]) <= token))


def prefix_end(
    scores: Float[Array, "rows vocab"],
    logits: Float[Array, "rows vocab"],
    top: Float[Array, " rows"],
    count: Float[Array, " rows"],
    mass: Float[Array, " rows"],
) -> Place:
    """Where the shortest prefix in order of `scores` ends that has `count` tokens and `mass`, and is not empty.

    A token weighs exp(logit - top). Whether the shortlist or the search answers for a row depends on that row alone.
    """
    rows = len(scores)
    values, ids = shortlist(scores, SHORTLIST)
    weights = jnp.exp(jnp.take_along_axis(logits, ids, -1, mode="clip") - top[:, None])
    ranks = jnp.arange(ids.shape[-1])

    # Each row asks two questions, of count and of mass. From here on they lie along one axis, the counts first.
    running, goals = running_total(weights), jnp.concatenate([count, mass])
    rank = (jnp.concatenate([jnp.broadcast_to(ranks + 1.0, ids.shape), running]) < goals[:, None]).sum(-1)
    values, ids = jnp.tile(values, (2, 1)), jnp.tile(ids, (2, 1))
    unanswered = (rank > ranks[-1]) & (values[:, -1] > -jnp.inf)
    rank = jnp.minimum(rank, ranks[-1])

    def search_some(carry: tuple[Place, Array]) -> tuple[Place, Array]:
        ends, unanswered = carry
        wanted, question = lax.top_k(unanswered.astype(jnp.float32), -(-rows // SEARCH_ROUNDS))
        row = jnp.where(question < rows, question, question - rows)
        weights = jnp.where((question < rows)[:, None], 1.0, jnp.exp(logits[row] - top[row, None]))
        found = _search(scores[row], weights, goals[question])
        asked = (jnp.arange(2 * rows)[:, None] == question) & (wanted > 0)
        answered, source = asked.any(-1), asked.argmax(-1)
        ends = Place(*(jnp.where(answered, new[source], old) for new, old in zip(found, ends, strict=True)))
        return ends, unanswered & ~answered

    start = Place(pick(values, rank), pick(ids, rank)), unanswered
    ends, _ = lax.while_loop(lambda carry: carry[1].any(), search_some, start)
    score, token = (side.reshape(2, rows) for side in ends)
    return Place(score.min(0), jnp.where(score == score.min(0), token, -1).max(0))  # the later of the two


def _search(scores: Float[Array, "n vocab"], weights: Float[Array, "n vocab"], goal: Float[Array, " n"]) -> Place:
    """The first place at which the running total of `weights` reaches `goal`, by bisection."""

    def reaches(members: Array) -> Array:
        return jnp.where(members, weights, 0).sum(-1) >= goal

    def fix_bit(bit: Array, key: Array) -> Array:
        trial = key | (jnp.uint32(1 << 31) >> bit.astype(jnp.uint32))
        return jnp.where(reaches(scores >= as_score(trial)[:, None]), trial, key)

    score = as_score(lax.fori_loop(0, 32, fix_bit, jnp.zeros(len(goal), jnp.uint32)))
    score = jnp.where(jnp.isnan(score), -jnp.inf, score)  # the goal is out of reach

    def halve(span: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = span
        middle = (low + high) >> 1
        enough = reaches(Place(score, middle).covers(scores))
        return jnp.where(enough | (low >= high), low, middle + 1), jnp.where(enough & (low < high), middle, high)

    # Then among the ids that have this score. There is usually one, and nothing to do.
    tied = (scores == score[:, None]) & (scores > -jnp.inf)
    ids = jnp.arange(scores.shape[-1], dtype=jnp.float32)  # floats reduce faster than integers
    span = jnp.where(tied, ids, len(ids)).min(-1).astype(jnp.int32), jnp.where(tied, ids, 0).max(-1).astype(jnp.int32)
    return Place(score, lax.while_loop(lambda span: (span[0] < span[1]).any(), halve, span)[1])
