"""The two operations that touch the matrices, in plain XLA. Each goes through the sequences one by one, in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.loops import for_each
from jaxinfer.kernels.recurrence.chunked import Increment, Keys, Matrices, Matrix, Tokens, Values, recall, solve
from jaxinfer.kernels.recurrence.state import Chunks

RUN, CPU_RUN = 64, 32  # tokens. A longer one takes fewer turns, but more work for each token


def advance(
    matrices: Matrices, increments: Increment, cues: Keys, chunks: Chunks, hardware: Hardware
) -> tuple[Matrices, Values]:
    def one(seq: Array, carry: tuple[Matrices, Values]) -> tuple[Matrices, Values]:
        (matrices, recalled), row = carry, chunks.rows[seq]
        increment = jax.tree.map(lambda part: _row(part, seq), increments)
        matrices = lax.dynamic_update_index_in_dim(matrices, increment.apply(_row(matrices, row)), row, axis=0)
        matrices = lax.optimization_barrier(matrices)  # or the recall would need a copy of the old ones
        found = recall(_row(matrices, row), _row(cues, seq))
        return matrices, lax.dynamic_update_index_in_dim(recalled, found, seq, axis=0)

    recalled = jnp.zeros((*cues.shape[:2], *matrices.shape[1:3]), jnp.float32)
    return lax.fori_loop(0, (chunks.counts > 0).sum(), one, (matrices, recalled))


def scan(
    matrices: Matrices, tokens: Tokens, chunks: Chunks, wanted: Bool[Array, " seqs"], hardware: Hardware
) -> tuple[Matrices, Values, Values]:
    size = min(CPU_RUN if hardware.platform == "cpu" else RUN, len(tokens.v))

    def one_sequence(seq: Array, carry: tuple[Matrices, Values, Values]) -> tuple[Matrices, Values, Values]:
        (matrices, *results), row = carry, chunks.rows[seq]
        start, end = chunks.starts[seq], chunks.starts[seq + 1]

        def one_run(number: Array, carry: tuple[Matrix, list[Values]]) -> tuple[Matrix, list[Values]]:
            matrix, results = carry
            first = start + number * size
            window = jnp.minimum(first, len(tokens.v) - size)

            def cut(part: Array) -> Array:
                return lax.dynamic_slice_in_dim(part, window, size)

            def paste(whole: Array, part: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(
                    whole, jnp.where(own[:, None, None], part, cut(whole)), window, 0
                )

            places = window + jnp.arange(size)
            own = (places >= first) & (places < end)
            run = jax.tree.map(cut, tokens).only(own)
            outputs, updates = solve(run, recall(matrix, run.cues))
            matrix = Increment.of(run.k, updates, run.decay, own & (places < end - 1)).apply(matrix)
            return matrix, jax.tree.map(paste, results, [outputs, updates])

        matrix, (outputs, updates) = lax.fori_loop(0, -((start - end) // size), one_run, (_row(matrices, row), results))
        return lax.dynamic_update_index_in_dim(matrices, matrix, row, axis=0), outputs, updates

    return for_each(wanted, one_sequence, (matrices, jnp.zeros_like(tokens.v), jnp.zeros_like(tokens.v)))


def _row(array: Array, index: Array) -> Any:
    return lax.dynamic_index_in_dim(array, index, keepdims=False)
