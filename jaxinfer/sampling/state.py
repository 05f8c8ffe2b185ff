"""What the sampler keeps on the device, in a slot for each sequence, and how it changes."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxinfer.sampling.settings import Integers, Op, Reals, Settings, blank
from jaxinfer.sampling.truncation import mirostat_update


class State(NamedTuple):
    settings: Settings  # each array with a leading axis of slots
    history: Int[Array, "slots max_len"]
    lengths: Int[Array, "slots 2"]  # of the prompt, and of the whole history
    counts: Int[Array, "slots 2*vocab"]  # in the scope of the multiplicative penalty, then of the additive ones
    feedback: Float[Array, "slots 2"]  # mirostat's mu, and adaptive-p's running mean


@dataclass(frozen=True)
class Columns:
    """Reads a packed array's columns by name. Each is cut out where it is used, and so fuses with its user."""

    names: tuple[str, ...]
    packed: Array

    def __getattr__(self, name: str) -> Array:
        return self.packed[..., self.names.index(name)]


class Rows(NamedTuple):
    """The small part of the state, gathered for a step's rows. The large tables are read in place, through `slots`."""

    present: Bool[Array, " rows"]  # False for padding, which reads slot 0 and writes nothing
    slots: Int[Array, " rows"]
    reals: Columns  # see Reals
    integers: Columns  # see Integers
    program: Int[Array, "rows steps"]
    prompt_length: Int[Array, " rows"]
    length: Int[Array, " rows"]
    mu: Float[Array, " rows"]
    recent: Float[Array, " rows"]


def initial_state(slots: int, vocab_size: int, max_len: int) -> State:
    return State(
        jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape), leaf.dtype), blank(vocab_size)),
        jnp.zeros((slots, max_len), jnp.int32),
        jnp.zeros((slots, 2), jnp.int32),
        jnp.zeros((slots, 2 * vocab_size), jnp.int32),
        jnp.zeros((slots, 2), jnp.float32),
    )


def admit(
    state: State, slot: ArrayLike, settings: Settings, prompt: Int[Array, " max_len"], length: ArrayLike
) -> State:
    """Start a sequence in `slot`, replacing all that was there. `prompt` holds `length` tokens and then padding."""
    settings, length = jax.tree.map(jnp.asarray, settings), jnp.asarray(length, jnp.int32)
    reals, integers = Columns(Reals._fields, settings.reals), Columns(Integers._fields, settings.integers)
    empty = jnp.zeros_like(state.counts[0])

    def count_prompt() -> Array:
        windows = jnp.stack(
            [integers.repeat_window, jnp.where(integers.additive_skips_prompt, 0, integers.additive_window)]
        )
        ages = length - 1 - jnp.arange(len(prompt))
        inside = (ages >= 0) & (ages < windows[:, None])
        return empty.reshape(2, -1).at[jnp.arange(2)[:, None], prompt].add(inside.astype(jnp.int32)).ravel()

    return State(
        jax.tree.map(lambda table, entry: table.at[slot].set(entry), state.settings, settings),
        state.history.at[slot].set(prompt),
        state.lengths.at[slot].set(length),
        state.counts.at[slot].set(lax.cond((settings.program == Op.PENALTIES).any(), count_prompt, lambda: empty)),
        state.feedback.at[slot].set(jnp.stack([2 * reals.mirostat_tau, reals.adaptive_target])),
    )


def take(table: Array, slots: Int[Array, " rows"]) -> Array:
    return table.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather(state: State, slots: Int[Array, " rows"]) -> Rows:
    present, slots = slots >= 0, jnp.maximum(slots, 0)
    return Rows(
        present,
        slots,
        Columns(Reals._fields, take(state.settings.reals, slots)),
        Columns(Integers._fields, take(state.settings.integers, slots)),
        take(state.settings.program, slots),
        *take(state.lengths, slots).T,
        *take(state.feedback, slots).T,
    )


def record(state: State, rows: Rows, tokens: Int[Array, " rows"], logprob: Float[Array, " rows"]) -> State:
    """Append each row's token. `logprob` is its log-probability after truncation, and before adaptive-p."""
    reals, integers = rows.reals, rows.integers
    slots = jnp.where(rows.present, rows.slots, len(state.history))  # writes out of range are dropped

    history = state.history.at[slots, rows.length].set(tokens, mode="drop")

    # The token enters both penalties' scopes, and the oldest leaves each scope that is a full window. That one is read
    # from the new history: a read of the old one would make XLA copy it whole.
    oldest = rows.length - jnp.stack([integers.repeat_window, integers.additive_window])
    leaving = history.at[rows.slots, oldest].get(mode="clip")
    counts = state.counts
    # A TPU would copy the table if these were one scatter, or if the scopes had an axis of their own.
    for scope, start in enumerate((0, counts.shape[1] // 2)):
        counts = counts.at[slots, start + tokens].add(1, mode="drop")
        counts = counts.at[slots, start + leaving[scope]].add(jnp.where(oldest[scope] >= 0, -1, 0), mode="drop")

    # Adaptive-p's sum of weights starts at its fixed point, 1 / (1 - decay), which leaves a plain moving average.
    recent = reals.adaptive_decay * rows.recent + (1 - reals.adaptive_decay) * jnp.exp(logprob)
    mu = mirostat_update(rows.mu, logprob, reals.mirostat_tau, reals.mirostat_eta)
    return state._replace(
        history=history,
        lengths=state.lengths.at[slots, 1].set(rows.length + 1, mode="drop"),
        counts=counts,
        feedback=state.feedback.at[slots].set(jnp.stack([mu, recent], -1), mode="drop"),
    )
