"""Every operation in plain JAX, for whole sequences of one length and no cache, so that it can be differentiated."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights, activate
from jaxinfer.kernels.recurrence.chunked import Increment, Matrices, Tokens, Values, recall, solve
from jaxinfer.kernels.recurrence.state import Chunks, State

RUN = 64  # tokens that the recurrence solves at once

_einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class PlainKernels(Kernels):
    """The sequences lie back to back, and each is as long as the others."""

    takes_codes: ClassVar[bool] = False

    @property
    def activation_dtype(self) -> DTypeLike:
        return self.dtype

    def embed(self, table: Array, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """An id outside the vocabulary gives NaN, since traced code cannot raise."""
        return table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(self.dtype)

    def linear(self, x: Float[Array, "tokens in"], weight: Any, out_dtype: DTypeLike | None = None) -> Array:
        return _einsum("ti,oi->to", x, weight).astype(out_dtype or x.dtype)

    def attention(
        self,
        q: Array,
        k: Array | None,
        v: Array | None,
        pool: Any,
        layout: Layout,
        spec: AttentionSpec,
        sinks: Array | None = None,
        scales: Any = None,
    ) -> tuple[Array, Any]:
        """The keys and values stand in for the pool, and so reach a later layer that shares them."""
        if k is not None:
            pool = k, k[..., : spec.value_dim] if v is None else v
        by_sequence = (part.reshape(len(layout.lengths), -1, *part.shape[1:]) for part in (q, *pool))
        out = jax.checkpoint(partial(_attend, spec))(*by_sequence, sinks)  # the scores are too large to keep
        return out.reshape(len(q), spec.heads, spec.value_dim).astype(q.dtype), pool

    def recur(self, tokens: Tokens, state: State, chunks: Chunks) -> tuple[Values, State]:
        seqs = len(chunks.lengths)
        length = len(tokens.v) // seqs
        run = min(RUN, length)

        def in_runs(part: Array) -> Array:
            part = part.reshape(seqs, length, *part.shape[1:])
            part = jnp.pad(part, [(0, 0), (0, -length % run)] + [(0, 0)] * (part.ndim - 2))
            return part.reshape(seqs, -1, run, *part.shape[2:]).swapaxes(0, 1)

        _, outputs = lax.scan(jax.checkpoint(_absorb), state.matrix, jax.tree.map(in_runs, tokens))
        outputs = outputs.swapaxes(0, 1).reshape(seqs, -1, *tokens.v.shape[1:])
        return outputs[:, :length].reshape(tokens.v.shape), state

    def experts(
        self, x: Array, chosen: Array, gates: Array, weights: ExpertWeights, activation: Activation, spread: int = 1
    ) -> Array:
        return jax.checkpoint(partial(_experts, activation))(x, chosen, gates, weights)


def _attend(
    spec: AttentionSpec,
    q: Float[Array, "seqs tokens heads dim"],
    k: Float[Array, "seqs tokens kv_heads dim"],
    v: Float[Array, "seqs tokens kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "seqs tokens kv_heads group value_dim"]:
    positions = jnp.arange(q.shape[1])
    q = q.reshape(*k.shape[:3], -1, spec.head_dim)
    scores = spec.scale * _einsum("bihgd,bjhd->bhgij", q, k)
    scores = jnp.where(spec.sees(positions[:, None], positions[None, :]), scores, -jnp.inf)
    total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        total = jnp.logaddexp(total, sinks.reshape(spec.kv_heads, -1, 1, 1))
    return _einsum("bhgij,bjhd->bihgd", jnp.exp(scores - total).astype(v.dtype), v)


def _absorb(matrices: Matrices, run: Tokens) -> tuple[Matrices, Values]:
    outputs, updates = solve(run, jax.vmap(recall)(matrices, run.cues))
    increments = Increment.of(run.k, updates, run.decay, taken=jnp.ones(run.decay.shape[:-1], bool))
    return jax.vmap(Increment.apply)(increments, matrices), outputs


def _experts(
    activation: Activation,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: ExpertWeights,
) -> Float[Array, "tokens hidden"]:
    """Each expert's rows fill tiles of an average expert's load. That drops no token, and at most doubles the work."""
    count, wanted = len(weights.down), chosen.ravel()
    tile = -(-len(wanted) // count)
    tiles = min(len(wanted), len(wanted) // tile + count)

    loads = jnp.bincount(wanted, length=count)
    own_tiles = -(-loads // tile)
    gaps = own_tiles * tile - loads
    sorted_rows = jnp.argsort(jnp.argsort(wanted))
    rows = sorted_rows + (jnp.cumsum(gaps) - gaps)[wanted]
    owners = jnp.repeat(jnp.arange(count), own_tiles, total_repeat_length=tiles)

    def project(inputs: Array, weight: Array, bias: Array | None) -> Array:
        outputs = _einsum("nti,noi->nto", inputs, weight[owners])
        return outputs if bias is None else outputs + bias[owners, None]

    inputs = jnp.zeros((tiles * tile, x.shape[1]), x.dtype).at[rows].set(jnp.repeat(x, chosen.shape[1], axis=0))
    inner = activate(activation, project(inputs.reshape(tiles, tile, -1), weights.gate_up, weights.gate_up_bias))
    outputs = project(inner.astype(x.dtype), weights.down, weights.down_bias).reshape(tiles * tile, -1)
    return (outputs[rows].reshape(*chosen.shape, -1) * gates[..., None]).sum(axis=1).astype(x.dtype)
