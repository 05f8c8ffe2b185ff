"""DRY, which lowers the tokens that would extend a run seen before.

Tokens are addressed by age: 0 is the newest. The window is read in chunks, for as long as some row needs more, so
time follows the window and not the length of the history, and memory follows neither.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxinfer.sampling.breakers import MAX_TAIL, Breakers
from jaxinfer.sampling.stages import Logits, clipped

CHUNK = 256  # ages looked at together
STRIDE = 8  # tokens of a match compared together
PATTERNS = 16  # breaker patterns compared together
LOG_FLOAT_MAX = 88.7228391

Lookback = Callable[[Array, int], Int[Array, "rows size"]]
"""Gives the tokens of `size` ages from a first, and -1 outside the window."""


def dry(
    logits: Logits,
    history: Int[Array, "... tokens"],
    length: ArrayLike,
    multiplier: ArrayLike,
    base: ArrayLike = 1.75,
    allowed_length: ArrayLike = 2,
    last_n: ArrayLike = 64,
    breakers: Breakers | None = None,
) -> Logits:
    """Subtract multiplier * base ** (n - allowed_length) from each token that has followed the last n tokens before.

    `history` holds `length` tokens, oldest first, and then padding. One set of `breakers` serves all rows.
    """
    flat = logits.reshape(-1, logits.shape[-1])
    rows = len(flat)
    breakers = Breakers.from_sequences([], flat.shape[-1]) if breakers is None else breakers
    table = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (rows, *jnp.shape(leaf))), breakers)
    settings = (
        jnp.broadcast_to(x, logits.shape[:-1]).ravel() for x in (length, multiplier, base, allowed_length, last_n)
    )
    history = jnp.broadcast_to(history, (*logits.shape[:-1], history.shape[-1])).reshape(rows, -1)
    return dry_in_slots(flat, history, table, jnp.arange(rows), *settings).reshape(logits.shape)


def dry_in_slots(
    logits: Float[Array, "rows vocab"],
    history: Int[Array, "slots tokens"],
    breakers: Breakers,
    slots: Int[Array, " rows"],
    length: Int[Array, " rows"],
    multiplier: Float[Array, " rows"],
    base: Float[Array, " rows"],
    allowed: Int[Array, " rows"],
    last_n: Int[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    """`dry` for rows whose history and breakers stay where they are, in tables with an entry for each slot."""
    window = jnp.where(multiplier != 0, jnp.minimum(length, last_n), 0)

    def read(first: Array, size: int) -> Array:
        ages = first + jnp.arange(size)
        tokens = _lookup(history, slots, length[:, None] - 1 - ages)
        return jnp.where((ages >= 0) & (ages < window[:, None]), tokens, -1)

    # A match longer than `cap` is penalised no harder, so it need not be followed further.
    exponent_cap = jnp.where(base > 1.000001, LOG_FLOAT_MAX / jnp.log(base), jnp.where(base > 1, window, 0))
    cap = jnp.minimum(window, jnp.minimum(allowed, window) + exponent_cap.astype(jnp.int32))
    cap = jnp.minimum(cap, _since_breaker(read, breakers, slots, window, cap))
    reach = jnp.where(cap >= allowed, window - 1, 0)

    def add_chunk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, powers = carry
        followers = read(first, CHUNK)
        matched = _match_lengths(read, first + 1, cap)
        counted = (first + jnp.arange(CHUNK) < reach[:, None]) & (matched >= allowed[:, None])
        counted &= ~_lookup(breakers.single, slots, followers)
        power = jnp.where(counted, base[:, None] ** (matched - allowed[:, None]).astype(jnp.float32), 0)
        arrays = powers, jnp.maximum(followers, 0), power
        return first + CHUNK, lax.platform_dependent(*arrays, tpu=partial(_raise_to, sort=True), default=_raise_to)

    _, powers = lax.while_loop(lambda carry: carry[0] < reach.max(), add_chunk, (jnp.int32(0), jnp.zeros_like(logits)))
    return clipped(logits - multiplier[:, None] * powers, logits)


def _raise_to(table: Array, tokens: Int[Array, "rows n"], values: Array, sort: bool = False) -> Array:
    """A TPU would otherwise sort the indices of all rows as one array, which is slow to run and to compile."""
    if sort:
        tokens, values = lax.sort((tokens, values), is_stable=False)
    return table.at[jnp.arange(len(table))[:, None], tokens].max(values, mode="drop", indices_are_sorted=sort)


def _lookup(table: Array, slots: Int[Array, " rows"], index: Int[Array, "rows n"]) -> Array:
    return table.at[slots[:, None], index].get(mode="clip", wrap_negative_indices=False)


def _match_lengths(read: Lookback, first: Array, cap: Int[Array, " rows"]) -> Int[Array, "rows chunk"]:
    """For each age from `first`, how many tokens going back from there equal those going back from the newest."""

    def extend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, matched = carry
        newest, earlier = read(done, STRIDE), read(first + done, CHUNK + STRIDE)
        unbroken = matched == done
        for offset in range(STRIDE):
            theirs = earlier[:, offset : offset + CHUNK]
            unbroken &= (theirs == newest[:, offset, None]) & (theirs >= 0)
            matched += unbroken
        return done + STRIDE, matched

    def unfinished(carry: tuple[Array, Array]) -> Array:
        done, matched = carry
        return ((matched == done) & (done < cap[:, None])).any()

    _, matched = lax.while_loop(unfinished, extend, (jnp.int32(0), jnp.zeros((len(cap), CHUNK), jnp.int32)))
    return jnp.minimum(matched, cap[:, None])


def _since_breaker(read: Lookback, breakers: Breakers, slots: Array, window: Array, cap: Array) -> Int[Array, " rows"]:
    """How many tokens follow the breaker that starts last. One that is too old to lower `cap` may be missed."""
    horizon = jnp.minimum(window, cap + MAX_TAIL)
    pattern_count = jnp.where(window > 0, breakers.size[slots], 0).max()

    def scan_chunk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, since = carry
        around = read(first - MAX_TAIL, MAX_TAIL + CHUNK)
        starts = around[:, MAX_TAIL:]
        groups = _lookup(breakers.group, slots, starts)

        def longest(block: Array, lengths: Array) -> Array:
            patterns = _lookup(breakers.patterns, slots, block * PATTERNS + jnp.arange(PATTERNS)[None])

            def follow(offset: Array, matched: Array) -> Array:  # [rows, PATTERNS, CHUNK]; 0 after a mismatch
                wanted = lax.dynamic_slice_in_dim(patterns, offset, 1, axis=2)
                actual = lax.dynamic_slice_in_dim(around, MAX_TAIL - offset, CHUNK, axis=1)[:, None] + 1
                return jnp.where(wanted == 0, matched, jnp.where((wanted == actual) & (matched > 0), matched + 1, 0))

            begun = (groups[:, None] == patterns[..., :1]) & (patterns[..., :1] > 0)
            return jnp.maximum(lengths, lax.fori_loop(1, 1 + MAX_TAIL, follow, begun.astype(jnp.int32)).max(1))

        lengths = _lookup(breakers.single, slots, starts).astype(jnp.int32)
        lengths = jnp.where(starts >= 0, lax.fori_loop(0, -(-pattern_count // PATTERNS), longest, lengths), 0)
        # The age leads this key, so the least belongs to the breaker that starts last.
        key = jnp.where(lengths > 0, jnp.arange(CHUNK) * 32 + lengths, CHUNK * 32).min(-1)
        return first + CHUNK, jnp.where((since < 0) & (key < CHUNK * 32), first + (key >> 5) + 1 - (key & 31), since)

    start = jnp.int32(0), jnp.full_like(window, -1)
    _, since = lax.while_loop(lambda carry: ((carry[1] < 0) & (carry[0] < horizon)).any(), scan_chunk, start)
    return jnp.where(since < 0, window, since)
