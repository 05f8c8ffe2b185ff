"""The sampler's last stage: a token for each row, which joins the history in the row's slot."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.sampling import stages
from jaxinfer.sampling.chain import Candidates, finalists
from jaxinfer.sampling.ranking import best, pick
from jaxinfer.sampling.stages import Logits
from jaxinfer.sampling.state import Rows, State, Transcripts, gather, record, take, uniforms

OK, NAN, NOTHING_LIVE, ABSENT = range(4)  # the last is for a row whose slot was -1

LogitsFunction = Callable[[Float[Array, " vocab"], Int[Array, " max_len"], Int[Array, ""]], Float[Array, " vocab"]]
"""Takes one row's logits, its history (prompt, output, then padding) and the history's length; gives new logits."""


class Sampled(NamedTuple):
    token: Int[Array, " rows"]  # 0 unless the status is OK
    status: Int[Array, " rows"]
    logprob: Float[Array, " rows"] | None = None  # this and the rest only if some row asks
    top_ids: Int[Array, "rows 20"] | None = None
    top_logprobs: Float[Array, "rows 20"] | None = None


def processed(
    process: LogitsFunction | None, transcripts: Transcripts, logits: Logits, slots: Int[Array, " rows"]
) -> Logits:
    """The user's function comes before the bias and the masks, so it cannot bring back a token that they forbid."""
    if process is None:
        return logits
    histories = take(transcripts.history, jnp.maximum(slots, 0))
    return jax.vmap(process)(logits, histories, transcripts.length_of(slots)).astype(jnp.float32)


def take_best(transcripts: Transcripts, logits: Logits, slots: Int[Array, " rows"]) -> tuple[Transcripts, Sampled]:
    """The whole sampler, for a batch that is greedy and has no stage."""
    token = best(logits)
    sampled = _checked(slots >= 0, token, pick(logits, token) > -jnp.inf, stages.is_sound(logits))
    return transcripts.append(slots, sampled.token), sampled


def draw(state: State, candidates: Candidates, unsteered: Float[Array, "rows vocab"]) -> tuple[State, Sampled]:
    """`unsteered` has the log-probabilities from before adaptive-p. It is read only for the rows that use that."""
    rows = gather(state, candidates.slots)
    numbers = uniforms(rows, candidates.logits.shape[-1]).draw
    token, logprob = stages.choose(candidates.logits, numbers, rows.ints.greedy > 0)
    logprob = jnp.where(rows.ints.adaptive > 0, pick(unsteered, token), logprob)
    return _accept(state, rows, token, logprob, candidates.sound)


def draw_from_finalists(state: State, candidates: Candidates) -> tuple[State, Sampled]:
    """The last turns and the draw. When no turn comes before those, it is the whole sampler."""
    rows, sound = gather(state, candidates.slots), candidates.sound & stages.is_sound(candidates.logits)
    few, ids = finalists(state, candidates)
    token, logprob = stages.choose_among(few.logits, ids, uniforms(rows, state.vocab_size).draw, rows.ints.greedy > 0)
    return _accept(state, rows, token, logprob, sound)


def final_logprobs(state: State, candidates: Candidates, tokens: Int[Array, " rows"]) -> tuple[Array, Array, Array]:
    """`stages.logprobs` of what `draw` drew `tokens` from. A greedy row could draw nothing else."""
    greedy = gather(state, candidates.slots).ints.greedy > 0
    drawn = jnp.arange(candidates.logits.shape[-1]) == tokens[:, None]
    return stages.logprobs(stages.keep(candidates.logits, drawn | ~greedy[:, None]), tokens)


def _accept(
    state: State, rows: Rows, token: Int[Array, " rows"], logprob: Float[Array, " rows"], sound: Bool[Array, " rows"]
) -> tuple[State, Sampled]:
    """`logprob` is NaN for a row that had no live token."""
    sampled = _checked(rows.present, token, ~jnp.isnan(logprob), sound)
    return record(state, rows, sampled.token, logprob), sampled


def _checked(
    present: Bool[Array, " rows"], token: Int[Array, " rows"], live: Bool[Array, " rows"], sound: Bool[Array, " rows"]
) -> Sampled:
    status = jnp.where(present, jnp.where(sound, jnp.where(live, OK, NOTHING_LIVE), NAN), ABSENT)
    return Sampled(jnp.where(status == OK, token, 0), status.astype(jnp.int32))
