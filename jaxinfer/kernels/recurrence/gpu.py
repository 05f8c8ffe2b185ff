"""The recurrence for NVIDIA GPUs. A block keeps a band of one head's matrix in registers, and writes it back in place.

XLA's form is a loop whose length only the device knows, so the host would wait for it in every layer.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.recurrence.chunked import Increment, Keys, Matrices, Tokens, Values, triangular_inverse
from jaxinfer.kernels.recurrence.state import Chunks

BAND_SIZE = 2048  # elements of a matrix in one block
RUN = 16  # tokens. A longer run's operands would not fit in registers
PIECE = 32  # columns of it in one product
WARPS = 2  # more would each repeat the products of a run


class _Band(NamedTuple):
    """This block's part of the matrices, and the loads and stores that go with it."""

    head: Array
    heads: int
    values: Int[Array, " band"]
    keys: Int[Array, " keys"]
    real_values: Bool[Array, " band"]
    real_keys: Bool[Array, " keys"]

    @classmethod
    def of(cls, matrices: Any) -> "_Band":
        _, heads, value_dim, key_dim = matrices.shape
        height, reach = _band_height(matrices), _grid(matrices, 1)[0]
        values, keys = pl.program_id(0) * height + jnp.arange(height), jnp.arange(triton.side(key_dim))
        masks = triton.below(values, value_dim, reach * height), triton.below(keys, key_dim, len(keys))
        return cls(pl.program_id(1), heads, values, keys, *masks)

    def in_pieces(self, key_dim: int) -> list["_Band"]:
        """Side by side. Every warp holds all of a product's shared operand, so whole keys would be spilled."""
        width = triton.side(key_dim, most=PIECE)
        starts = range(0, key_dim, width)
        masks = [triton.below(start + jnp.arange(width), key_dim, start + width) for start in starts]
        return [
            self._replace(keys=start + jnp.arange(width), real_keys=mask)
            for start, mask in zip(starts, masks, strict=True)
        ]

    def key_head(self, keys: Any) -> Array:
        return lax.div(self.head, self.heads // keys.shape[-2])

    def load(self, matrices: Any, row: Array) -> Float[Array, "band keys"]:
        return triton.load(matrices, *self._place(row))

    def store(self, matrices: Any, row: Array, matrix: Float[Array, "band keys"]) -> None:
        index, mask = self._place(row)
        triton.store(matrices, index, matrix, mask)

    def _place(self, row: Array) -> tuple[tuple[Array, ...], Array]:
        index = row, self.head, self.values[:, None], self.keys[None, :]
        return index, self.real_values[:, None] & self.real_keys[None, :]


def advance(
    matrices: Matrices, increments: Increment, cues: Keys, chunks: Chunks, hardware: Hardware
) -> tuple[Matrices, Values]:
    recalled = jax.ShapeDtypeStruct((*cues.shape[:2], *matrices.shape[1:3]), jnp.float32)
    out, grid = [jax.ShapeDtypeStruct(matrices.shape, matrices.dtype), recalled], _grid(matrices, len(cues))
    kernel = triton.launch(_advance, "recurrence_advance", out, grid, hardware, WARPS, stages=1, in_place=True)
    return tuple(kernel(matrices, increments, cues, chunks.rows, chunks.counts))


def scan(
    matrices: Matrices, tokens: Tokens, chunks: Chunks, wanted: Bool[Array, " seqs"], hardware: Hardware
) -> tuple[Matrices, Values, Values]:
    out = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in (matrices, tokens.v, tokens.v)]
    body, grid = partial(_scan, hardware), _grid(matrices, len(wanted))
    kernel = triton.launch(body, "recurrence_scan", out, grid, hardware, WARPS, stages=2, in_place=True)
    return tuple(kernel(matrices, tokens, chunks.rows, chunks.starts, jnp.where(wanted, chunks.counts, 0)))


def _band_height(matrices: Any) -> int:
    *_, value_dim, key_dim = matrices.shape
    return triton.side(value_dim, most=BAND_SIZE // triton.side(key_dim))


def _grid(matrices: Any, seqs: int) -> tuple[int, int, int]:
    return pl.cdiv(matrices.shape[2], _band_height(matrices)), matrices.shape[1], seqs


def _advance(_: Any, increments: Any, cues: Any, rows: Any, counts: Any, matrices: Any, recalled: Any) -> None:
    band, seq = _Band.of(matrices), pl.program_id(2)

    def key_of(keys: Any, token: Array) -> Float[Array, "1 keys"]:
        return triton.load(keys, (seq, token, band.key_head(keys), band.keys), band.real_keys)[None, :]

    def add(token: Array, matrix: Array) -> Array:
        update = triton.load(increments.updates, (seq, token, band.head, band.values), band.real_values)
        return matrix + update[:, None] * key_of(increments.keys, token)

    @pl.when(counts[seq] > 0)
    def _update() -> None:
        retained = increments.retained[seq, band.head]
        matrix = jnp.where(retained > 0, retained * band.load(matrices, rows[seq]), 0)
        matrix = lax.fori_loop(0, increments.keys.shape[1], add, matrix)
        band.store(matrices, rows[seq], matrix)

        def recall(token: Array, _: None) -> None:
            found = (matrix * key_of(cues, token)).sum(axis=1)
            triton.store(recalled, (seq, token, band.head, band.values), found, band.real_values)

        lax.fori_loop(0, cues.shape[1], recall, None)


def _scan(
    hardware: Hardware,
    _: Any,
    tokens: Any,
    rows: Any,
    starts: Any,
    counts: Any,
    matrices: Any,
    outputs: Any,
    updates: Any,
) -> None:
    """`chunked.solve` and `Increment`, for one head."""
    band, seq = _Band.of(matrices), pl.program_id(2)
    start, count, parts = starts[seq], counts[seq], band.in_pieces(matrices.shape[3])
    later, earlier = jnp.arange(RUN)[:, None], jnp.arange(RUN)[None, :]
    # Three products on the tensor cores are as exact as float32, and quicker than one without them.
    precision = lax.Precision.HIGHEST if hardware.interpret else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    dot = partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    def one_run(number: Array, pieces: list[Array]) -> list[Array]:
        offsets = number * RUN + jnp.arange(RUN)
        places, own, absorbed = start + offsets, offsets < count, offsets < count - 1
        index, mask = (places[:, None], band.head, band.values[None, :]), own[:, None] & band.real_values[None, :]

        def columns(ref: Any, part: _Band) -> Float[Array, "run piece"]:
            index = places[:, None], band.key_head(ref), part.keys[None, :]
            return triton.load(ref, index, own[:, None] & part.real_keys[None, :])

        def products(ref: Any) -> tuple[Float[Array, "run band"], Float[Array, "run run"]]:
            """Of these cues with the matrix, and with the keys."""
            recalled, overlaps = jnp.zeros((RUN, len(band.values))), jnp.zeros((RUN, RUN))
            for part, piece in zip(parts, pieces, strict=True):
                cues = columns(ref, part)
                recalled, overlaps = recalled + dot(cues, piece.T), overlaps + dot(cues, columns(tokens.k, part).T)
            return surviving * recalled, between * overlaps

        update, decay = triton.load(tokens.v, index, mask), triton.load(tokens.decay, (places, band.head), own)
        so_far = jnp.where(earlier <= later, decay[None, :], 0).sum(axis=1)
        surviving = jnp.exp(so_far)[:, None]
        between = jnp.exp(jnp.where(earlier <= later, so_far[:, None] - so_far[None, :], -jnp.inf))
        if tokens.strength is not None:
            strength = triton.load(tokens.strength, (places, band.head), own)[:, None]
            recalled, overlaps = products(tokens.k)
            update = dot(triangular_inverse(strength * overlaps, dot), strength * (update - recalled))
        triton.store(updates, index, update, mask)
        recalled, overlaps = products(tokens.q)
        triton.store(outputs, index, recalled + dot(overlaps, update), mask)

        total = jnp.where(absorbed, decay, 0).sum()
        update *= jnp.exp(jnp.where(absorbed, total - so_far, -jnp.inf))[:, None]
        added = [dot(update.T, columns(tokens.k, part)) for part in parts]
        return [jnp.exp(total) * piece + more for piece, more in zip(pieces, added, strict=True)]

    @pl.when(count > 0)
    def _all_runs() -> None:
        pieces = [part.load(matrices, rows[seq]) for part in parts]
        pieces = lax.fori_loop(0, lax.div(count + RUN - 1, RUN), one_run, pieces)
        for part, piece in zip(parts, pieces, strict=True):
            part.store(matrices, rows[seq], piece)
