"""From the model's logits to those that are drawn from, a turn at a time.

Every row has a list of stages of its own. A turn is a small program that runs one stage for the rows that have it
next, and the host launches the turns that a batch needs. So a stage that no row uses costs nothing, and a row is
changed only by its own stages, whatever its neighbours do.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.sampling import stages, truncation
from jaxinfer.sampling.ranking import pick, shortlist
from jaxinfer.sampling.repeats import dry_in_slots
from jaxinfer.sampling.schedule import OPENING_TURN, TURNS_AFTER_TOP_K, stages_of
from jaxinfer.sampling.settings import FINALISTS, Op
from jaxinfer.sampling.stages import Logits
from jaxinfer.sampling.state import Rows, State, gather, take, uniforms
from jaxinfer.sampling.truncation import Cut

Mask = Int[Array, "rows words"]  # token t is allowed if bit t % 32 of word t // 32 is set
Cuts = Float[Array, "rows fields"]  # a `Cut` for each row

MEASURING_TURNS = (Op.TYPICAL, Op.TOP_P, Op.MIROSTAT_1)  # these are run by `measure` and then `cut`


class Candidates(NamedTuple):
    """What one turn hands to the next: the tokens that each row may still draw, and how far it has come."""

    logits: Float[Array, "rows vocab"]
    slots: Int[Array, " rows"]  # -1 marks padding
    position: Int[Array, " rows"]  # in the row's list of stages
    sound: Bool[Array, " rows"]  # the model's logits held neither NaN nor +inf


def begin(state: State, logits: Logits, slots: Int[Array, " rows"], mask: Mask | None) -> Candidates:
    """Apply the bias, the mask and `min_tokens`, then take the opening turn. With no mask, all three are left out."""
    rows, sound = gather(state, slots), stages.is_sound(logits)
    position = jnp.where(rows.present & sound, 0, rows.program.shape[-1] - 1).astype(jnp.int32)  # at END
    if mask is not None:
        logits = _masked(state, rows, logits, mask)
    return take_turn(OPENING_TURN, state, Candidates(logits, slots, position, sound))


def take_turn(turn: Op, state: State, candidates: Candidates) -> Candidates:
    rows = gather(state, candidates.slots)
    stage, active = _upcoming(turn, rows, candidates.position)
    changed = _apply(turn, state, rows, candidates.logits, stage)
    logits = jnp.where(active[:, None], changed, candidates.logits)
    return candidates._replace(logits=logits, position=candidates.position + active)


def measure(turn: Op, state: State, candidates: Candidates) -> tuple[Candidates, Cuts]:
    """Say where to cut each row. The search for that place is compiled once, in `cut`, for all that need it."""
    rows = gather(state, candidates.slots)
    stage, active = _upcoming(turn, rows, candidates.position)
    cuts = Cut(floor=-jnp.inf).packed(stage.shape)
    for op in stages_of(turn):
        measured = _cut(op, rows, candidates.logits).packed(stage.shape)
        cuts = jnp.where(stage == op, measured, cuts)
    return candidates._replace(position=candidates.position + active), cuts.T


def cut(candidates: Candidates, cuts: Cuts, branch: bool) -> Candidates:
    return candidates._replace(logits=Cut(*cuts.T).apply(candidates.logits, branch))


def steer(state: State, candidates: Candidates) -> tuple[Candidates, Float[Array, "rows vocab"]]:
    """Adaptive-p, which comes after all the turns. Also gives the log-probabilities from before it."""
    rows, logits = gather(state, candidates.slots), candidates.logits
    steered = stages.adaptive_p(logits, rows.floats.adaptive_target, rows.recent)
    top, total = stages.normaliser(logits)
    before = logits - top[:, None] - jnp.log(total)[:, None]
    return candidates._replace(logits=jnp.where(rows.ints.adaptive[:, None] > 0, steered, logits)), before


def finalists(state: State, candidates: Candidates) -> tuple[Candidates, Int[Array, "rows finalists"]]:
    """Find each row's best tokens, and take its last turns on those alone. Also gives their ids.

    `Schedule.has_finalists` says when that is exact: every row is greedy, or has a top-k that removes all the others.
    """
    rows = gather(state, candidates.slots)
    _, tempered = _upcoming(Op.TEMPERATURE, rows, candidates.position)

    def temper(logits: Logits) -> Logits:
        return jnp.where(tempered[:, None], stages.divided(logits, rows.floats.temperature), logits)

    ranked, ids = shortlist(candidates.logits, FINALISTS, temper)
    position = candidates.position + tempered
    stage, cutting = _upcoming(Op.TOP_K, rows, position)
    kept = truncation.ranks_kept(ranked, rows.ints.top_k, _top_p_after_top_k(rows, stage), rows.ints.min_keep)
    ranked = stages.keep(ranked, (jnp.arange(ranked.shape[-1]) < kept[:, None]) | ~cutting[:, None])
    candidates = candidates._replace(logits=ranked, position=position + cutting)
    for turn in TURNS_AFTER_TOP_K:
        candidates = take_turn(turn, state, candidates)
    return candidates, ids


def _top_p_after_top_k(rows: Rows, stage: Array) -> Float[Array, " rows"]:
    return jnp.where(stage == Op.TOP_K_THEN_TOP_P, rows.floats.top_p, 1)


def _upcoming(turn: Op, rows: Rows, position: Array) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's next stage, and whether this turn runs it."""
    stage = pick(rows.program, position)
    active = reduce(jnp.logical_or, [stage == op for op in stages_of(turn)])  # `isin` would be a kernel of its own
    return stage, active


def _masked(state: State, rows: Rows, logits: Logits, mask: Mask) -> Logits:
    allowed = ((mask[..., None] >> jnp.arange(32)) & 1).reshape(len(mask), -1)[:, : logits.shape[-1]] > 0
    biased = stages.logit_bias(logits, take(state.settings.bias, rows.slots))
    logits = stages.keep(jnp.where(rows.ints.biased[:, None] > 0, biased, logits), allowed)
    stop_set = take(state.settings.stop_set, rows.slots)
    return stages.min_tokens(logits, stop_set, rows.length - rows.prompt_length, rows.ints.min_tokens)


def _apply(turn: Op, state: State, rows: Rows, logits: Logits, stage: Array) -> Logits:
    floats, ints = rows.floats, rows.ints
    match turn:
        case Op.PENALTIES:
            seen, counts = jnp.split(take(state.counts, rows.slots), 2, axis=1)
            amounts = floats.repeat_penalty, floats.frequency_penalty, floats.presence_penalty
            return stages.penalties(logits, seen > 0, counts, *amounts)
        case Op.DRY:
            tables = state.history, state.settings.breakers, rows.slots
            lengths = ints.dry_allowed_length, jnp.where(stage == Op.DRY, ints.dry_penalty_last_n, 0)
            return dry_in_slots(logits, *tables, rows.length, floats.dry_multiplier, floats.dry_base, *lengths)
        case Op.TEMPERATURE:
            return stages.divided(logits, floats.temperature)
        case Op.DYNAMIC_TEMPERATURE:
            spread, exponent = floats.dynatemp_range, floats.dynatemp_exponent
            return stages.dynamic_temperature(logits, floats.temperature, spread, exponent)
        case Op.TOP_N_SIGMA:
            return truncation.top_n_sigma(logits, floats.top_n_sigma)
        case Op.TOP_K:
            return truncation.top_k_then_top_p(logits, ints.top_k, _top_p_after_top_k(rows, stage), ints.min_keep)
        case Op.MIN_P:
            return stages.keep(logits, logits >= truncation.min_p_floor(logits, floats.min_p)[:, None])
        case Op.XTC:
            coin = uniforms(rows, state.vocab_size).coin
            threshold = jnp.where(coin < floats.xtc_probability, floats.xtc_threshold, 1)
            return truncation.xtc(logits, threshold, ints.min_keep)
    raise ValueError(f"{turn.name} is not run by take_turn")


def _cut(op: Op, rows: Rows, logits: Logits) -> Cut:
    floats, min_keep = rows.floats, rows.ints.min_keep
    match op:
        case Op.DEEP_TOP_K:
            return truncation.top_k_cut(rows.ints.top_k)
        case Op.TYPICAL:
            return truncation.typical_cut(logits, floats.typical_p, min_keep)
        case Op.TOP_P:
            return truncation.top_p_cut(logits, floats.top_p, min_keep)
        case Op.MIN_P_WITH_MIN_KEEP:
            return Cut(min_keep, floor=truncation.min_p_floor(logits, floats.min_p))
        case Op.MIROSTAT_1:
            return truncation.mirostat_1_cut(logits, rows.mu, logits.shape[-1])
        case Op.MIROSTAT_2:
            return truncation.mirostat_2_cut(logits, rows.mu)
    raise ValueError(f"{op.name} is not run by measure")
