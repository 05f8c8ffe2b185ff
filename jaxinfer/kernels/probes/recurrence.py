"""A probe of a recurrent layer's step, beside the recurrence taken token by token."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.attention import Chunk
from jaxinfer.kernels.probes.base import Cost, Probe
from jaxinfer.kernels.probes.noise import Seed, noise, split
from jaxinfer.kernels.recurrence.chunked import Tokens
from jaxinfer.kernels.recurrence.state import Chunks, RecurrenceSpec, State


class Inputs(NamedTuple):
    tokens: Tokens
    chunks: Chunks
    first_matrix: Array  # every sequence's is a multiple of it


@dataclass(frozen=True)
class RecurrenceProbe(Probe):
    """Every sequence has absorbed its cached tokens, and has none pending."""

    operation = "recurrence"
    tokens: int
    spec: RecurrenceSpec
    chunks: tuple[Chunk, ...]
    drafts: int

    @property
    def label(self) -> str:
        spec = self.spec
        return f"{'delta rule' if spec.corrects else 'Mamba-2'}, {spec.heads} heads of {spec.key_dim}x{spec.value_dim}"

    def cost(self, kernels: Kernels) -> Cost:
        size = self.spec.value_width * self.spec.key_dim
        return Cost(2 * 4 * size * len(self.chunks), (6 if self.spec.corrects else 4) * size * self.tokens)

    def given(self) -> Chunks:
        cached, counts = np.array(self.chunks, np.int32).T
        positions = np.concatenate([np.arange(first, first + count) for first, count in self.chunks], dtype=np.int32)
        starts, rows = np.cumsum([0, *counts], dtype=np.int32), np.arange(len(counts), dtype=np.int32)[::-1]
        chunks: Any = np.pad(positions, (0, self.tokens - len(positions))), starts, cached + counts, rows
        return Chunks(*chunks)

    def make(self, kernels: Kernels, seed: Seed, given: Chunks) -> tuple[State, Inputs]:
        spec, seeds = self.spec, split(seed, 6)
        keys, heads = (self.tokens, spec.key_heads, spec.key_dim), (self.tokens, spec.heads)
        tokens = Tokens(
            q=noise(seeds[0], keys, jnp.float32, spec.key_dim**-0.5),
            k=noise(seeds[1], keys, jnp.float32, spec.key_dim**-0.5),
            v=noise(seeds[2], (*heads, spec.value_dim), jnp.float32),
            decay=-jnp.abs(noise(seeds[3], heads, jnp.float32, 0.05)),
            strength=jax.nn.sigmoid(noise(seeds[4], heads, jnp.float32)) if spec.corrects else None,
        )
        shapes = spec.state_shape(len(self.chunks), self.drafts)
        state = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
        matrix = noise(seeds[5], shapes.matrix.shape[1:], jnp.float32)
        matrices = matrix * _multiple(jnp.arange(len(self.chunks)))[:, None, None, None]
        return state._replace(matrix=matrices, absorbed=given.firsts[::-1]), Inputs(tokens, given, matrix)

    def run(self, kernels: Kernels, state: State, inputs: Inputs) -> tuple[Any, State]:
        """Beside each token's output, a column of the matrix that its sequence has left."""
        out, after = kernels.recur(inputs.tokens, state, inputs.chunks)
        column = after.matrix[inputs.chunks.rows, :, :, 0][inputs.chunks.owners]
        return (out, column), after._replace(absorbed=state.absorbed)

    def comparable(self, out: Any) -> Array:
        return jnp.stack(out, axis=1)

    @property
    def checked_tokens(self) -> np.ndarray:
        return np.minimum(super().checked_tokens, sum(chunk.new for chunk in self.chunks) - 1)

    def reference(self, inputs: Inputs, token: Array) -> Float[Array, "2 heads value_dim"]:
        tokens, chunks, matrix = inputs
        seq = chunks.owners[token]
        start, end = chunks.starts[seq], chunks.starts[seq + 1]

        def times(matrix: Array, keys: Array) -> Array:
            return (matrix * for_each_head(keys)).sum(axis=-1)

        def for_each_head(keys: Array) -> Array:
            return jnp.repeat(keys, self.spec.heads // self.spec.key_heads, axis=0)[:, None, :]

        def take_in(index: Array, matrix: Array) -> Array:
            _, k, update, decay, strength = jax.tree.map(lambda part: part[index], tokens)
            matrix *= jnp.exp(decay)[:, None, None]
            if strength is not None:
                update = strength[:, None] * (update - times(matrix, k))
            return matrix + update[:, :, None] * for_each_head(k)

        matrix *= _multiple(chunks.rows[seq]) * (chunks.firsts[seq] > 0)
        left = lax.fori_loop(start, jnp.where(end - start > 1 + self.drafts, end - 1, start), take_in, matrix)
        return jnp.stack([times(lax.fori_loop(start, token + 1, take_in, matrix), tokens.q[token]), left[:, :, 0]])


def _multiple(row: Array) -> Array:
    return 1 + row % 7 / 4
