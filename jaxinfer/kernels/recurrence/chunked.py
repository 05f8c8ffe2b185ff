"""The recurrence over a run of one sequence's tokens, in matmuls.

For each head, with a matrix S, every token does this:

    S ← exp(decay) S        u = strength (v - S k)        S ← S + u kᵀ        out = S q

That is the gated delta rule. In Mamba-2 the update u is just v. A run needs the incoming S only for what it *recalls*,
S q and S k; the rest is between the run's own tokens. All is float32, which accelerators would round unless told.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Matrix = Float[Array, "heads value_dim key_dim"]
Matrices = Float[Array, "rows heads value_dim key_dim"]
Keys = Float[Array, "*seqs tokens key_heads key_dim"]
Values = Float[Array, "*seqs tokens heads value_dim"]
Gates = Float[Array, "*seqs tokens heads"]

FEW = 2  # tokens, for which products and sums are quicker than a matmul

_einsum = partial(jnp.einsum, precision="highest")
_matmul = partial(jnp.matmul, precision="highest")


class Tokens(NamedTuple):
    q: Keys
    k: Keys
    v: Values
    decay: Gates  # a logarithm
    strength: Gates | None  # None for Mamba-2

    def only(self, kept: Bool[Array, "*seqs tokens"]) -> "Tokens":
        """The others become zeros, which change nothing."""
        return jax.tree.map(partial(zero_unless, kept), self)

    @property
    def cues(self) -> Keys:
        """What the incoming matrix is multiplied by."""
        return self.q if self.strength is None else jnp.concatenate([self.q, self.k], axis=-3)


class Increment(NamedTuple):
    """What a run does to a matrix: S ← retained S + Σ update keyᵀ."""

    retained: Float[Array, "*seqs heads"]
    keys: Keys
    updates: Values

    @classmethod
    def of(cls, keys: Keys, updates: Values, decay: Gates, taken: Bool[Array, "*seqs tokens"]) -> "Increment":
        keys, updates, decay = (zero_unless(taken, part) for part in (keys, updates, decay))
        so_far = _running_sum(decay)
        total = so_far[..., -1:, :]
        return cls(jnp.exp(total[..., 0, :]), keys, updates * jnp.exp(total - so_far)[..., None])

    def apply(self, matrix: Matrix) -> Matrix:
        """For one sequence. Where nothing is retained, the matrix may hold anything."""
        keys, retained = _for_each_head(self.keys, len(matrix), axis=1), self.retained[:, None, None]
        if len(keys) <= FEW:
            added = sum(update[:, :, None] * key[:, None, :] for update, key in zip(self.updates, keys, strict=True))
        else:
            added = _einsum("thv,thk->hvk", self.updates, keys)
        return jnp.where(retained > 0, retained * matrix, 0) + added


def recall(matrix: Matrix, cues: Keys) -> Values:
    """For one sequence."""
    cues = _for_each_head(cues, len(matrix), axis=1)
    if len(cues) <= FEW:
        return jnp.stack([(matrix * cue[:, None, :]).sum(axis=-1) for cue in cues])
    return _einsum("hvk,thk->thv", matrix, cues)


def solve(tokens: Tokens, recalled: Values) -> tuple[Values, Values]:
    """Each token's output and update, given what `recall` makes of the tokens' `cues`."""
    q, k, v, decay, strength = tokens
    size, heads = decay.shape[-2:]
    so_far = _running_sum(decay)
    surviving = jnp.exp(so_far)[..., None]  # of the incoming matrix
    by_head = so_far.swapaxes(-1, -2)
    between = jnp.exp(jnp.where(np.tri(size, dtype=bool), by_head[..., :, None] - by_head[..., None, :], -jnp.inf))

    def overlaps(cues: Keys) -> Float[Array, "*seqs heads tokens tokens"]:
        """How much of each earlier token's update a cue finds."""
        products = (cues * k).sum(axis=-1).swapaxes(-1, -2)[..., None] if size == 1 else _all_products(cues, k)
        return _for_each_head(products, heads, axis=-3) * between

    updates = v
    if strength is not None:
        updates = strength[..., None] * (v - surviving * recalled[..., size:, :, :])
        if size > 1:  # each token also corrects the updates before it
            updates = _mix(triangular_inverse(strength.swapaxes(-1, -2)[..., None] * overlaps(k)), updates)
    return surviving * recalled[..., :size, :, :] + _mix(overlaps(q), updates), updates


def zero_unless(kept: Bool[Array, "*seqs tokens"], x: Array) -> Array:
    return jnp.where(jnp.expand_dims(kept, range(kept.ndim, x.ndim)), x, 0)


def triangular_inverse(
    lower: Float[Array, "*batch size size"], matmul: Callable[[Array, Array], Array] = _matmul
) -> Float[Array, "*batch size size"]:
    """Of the identity plus what `lower` has below its diagonal. Each turn joins inverted diagonal blocks in pairs.

    A power series would take as many matmuls, but its terms grow vast when tokens repeat.
    """
    size = lower.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)[None, :]

    def joining(level: int) -> Array:
        """Blocks of 2**level."""
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    inverse = (row == column) - joining(0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= matmul(matmul(inverse, joining(level)), inverse)
    return inverse


def _all_products(a: Keys, b: Keys) -> Float[Array, "*seqs key_heads tokens tokens"]:
    return _einsum("...igk,...jgk->...gij", a, b)


def _mix(weights: Float[Array, "*seqs heads tokens tokens"], values: Values) -> Values:
    if weights.shape[-1] == 1:
        return weights.swapaxes(-2, -3) * values
    return _einsum("...hij,...jhv->...ihv", weights, values)


def _running_sum(decay: Gates) -> Gates:
    return jnp.cumsum(decay, axis=-2) if decay.shape[-2] > 1 else decay


def _for_each_head(x: Array, heads: int, axis: int) -> Array:
    return jnp.repeat(x, heads // x.shape[axis], axis=axis)
