"""Runs every row's own program of stages, in one loop that holds each stage once.

Each turn runs the lowest-numbered step that some row has next, for all the rows that have it next. So a stage that no
row uses costs nothing, and a row is changed only by its own steps, whatever its neighbours do.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.sampling import stages, truncation
from jaxinfer.sampling.repeats import dry_in_slots
from jaxinfer.sampling.settings import Op
from jaxinfer.sampling.stages import Logits
from jaxinfer.sampling.state import Rows, State, take
from jaxinfer.sampling.truncation import Cut

Mask = Int[Array, "rows words"]  # token t is allowed if bit t % 32 of word t // 32 is set
Active = Bool[Array, " rows"]


def first_steps(rows: Rows, mask: Mask, wanted: Active) -> Int[Array, " rows"]:
    """Where each row enters its program: past the masks while they would change nothing, or past the end."""
    minimum = rows.integers.min_tokens
    needs_head = (rows.integers.biased > 0) | (stages.count(mask != -1) > 0)
    long_enough = (minimum > 0) & (rows.length - rows.prompt_length >= minimum)
    first = jnp.where(needs_head, 0, jnp.where(long_enough, 2, 1))
    return jnp.where(wanted, first, rows.program.shape[-1]).astype(jnp.int32)


def upcoming(rows: Rows, step: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """Each row's next Op. Past its program that is END, so the loop ends even for a slot that was never admitted."""
    return jnp.where(step[:, None] == jnp.arange(rows.program.shape[-1]), rows.program, int(Op.END)).min(-1)


def run(state: State, rows: Rows, first: Array, logits: Logits, mask: Mask, coin: Float[Array, " rows"]) -> Logits:
    """The logits to draw from, before adaptive-p. `coin` is XTC's uniform number."""
    direct, cuts = _direct_steps(state, rows, mask, coin), _cuts(rows, logits.shape[-1])

    def number_in(steps: dict[Op, Callable], op: Array) -> Array:
        """The step's place in the table, or the table's length if it is not there."""
        return jnp.array([[*steps, each].index(each) for each in Op])[op]

    def run_direct(step: Callable[[Logits, Active], Logits]) -> Callable:
        return lambda logits, op, active: jnp.where(active[:, None], step(logits, active), logits)

    def run_cut(logits: Logits, op: Array, active: Active) -> Logits:
        branches = [lambda logits, make=make: make(logits).packed(active.shape) for make in cuts.values()]
        cut = lax.switch(number_in(cuts, op), branches, logits)
        return Cut(*jnp.where(active, cut, Cut(floor=-jnp.inf).packed((1,)))).apply(logits)

    def turn(carry: tuple[Logits, Array, Array]) -> tuple[Logits, Array, Array]:
        logits, step, op = carry
        active = upcoming(rows, step) == op
        logits = lax.switch(number_in(direct, op), [*map(run_direct, direct.values()), run_cut], logits, op, active)
        return logits, step + active, upcoming(rows, step + active).min()

    start = logits, first, upcoming(rows, first).min()
    return lax.while_loop(lambda carry: carry[2] < int(Op.END), turn, start)[0]


def _direct_steps(state: State, rows: Rows, mask: Mask, coin: Array) -> dict[Op, Callable[[Logits, Active], Logits]]:
    reals, integers, slots = rows.reals, rows.integers, rows.slots

    def head(logits: Logits, _: Active) -> Logits:
        allowed = ((mask[..., None] >> jnp.arange(32)) & 1).reshape(len(mask), -1)[:, : logits.shape[-1]] > 0
        return stages.keep(stages.logit_bias(logits, take(state.settings.bias, slots)), allowed)

    def min_tokens(logits: Logits, _: Active) -> Logits:
        stop_set = take(state.settings.stop_set, slots)
        return stages.min_tokens(logits, stop_set, rows.length - rows.prompt_length, integers.min_tokens)

    def penalties(logits: Logits, _: Active) -> Logits:
        seen, counts = jnp.split(take(state.counts, slots), 2, axis=1)
        amounts = reals.repeat_penalty, reals.frequency_penalty, reals.presence_penalty
        return stages.penalties(logits, seen > 0, counts, *amounts)

    def dry(logits: Logits, active: Active) -> Logits:
        tables = state.history, state.settings.breakers, slots
        lengths = integers.dry_allowed_length, jnp.where(active, integers.dry_penalty_last_n, 0)
        return dry_in_slots(logits, *tables, rows.length, reals.dry_multiplier, reals.dry_base, *lengths)

    def xtc(logits: Logits, _: Active) -> Logits:
        threshold = jnp.where(coin < reals.xtc_probability, reals.xtc_threshold, 1)
        return truncation.xtc(logits, threshold, integers.min_keep)

    return {
        Op.HEAD: head,
        Op.MIN_TOKENS: min_tokens,
        Op.PENALTIES: penalties,
        Op.DRY: dry,
        Op.TEMPERATURE: lambda logits, _: stages.divided(logits, reals.temperature),
        Op.DYNAMIC_TEMPERATURE: lambda logits, _: stages.dynamic_temperature(
            logits, reals.temperature, reals.dynatemp_range, reals.dynatemp_exponent
        ),
        Op.TOP_N_SIGMA: lambda logits, _: truncation.top_n_sigma(logits, reals.top_n_sigma),
        Op.MIN_P: lambda logits, _: stages.keep(logits, logits >= truncation.min_p_floor(logits, reals.min_p)[:, None]),
        Op.XTC: xtc,
    }


def _cuts(rows: Rows, vocab_size: int) -> dict[Op, Callable[[Logits], Cut]]:
    reals, top_k, min_keep = rows.reals, rows.integers.top_k, rows.integers.min_keep
    return {
        Op.TOP_K: lambda logits: truncation.top_k_cut(top_k),
        Op.TOP_K_THEN_TOP_P: lambda logits: truncation.top_k_then_top_p_cut(logits, top_k, reals.top_p, min_keep),
        Op.TYPICAL: lambda logits: truncation.typical_cut(logits, reals.typical_p, min_keep),
        Op.TOP_P: lambda logits: truncation.top_p_cut(logits, reals.top_p, min_keep),
        Op.MIN_P_WITH_MIN_KEEP: lambda logits: Cut(min_keep, floor=truncation.min_p_floor(logits, reals.min_p)),
        Op.MIROSTAT_1: lambda logits: truncation.mirostat_1_cut(logits, rows.mu, vocab_size),
        Op.MIROSTAT_2: lambda logits: truncation.mirostat_2_cut(logits, rows.mu),
    }
