"""The stages that remove tokens. Each leaves at least one.

Most keep a prefix of some order. Each of those is stated as a `Cut`, a few numbers a row, so that the compiled
sampler holds a single copy of the search that finds where a prefix ends.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxinfer.sampling import radix
from jaxinfer.sampling.ranking import Place, best, pick, prefix_end, running_total, shortlist
from jaxinfer.sampling.settings import LOGIT_LIMIT, SHORTLIST
from jaxinfer.sampling.stages import Logits, column, count, expected_gap, keep, normaliser

TOP_P_SLACK = 1e-6  # so that 0.4 + 0.3 reaches 0.7 however it is rounded
ZIPF_RANKS = 100  # how many of the best tokens mirostat 1 fits its exponent to


class Cut(NamedTuple):
    """Keep the shortest prefix that has `count` tokens and `mass`, and also every logit from `floor` up."""

    count: ArrayLike = 1.0  # type: ignore[assignment]
    mass: ArrayLike = 0.0  # in units in which a token weighs exp(logit - top)
    top: ArrayLike = 0.0
    floor: ArrayLike = jnp.inf
    centre: ArrayLike = jnp.inf  # if finite, the order is by distance from this logit; if not, it is rank order

    def packed(self, shape: tuple[int, ...]) -> Float[Array, "fields ..."]:
        return jnp.stack([jnp.broadcast_to(jnp.asarray(value, jnp.float32), shape) for value in self])

    def apply(self, logits: Logits, branch: bool = True) -> Logits:
        """Without `branch`, every row gets the whole search, though most could be answered from their best tokens."""
        rows = logits.reshape(-1, logits.shape[-1])
        count, mass, top, floor, centre = self.packed(logits.shape[:-1]).reshape(len(self), -1)

        def score_of(logits: Array) -> Array:
            return jnp.where(jnp.isfinite(centre)[:, None], -jnp.abs(logits - centre[:, None]), logits)

        if branch:
            end = prefix_end(score_of(rows), rows, top, count, mass)
        else:
            end = radix.prefix_end(score_of, rows, top, count, mass)
        return keep(rows, end.covers(score_of(rows)) | (rows >= floor[:, None])).reshape(logits.shape)


def top_k_cut(k: ArrayLike) -> Cut:
    return Cut(count=k, floor=jnp.where(jnp.asarray(k) > 0, jnp.inf, -jnp.inf))


def top_p_cut(logits: Logits, p: ArrayLike, min_keep: ArrayLike) -> Cut:
    p = jnp.asarray(p)
    top, total = normaliser(logits)
    return Cut(min_keep, jnp.where(p < 1, p - TOP_P_SLACK, 0) * total, top, floor=jnp.where(p < 1, jnp.inf, -jnp.inf))


def typical_cut(logits: Logits, p: ArrayLike, min_keep: ArrayLike) -> Cut:
    # A token's surprise minus the entropy is the expected logit minus its own.
    p = jnp.asarray(p)
    top, total = normaliser(logits)
    exceeded = jnp.nextafter(jnp.where(p < 1, p, 0) * total, jnp.inf)
    floor, centre = jnp.where(p < 1, jnp.inf, -jnp.inf), top - expected_gap(logits, top, total)
    return Cut(min_keep, exceeded, top, floor=floor, centre=centre)


def min_p_floor(logits: Logits, ratio: ArrayLike) -> Float[Array, "..."]:
    return logits.max(-1) + jnp.log(ratio)


def mirostat_1_cut(logits: Logits, mu: ArrayLike, vocab_size: int) -> Cut:
    head, _ = shortlist(logits, ZIPF_RANKS)
    live = head[..., 1:] > -jnp.inf
    rank_gaps = jnp.where(live, jnp.log1p(1 / jnp.arange(1.0, head.shape[-1])), 0)  # between the ranks' logarithms
    logit_gaps = jnp.where(live, head[..., :-1] - head[..., 1:], 0)
    exponent = (rank_gaps * logit_gaps).sum(-1) / (rank_gaps * rank_gaps).sum(-1)
    excess, log_size = exponent - 1, jnp.log(vocab_size)
    scale = jnp.where(jnp.abs(excess) < 1e-6, 1 / log_size, excess / -jnp.expm1(-excess * log_size))
    k = jnp.floor(jnp.exp((jnp.log(scale) + jnp.asarray(mu) * jnp.log(2)) / exponent))  # 2**mu itself may overflow
    return top_k_cut(jnp.where((exponent >= 1e-6) & (k < vocab_size), jnp.maximum(k, 1), 0))


def mirostat_2_cut(logits: Logits, mu: ArrayLike) -> Cut:
    top, total = normaliser(logits)
    return Cut(floor=top + (jnp.log(total) - jnp.asarray(mu) * jnp.log(2)))


def top_k(logits: Logits, k: ArrayLike) -> Logits:
    """Keep the `k` best tokens; of equal ones, those with lower ids. 0 or less removes nothing."""
    return top_k_cut(k).apply(logits)


def top_p(logits: Logits, p: ArrayLike, min_keep: ArrayLike = 1) -> Logits:
    """Keep the fewest of the best tokens whose probabilities add up to `p`."""
    return top_p_cut(logits, p, min_keep).apply(logits)


def top_k_then_top_p(logits: Float[Array, "rows vocab"], k: Array, p: Array, min_keep: Array) -> Logits:
    """Both at once and with no search, for a `k` within the shortlist. Each setting has a value for each row."""
    values, ids = shortlist(logits, SHORTLIST)
    last = ranks_kept(values, k, p, min_keep) - 1
    return keep(logits, Place(pick(values, last), pick(ids, last)).covers(logits))


def ranks_kept(ranked: Float[Array, "rows ranks"], k: Array, p: Array, min_keep: Array) -> Int[Array, " rows"]:
    """How many tokens top-k and then top-p leave, given at least the first `k` logits in rank order."""
    k = jnp.clip(k, 1, ranked.shape[-1])
    running = running_total(jnp.exp(ranked - ranked[:, :1]))
    goal = (p - TOP_P_SLACK) * pick(running, k - 1)
    size = jnp.maximum((running < goal[:, None]).sum(-1) + 1, min_keep)
    return jnp.where(p < 1, jnp.minimum(size, k), k)


def typical(logits: Logits, p: ArrayLike, min_keep: ArrayLike = 1) -> Logits:
    """Keep the tokens whose surprise is nearest to the entropy, until their probabilities add up to more than `p`."""
    return typical_cut(logits, p, min_keep).apply(logits)


def min_p(logits: Logits, ratio: ArrayLike, min_keep: ArrayLike = 1) -> Logits:
    """Remove tokens less likely than `ratio` times the best one."""
    return Cut(min_keep, floor=min_p_floor(logits, ratio)).apply(logits)


def mirostat_1(logits: Logits, mu: ArrayLike) -> Logits:
    """Top-k, with the k at which a Zipf law fitted to the best tokens gives `mu` bits of surprise."""
    return mirostat_1_cut(logits, mu, logits.shape[-1]).apply(logits)


def mirostat_2(logits: Logits, mu: ArrayLike) -> Logits:
    """Remove tokens whose surprise is more than `mu` bits."""
    return mirostat_2_cut(logits, mu).apply(logits)


def mirostat_update(mu: ArrayLike, logprob: ArrayLike, tau: ArrayLike, eta: ArrayLike) -> Array:
    """The next `mu`, given the natural log of the drawn token's probability among the tokens that were kept."""
    return jnp.clip(mu - eta * (-jnp.asarray(logprob) / jnp.log(2) - tau), -LOGIT_LIMIT, LOGIT_LIMIT)


def top_n_sigma(logits: Logits, n: ArrayLike) -> Logits:
    """Keep logits within `n` standard deviations of the best. 0 or less removes nothing."""
    live = logits > -jnp.inf
    gaps = jnp.where(live, logits.max(-1, keepdims=True) - logits, 0)
    gaps /= jnp.maximum(gaps.max(-1, keepdims=True), 1e-30)  # or their squares could overflow
    size = count(live)[..., None]
    deviations = jnp.where(live, gaps - gaps.sum(-1, keepdims=True) / size, 0)
    sigma = jnp.sqrt((deviations**2).sum(-1, keepdims=True) / size)
    return keep(logits, (gaps <= column(n) * sigma) | (column(n) <= 0))


def xtc(logits: Logits, threshold: ArrayLike, min_keep: ArrayLike = 1) -> Logits:
    """Of the tokens with probability `threshold` or more, keep only the last. The caller tosses XTC's coin."""
    top, total = normaliser(logits)
    live = logits > -jnp.inf
    likely = live & (logits >= (top + jnp.log(threshold * total))[..., None])
    last = best(jnp.where(likely, -logits, jnp.finfo(jnp.float32).min), last=True)  # -inf would not vectorise
    spared = (count(live & ~likely) + 1 < min_keep) | (jnp.asarray(threshold) > 0.5)
    return keep(logits, ~likely | (jnp.arange(logits.shape[-1]) == last[..., None]) | spared[..., None])
