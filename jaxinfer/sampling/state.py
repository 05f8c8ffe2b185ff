"""What the sampler keeps on the device, in a slot for each sequence, and how it changes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxinfer.sampling.settings import FloatSettings, IntSettings, Op, Settings, blank
from jaxinfer.sampling.stages import uniforms_needed
from jaxinfer.sampling.truncation import mirostat_update


class Transcripts(NamedTuple):
    """The part of `State` that a greedy row with no stage needs. Each array of a call costs the host some time."""

    history: Int[Array, "slots max_len"]
    lengths: Int[Array, "slots 2"]

    def length_of(self, slots: Int[Array, " rows"]) -> Int[Array, " rows"]:
        return take(self.lengths, jnp.maximum(slots, 0))[:, 1]

    def append(self, slots: Int[Array, " rows"], tokens: Int[Array, " rows"]) -> "Transcripts":
        length = self.length_of(slots)
        slots = jnp.where(slots >= 0, slots, len(self.history))  # writes out of range are dropped
        return Transcripts(
            self.history.at[slots, length].set(tokens, mode="drop"),
            self.lengths.at[slots, 1].set(length + 1, mode="drop"),
        )


class State(NamedTuple):
    settings: Settings  # each array with a leading axis of slots
    history: Int[Array, "slots max_len"]
    lengths: Int[Array, "slots 2"]  # of the prompt, and of the whole history
    counts: Int[Array, "slots 2*vocab"]  # in the scope of the multiplicative penalty, then of the additive ones
    feedback: Float[Array, "slots 2"]  # mirostat's mu, and adaptive-p's running mean

    @property
    def vocab_size(self) -> int:
        return self.settings.bias.shape[1]

    @property
    def transcripts(self) -> Transcripts:
        return Transcripts(self.history, self.lengths)

    def with_transcripts(self, transcripts: Transcripts) -> "State":
        return self._replace(history=transcripts.history, lengths=transcripts.lengths)


class History(NamedTuple):
    """What a slot is filled from: a prompt, or after a preemption a prompt and its output so far."""

    tokens: Any  # int32 [max_len], padded
    lengths: Any  # int32 [2], as in `State`
    feedback: Any  # float32 [2], as in `State`; read only if there is some output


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
    floats: Columns  # see FloatSettings
    ints: Columns  # see IntSettings
    program: Int[Array, "rows stages"]
    prompt_length: Int[Array, " rows"]
    length: Int[Array, " rows"]
    mu: Float[Array, " rows"]
    recent: Float[Array, " rows"]


class Uniforms(NamedTuple):
    coin: Float[Array, " rows"]  # XTC's
    draw: Float[Array, "rows needed"]


def initial_state(slots: int, vocab_size: int, max_len: int) -> State:
    settings = jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape), leaf.dtype), blank(vocab_size))
    return State(
        settings._replace(program=jnp.full(settings.program.shape, int(Op.END), jnp.int32)),
        jnp.zeros((slots, max_len), jnp.int32),
        jnp.zeros((slots, 2), jnp.int32),
        jnp.zeros((slots, 2 * vocab_size), jnp.int32),
        jnp.zeros((slots, 2), jnp.float32),
    )


def admit(state: State, slot: ArrayLike, settings: Settings, history: History, branch: bool) -> State:
    """Put a sequence in `slot`, replacing all that was there.

    With `branch`, its tokens are counted only for a request that has penalties.
    """
    settings, history = jax.tree.map(jnp.asarray, (settings, history))
    floats, ints = Columns(FloatSettings._fields, settings.floats), Columns(IntSettings._fields, settings.ints)
    prompt_length, length = history.lengths
    empty = jnp.zeros_like(state.counts[0])

    def count_tokens() -> Array:
        additive_window = jnp.where(ints.additive_skips_prompt, length - prompt_length, ints.additive_window)
        windows = jnp.stack([ints.repeat_window, additive_window])
        ages = length - 1 - jnp.arange(len(history.tokens))
        inside = (ages >= 0) & (ages < windows[:, None])
        tokens = jnp.where(inside, history.tokens, len(empty))  # writes out of range are dropped
        return empty.reshape(2, -1).at[jnp.arange(2)[:, None], tokens].add(1, mode="drop").ravel()

    penalised = (settings.program == Op.PENALTIES).any()
    counts = lax.cond(penalised, count_tokens, lambda: empty) if branch else count_tokens()
    first_feedback = jnp.stack([2 * floats.mirostat_tau, floats.adaptive_target])
    return State(
        jax.tree.map(lambda table, entry: table.at[slot].set(entry), state.settings, settings),
        state.history.at[slot].set(history.tokens),
        state.lengths.at[slot].set(history.lengths),
        state.counts.at[slot].set(counts),
        state.feedback.at[slot].set(jnp.where(length > prompt_length, history.feedback, first_feedback)),
    )


def take(table: Array, slots: Int[Array, " rows"]) -> Array:
    return table.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather(state: State, slots: Int[Array, " rows"]) -> Rows:
    present, slots = slots >= 0, jnp.maximum(slots, 0)
    return Rows(
        present,
        slots,
        Columns(FloatSettings._fields, take(state.settings.floats, slots)),
        Columns(IntSettings._fields, take(state.settings.ints, slots)),
        take(state.settings.program, slots),
        *take(state.lengths, slots).T,
        *take(state.feedback, slots).T,
    )


def uniforms(rows: Rows, vocab_size: int) -> Uniforms:
    """Random numbers that depend only on the row's seed, choice and output position."""
    position = rows.length - rows.prompt_length  # goes straight into the key: `fold_in` would compile a second cipher
    data = jnp.stack([rows.ints.key_high, rows.ints.key_low ^ position], -1).astype(jnp.uint32)
    keys = jax.random.wrap_key_data(data, impl="threefry2x32")
    numbers = jax.vmap(lambda key: jax.random.uniform(key, (1 + uniforms_needed(vocab_size),)))(keys)
    return Uniforms(numbers[:, 0], numbers[:, 1:])


def record(state: State, rows: Rows, tokens: Int[Array, " rows"], logprob: Float[Array, " rows"]) -> State:
    """Append each row's token. `logprob` is its log-probability after truncation, and before adaptive-p."""
    floats, ints = rows.floats, rows.ints
    state = state.with_transcripts(state.transcripts.append(jnp.where(rows.present, rows.slots, -1), tokens))
    slots = jnp.where(rows.present, rows.slots, len(state.history))  # writes out of range are dropped

    # The token enters both penalties' scopes, and the oldest leaves each scope that is a full window. That one is read
    # from the new history: a read of the old one would make XLA copy it whole.
    oldest = rows.length - jnp.stack([ints.repeat_window, ints.additive_window])
    leaving = state.history.at[rows.slots, oldest].get(mode="clip")
    counts = state.counts
    # A TPU would copy the table if these were one scatter, or if the scopes had an axis of their own.
    for scope, start in enumerate((0, counts.shape[1] // 2)):
        counts = counts.at[slots, start + tokens].add(1, mode="drop")
        counts = counts.at[slots, start + leaving[scope]].add(jnp.where(oldest[scope] >= 0, -1, 0), mode="drop")

    # Adaptive-p's sum of weights starts at its fixed point, 1 / (1 - decay), which leaves a plain moving average.
    recent = floats.adaptive_decay * rows.recent + (1 - floats.adaptive_decay) * jnp.exp(logprob)
    mu = mirostat_update(rows.mu, logprob, floats.mirostat_tau, floats.mirostat_eta)
    feedback = state.feedback.at[slots].set(jnp.stack([mu, recent], -1), mode="drop")
    return state._replace(counts=counts, feedback=feedback)
