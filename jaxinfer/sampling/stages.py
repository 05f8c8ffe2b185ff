"""The stages that rescale or mask logits, and the draw.

Logits are float32 [..., vocab], with -inf for a removed token. A setting is a scalar, or has a value for each row.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxinfer.sampling.params import MAX_LOGPROBS
from jaxinfer.sampling.ranking import best, in_blocks, pick, pick_blocks, shortlist
from jaxinfer.sampling.settings import GREEDY_BELOW, LOGIT_LIMIT

Logits = Float[Array, "... vocab"]
DRAW_BLOCK = 128


def column(setting: ArrayLike) -> Array:
    return jnp.asarray(setting)[..., None]


def keep(logits: Logits, wanted: Bool[Array, "... vocab"]) -> Logits:
    """Remove the tokens that are not wanted."""
    return jnp.where(wanted, logits, -jnp.inf)


def clipped(changed: Logits, original: Logits) -> Logits:
    """Undo overflow, so that arithmetic neither removes a token nor revives one."""
    return keep(jnp.clip(changed, -LOGIT_LIMIT, LOGIT_LIMIT), original > -jnp.inf)


def normaliser(logits: Logits) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """`top` and `total`, such that a probability is exp(logit - top) / total. Their log-sum would lose precision."""
    top = logits.max(-1)
    return top, jnp.exp(logits - top[..., None]).sum(-1)


def expected_gap(logits: Logits, top: Float[Array, "..."], total: Float[Array, "..."]) -> Float[Array, "..."]:
    """The mean of top - logit under the row's own distribution. The entropy is this plus log(total)."""
    gaps = jnp.minimum(top[..., None] - logits, LOGIT_LIMIT)  # finite, so that a removed token adds 0 and not NaN
    return (jnp.exp(-gaps) * gaps).sum(-1) / total


def count(members: Bool[Array, "... vocab"]) -> Float[Array, "..."]:
    return jnp.where(members, 1.0, 0.0).sum(-1)  # exact up to 2**24, and faster than a sum of integers


def is_sound(logits: Logits) -> Bool[Array, "..."]:
    """Whether a row holds neither NaN nor +inf."""
    return logits.sum(-1) < jnp.inf


def logit_bias(logits: Logits, bias: Float[Array, "... vocab"]) -> Logits:
    """Add `bias`, in which -inf removes a token."""
    return clipped(logits + bias, jnp.minimum(logits, bias))


def min_tokens(logits: Logits, stop_set: Bool[Array, "... vocab"], generated: ArrayLike, minimum: ArrayLike) -> Logits:
    """Remove the stop tokens until `minimum` tokens have been generated, unless nothing else is left."""
    early, others = column(generated) < column(minimum), count(~stop_set & (logits > -jnp.inf))[..., None] > 0
    return keep(logits, ~(stop_set & early & others))


def penalties(
    logits: Logits,
    seen: Bool[Array, "... vocab"],
    counts: Int[Array, "... vocab"],
    repeat: ArrayLike = 1.0,
    frequency: ArrayLike = 0.0,
    presence: ArrayLike = 0.0,
) -> Logits:
    """Scale the `seen` tokens down by `repeat`, then subtract the frequency and presence penalties for `counts`."""
    largest = jnp.finfo(jnp.float32).max  # inf - inf would be NaN
    scaled = jnp.clip(jnp.where(logits > 0, logits / column(repeat), logits * column(repeat)), -largest, largest)
    subtracted = jnp.where(counts > 0, counts * column(frequency) + column(presence), 0)
    return clipped(jnp.where(seen, scaled, logits) - subtracted, logits)


def divided(logits: Logits, divisor: ArrayLike) -> Logits:
    return clipped(logits / column(divisor), logits)


def temperature(logits: Logits, value: ArrayLike) -> Logits:
    """Divide by `value`. Below 1e-5 that means greedy: only the best token stays."""
    greedy = keep(logits, jnp.arange(logits.shape[-1]) == best(logits)[..., None])
    return jnp.where(column(value) < GREEDY_BELOW, greedy, divided(logits, value))


def dynamic_temperature(logits: Logits, value: ArrayLike, spread: ArrayLike, exponent: ArrayLike = 1.0) -> Logits:
    """A temperature within `spread` of `value`: at the low end when the model is sure, at the high end when not."""
    value, spread = jnp.asarray(value), jnp.asarray(spread)
    top, total = normaliser(logits)
    live = count(logits > -jnp.inf)
    doubt = jnp.clip((expected_gap(logits, top, total) + jnp.log(total)) / jnp.log(live), 0, 1)
    low, high = jnp.maximum(value - spread, 0), jnp.minimum(value + spread, jnp.finfo(jnp.float32).max)
    dynamic = jnp.where(live > 1, low + (high - low) * doubt**exponent, 1)
    return temperature(logits, jnp.where((value < GREEDY_BELOW) | (spread == 0), value, dynamic))


def adaptive_p(logits: Logits, target: ArrayLike, recent: ArrayLike) -> Logits:
    """Favour tokens whose probability would bring `recent`, the running mean of those drawn, back to `target`."""
    aim = jnp.clip(2 * column(target) - column(recent), 0, 1)
    top, total = normaliser(logits)
    distance = jnp.abs(jnp.exp(logits - top[..., None]) / total[..., None] - aim) / 0.3
    return keep(5 - 10 * distance**2 / (1 + distance), logits > -jnp.inf)


def uniforms_needed(vocab_size: int) -> int:
    return -(-vocab_size // DRAW_BLOCK) + DRAW_BLOCK


def choose(logits: Logits, uniforms: Float[Array, "... needed"], greedy: ArrayLike) -> tuple[Array, Array]:
    """A token for each row, and its log-probability, which is NaN if the row has no live token.

    Gumbel-max picks a block of ids by its mass, then a token in the block. That takes few random numbers, and unlike
    an inverse CDF it hardly ever changes its answer when the logits change in their last bits, as they do with a
    batch's shape: a CDF over a long tail has a boundary within rounding of many a draw.
    """
    noise = jnp.where(column(greedy), 0, _gumbel(uniforms))
    blocks = in_blocks(logits, DRAW_BLOCK)
    peaks = blocks.max(-1)
    top = peaks.max(-1, keepdims=True)
    masses = jnp.exp(blocks - top[..., None]).sum(-1)
    block = jnp.where(column(greedy), peaks, jnp.log(masses) + noise[..., DRAW_BLOCK:]).argmax(-1)
    inside = pick_blocks(blocks, block[..., None])[..., 0, :] - top
    offset = (inside + noise[..., :DRAW_BLOCK]).argmax(-1)
    return block * DRAW_BLOCK + offset, pick(inside, offset) - jnp.log(masses.sum(-1))


def choose_among(
    logits: Float[Array, "... n"], ids: Int[Array, "... n"], uniforms: Float[Array, "... needed"], greedy: ArrayLike
) -> tuple[Array, Array]:
    """What `choose` gives for a row in which only the tokens `ids`, in rank order, may be live."""

    def noise(places: Array) -> Array:
        return _gumbel(jnp.take_along_axis(uniforms, places, -1, mode="promise_in_bounds"))

    blocks, offsets = jnp.divmod(ids, DRAW_BLOCK)
    shifted = logits - logits.max(-1, keepdims=True)
    weights = jnp.exp(shifted)
    masses = jnp.where(blocks[..., None] == blocks[..., None, :], weights[..., None, :], 0).sum(-1)  # of each's block
    block = pick(blocks, (jnp.log(masses) + noise(DRAW_BLOCK + blocks)).argmax(-1))
    inside = keep(shifted + noise(offsets), blocks == block[..., None])
    place = jnp.where(column(greedy), shifted, inside).argmax(-1)
    return pick(ids, place), pick(shifted, place) - jnp.log(weights.sum(-1))


def _gumbel(uniforms: Array) -> Array:
    return -jnp.log(-jnp.log(jnp.maximum(uniforms, jnp.finfo(jnp.float32).tiny)))


def draw(logits: Logits, key: Array) -> Int[Array, "..."]:
    """Draw a token from each row's softmax."""
    uniforms = jax.random.uniform(key, (*logits.shape[:-1], uniforms_needed(logits.shape[-1])))
    return choose(logits, uniforms, False)[0]


def logprobs(logits: Logits, tokens: Int[Array, "..."]) -> tuple[Array, Array, Array]:
    """The log-probability of `tokens`; then the ids of each row's 20 likeliest tokens, and their log-probabilities."""
    values, ids = shortlist(logits, MAX_LOGPROBS)
    top = values[..., :1]
    log_total = jnp.log(jnp.exp(logits - top).sum(-1, keepdims=True))
    chosen = jnp.take_along_axis(logits, tokens[..., None], -1, mode="clip")
    return (chosen - top - log_total)[..., 0], ids, values - top - log_total
