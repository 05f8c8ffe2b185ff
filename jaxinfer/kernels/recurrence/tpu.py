"""The recurrence for TPUs. A kernel streams each sequence's matrices through the chip once, and back into their place.

Long chunks are left to XLA, whose loop stays on the device and multiplies all heads at once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.recurrence.chunked import Increment, Keys, Matrices, Values
from jaxinfer.kernels.recurrence.state import Chunks
from jaxinfer.kernels.recurrence.xla import scan

__all__ = ["advance", "scan"]

SUBLANES = 8
BLOCK_BYTES = 2**20  # of matrices, four of which are on the chip at a time


def advance(
    matrices: Matrices, increments: Increment, cues: Keys, chunks: Chunks, hardware: Hardware
) -> tuple[Matrices, Values]:
    _, heads, value_dim, key_dim = matrices.shape
    most = max(1, BLOCK_BYTES // (4 * value_dim * key_dim))
    together = max(size for size in range(1, most + 1) if heads % size == 0)

    def by_head(x: Float[Array, "seqs tokens some_heads dim"]) -> Float[Array, "seqs heads padded dim"]:
        x = jnp.repeat(x.swapaxes(1, 2), heads // x.shape[2], axis=1)
        return jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % SUBLANES), (0, 0)])

    def block(like: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, together, *like.shape[2:]), lambda head, seq, rows: (seq, head, 0, 0))

    # An idle data rank still visits one row, which it must leave as it is.
    live = chunks.counts > 0
    retained = jnp.where(live[:, None], increments.retained, 1)[:, :, None, None] * jnp.ones(key_dim)
    inputs = retained, by_head(increments.keys), by_head(increments.updates), by_head(cues)
    recalled = jax.ShapeDtypeStruct((*inputs[-1].shape[:3], value_dim), jnp.float32)
    in_place = pl.BlockSpec((None, together, value_dim, key_dim), lambda head, seq, rows: (rows[seq], head, 0, 0))
    kernel = pl.pallas_call(
        _kernel,
        [jax.ShapeDtypeStruct(matrices.shape, matrices.dtype), recalled],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads // together, jnp.maximum(live.sum(), 1)),
            in_specs=[in_place, *map(block, inputs)],
            out_specs=[in_place, block(recalled)],
        ),
        input_output_aliases={1: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=hardware.interpret,
        name="recurrence_advance",
    )
    matrices, found = kernel(chunks.rows, matrices, *inputs)
    return matrices, found[:, :, : cues.shape[1]].swapaxes(1, 2)


def _kernel(rows: Any, before: Any, retained: Any, keys: Any, updates: Any, cues: Any, after: Any, found: Any) -> None:
    def dot(a: Array, b: Array, axis: int) -> Array:
        return lax.dot_general(a, b, (((axis,), (axis,)), ((), ())), lax.Precision.HIGHEST, jnp.float32)

    def one_head(head: Array, _: None) -> None:
        share = jnp.broadcast_to(retained[head], before.shape[1:])
        matrix = jnp.where(share > 0, share * before[head], 0) + dot(updates[head], keys[head], axis=0)
        after[head], found[head] = matrix, dot(cues[head], matrix, axis=1)

    lax.fori_loop(0, before.shape[0], one_head, None)
