"""One step of the sampler: a token for each row of logits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.sampling import chain, stages
from jaxinfer.sampling.params import MAX_LOGPROBS
from jaxinfer.sampling.ranking import best, pick
from jaxinfer.sampling.settings import Op
from jaxinfer.sampling.stages import Logits
from jaxinfer.sampling.state import Rows, State, gather, record, take

OK, NAN, NOTHING_LIVE = range(3)

LogitsFunction = Callable[[Float[Array, " vocab"], Int[Array, " max_len"], Int[Array, ""]], Float[Array, " vocab"]]
"""Takes one row's logits, its history (prompt, output, then padding) and the history's length; gives new logits."""


class Sampled(NamedTuple):
    token: Int[Array, " rows"]  # 0 unless the status is OK
    status: Int[Array, " rows"]
    logprob: Float[Array, " rows"]  # this and the rest are of the model's own logits, and all 0 if no row asks
    top_ids: Int[Array, "rows 20"]
    top_logprobs: Float[Array, "rows 20"]


def sample(
    state: State,
    logits: Float[Array, "rows vocab"],
    slots: Int[Array, " rows"],
    mask: chain.Mask,
    process: LogitsFunction | None = None,
) -> tuple[State, Sampled]:
    """Choose each row's next token and append it to the history in the row's slot. A slot of -1 marks padding.

    `process` is static. It comes before the bias and the masks, so it cannot bring back a token that they forbid.
    """
    rows = gather(state, slots)
    own_logits = logits
    if process is not None:
        logits = jax.vmap(process)(logits, take(state.history, rows.slots), rows.length).astype(jnp.float32)
    sound = logits.sum(-1) < jnp.inf  # neither NaN nor +inf
    first = chain.first_steps(rows, mask, rows.present & sound)

    def take_best() -> tuple[Array, Array]:
        token = best(logits)
        return token, jnp.where(pick(logits, token) > -jnp.inf, 0.0, jnp.nan)

    def run_and_draw() -> tuple[Array, Array]:
        uniforms = _uniforms(rows, 1 + stages.uniforms_needed(logits.shape[-1]))
        return _draw(rows, chain.run(state, rows, first, logits, mask, coin=uniforms[:, 0]), uniforms[:, 1:])

    plain = ((rows.integers.greedy > 0) | ~rows.present) & (chain.upcoming(rows, first) == Op.END)
    token, logprob = lax.cond(plain.all(), take_best, run_and_draw)
    status = jnp.where(rows.present, jnp.where(sound, jnp.where(jnp.isnan(logprob), NOTHING_LIVE, OK), NAN), OK)
    token = jnp.where(rows.present & (status == OK), token, 0)

    unasked = jnp.zeros(len(token)), *(jnp.zeros((len(token), MAX_LOGPROBS), t) for t in (jnp.int32, jnp.float32))
    asked = (rows.present & (rows.integers.logprobs > 0)).any()
    reported = lax.cond(asked, lambda: stages.logprobs(own_logits, token), lambda: unasked)
    return record(state, rows, token, logprob), Sampled(token, status.astype(jnp.int32), *reported)


def _uniforms(rows: Rows, count: int) -> Float[Array, "rows count"]:
    """Random numbers that depend only on the row's seed, choice and output position."""
    position = rows.length - rows.prompt_length  # goes straight into the key: `fold_in` would compile a second cipher
    data = jnp.stack([rows.integers.key_high, rows.integers.key_low ^ position], -1).astype(jnp.uint32)
    return jax.vmap(lambda key: jax.random.uniform(key, (count,)))(jax.random.wrap_key_data(data, impl="threefry2x32"))


def _draw(rows: Rows, logits: Logits, uniforms: Array) -> tuple[Array, Array]:
    """The token, and its log-probability under `logits`."""
    adaptive = rows.present & (rows.integers.adaptive > 0)

    def steer() -> tuple[Logits, Array, Array]:
        steered = stages.adaptive_p(logits, rows.reals.adaptive_target, rows.recent)
        return jnp.where(adaptive[:, None], steered, logits), *stages.normaliser(logits)

    unused = jnp.ones(len(logits))
    steered, top, total = lax.cond(adaptive.any(), steer, lambda: (logits, unused, unused))
    token, logprob = stages.choose(steered, uniforms, rows.integers.greedy > 0)
    return token, jnp.where(adaptive, pick(logits, token) - top - jnp.log(total), logprob)
