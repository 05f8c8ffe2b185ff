"""A probe of paged attention."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.probes.base import Cost, Probe, spread
from jaxinfer.kernels.probes.noise import Seed, noise, split

SCORE_DEVIATION = 2.0  # peaked enough that a missing key shows


class Chunk(NamedTuple):
    cached: int
    new: int


class Places(NamedTuple):
    """Where each token lies. The history holds every token of every sequence, one sequence after another."""

    layout: Layout
    history_slots: Int[Array, " history"]  # the step's own tokens go to page 0, so that the kernel has to write them
    in_history: Int[Array, " tokens"]


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array | None
    sinks: Array | None
    places: Places
    keys: Float[Array, "history kv_heads dim"]  # only the reference reads these two
    values: Float[Array, "history kv_heads value_dim"]


@dataclass(frozen=True)
class AttentionProbe(Probe):
    operation = "attention"
    tokens: int
    spec: AttentionSpec
    chunks: tuple[Chunk, ...]
    table_shape: tuple[int, int]  # sequences, and pages of each
    page_size: int

    @property
    def label(self) -> str:
        window = f", window {self.spec.window}" if self.spec.window else ""
        return f"{self.spec.heads}/{self.spec.kv_heads} heads of {self.spec.head_dim}{window}"

    @property
    def checked_tokens(self) -> np.ndarray:
        return spread(sum(chunk.new for chunk in self.chunks))

    def backend(self, kernels: Kernels) -> str:
        return kernels.choice(self.operation, self.spec).backend

    def cost(self, kernels: Kernels) -> Cost:
        spec, window = self.spec, self.spec.window or np.inf
        keys_read = sum(min(cached, window - 1) + new for cached, new in self.chunks)
        keys_seen = sum(np.minimum(cached + 1 + np.arange(new), window).sum() for cached, new in self.chunks)
        itemsize = jnp.dtype(kernels.cache_dtype).itemsize
        key_size = spec.kv_heads * spec.head_dim * (1 if spec.latent_dim else 2) * itemsize
        return Cost(keys_read * key_size, 2.0 * keys_seen * spec.heads * (spec.head_dim + spec.value_dim))

    def given(self) -> Places:
        seqs, size = self.table_shape[0], self.page_size
        table, unused = np.zeros(self.table_shape, np.int32), 1 + np.random.default_rng(0).permutation(self._pages)
        positions, cache_indices, is_new = [], [], []
        for row, (cached, new) in zip(table, self.chunks, strict=False):
            at, count = np.arange(cached + new), -(-(cached + new) // size)
            row[:count], unused = unused[:count], unused[count:]
            positions.append(at)
            cache_indices.append(row[at // size] * size + at % size)
            is_new.append(at >= cached)
        position, slot, new_token = np.concatenate(positions), np.concatenate(cache_indices), np.concatenate(is_new)

        def padded(values: Any, length: int) -> Any:
            return np.pad(values, (0, length - len(values))).astype(np.int32)

        counts = padded([chunk.new for chunk in self.chunks], seqs)
        layout = Layout(
            positions=padded(position[new_token], self.tokens),
            cache_indices=padded(slot[new_token], self.tokens),
            starts=padded(np.cumsum([0, *counts]), seqs + 1),
            lengths=padded([sum(chunk) for chunk in self.chunks], seqs),
            pages=table,  # type: ignore[arg-type]
            count=padded([len(self.chunks)], 1),
        )
        history_slots = padded(np.where(new_token, 0, slot), len(slot))
        return Places(layout, history_slots, padded(np.flatnonzero(new_token), self.tokens))

    def make(self, kernels: Kernels, seed: Seed, given: Places) -> tuple[Array, Inputs]:
        spec, seeds, dtype = self.spec, split(seed, 4), kernels.activation_dtype
        history = (len(given.history_slots), spec.kv_heads, spec.head_dim)
        keys = noise(seeds[0], history, kernels.cache_dtype)
        values = None if spec.latent_dim else noise(seeds[1], history, kernels.cache_dtype)
        keys, values = lax.optimization_barrier((keys, values))  # or the step's own could skip their rounding
        empty = kernels.pool_shape(spec, self._pages + 1, self.page_size)
        write = kernels.attention_backend(spec).write
        pool = write(keys, values, jnp.zeros(empty.shape, empty.dtype), given.history_slots, spec)

        deviation = SCORE_DEVIATION / (spec.scale * spec.head_dim**0.5)
        q = noise(seeds[2], (self.tokens, spec.heads, spec.head_dim), dtype, deviation)
        k, v = (None if part is None else part[given.in_history].astype(dtype) for part in (keys, values))
        sinks = 4 + noise(seeds[3], (spec.heads,), jnp.float32) if spec.sinks else None
        assert k is not None
        return pool, Inputs(q, k, v, sinks, given, keys, keys[..., : spec.value_dim] if values is None else values)

    def run(self, kernels: Kernels, state: Array, inputs: Inputs) -> tuple[Array, Array]:
        return kernels.attention(inputs.q, inputs.k, inputs.v, state, inputs.places.layout, self.spec, inputs.sinks)

    def reference(self, inputs: Inputs, token: Array) -> Float[Array, "kv_heads group value_dim"]:
        spec, longest = self.spec, max(map(sum, self.chunks))
        behind = jnp.arange(longest)
        position = inputs.places.layout.positions[token]
        seen = behind <= position - spec.first_key(position)
        at = jnp.maximum(inputs.places.in_history[token] - behind, 0)
        keys, values = (part[at][:, :, None].astype(jnp.float32) for part in (inputs.keys, inputs.values))
        q = inputs.q[token].astype(jnp.float32).reshape(spec.kv_heads, -1, spec.head_dim)
        weights = jnp.where(seen[:, None, None], lax.exp((keys * q).sum(axis=-1) * spec.scale), 0)
        total = weights.sum(axis=0)
        if inputs.sinks is not None:
            total += lax.exp(inputs.sinks).reshape(total.shape)
        return (weights[..., None] * values).sum(axis=0) / total[..., None]

    @property
    def _pages(self) -> int:
        return sum(-(-sum(chunk) // self.page_size) for chunk in self.chunks)


def typical_chunks(tokens: int, most_seqs: int, context: int, longest: int) -> tuple[Chunk, ...]:
    """Decode, at ragged lengths whose mean is `context`; or, past `most_seqs`, a prompt beside a little decode."""
    if tokens == 1:
        return (Chunk(min(context, longest) - 1, 1),)
    if tokens <= most_seqs:
        return tuple(Chunk(int(cached), 1) for cached in np.linspace(min(2 * context, longest) - 1, 0, tokens))
    decoding = typical_chunks(2, 2, context, longest) if most_seqs >= 3 else ()
    new = min(tokens - len(decoding), longest)
    return (*decoding, Chunk(min(context // 8 + 1, longest - new), new))
