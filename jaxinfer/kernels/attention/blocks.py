"""Two ways for the XLA back end to multiply by a block of cached pages: first by its keys, then by its values."""

from dataclasses import dataclass
from functools import partial, reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.kernels.linear import widen
from jaxinfer.kernels.loops import sums_in_one_loop

PAGE_SIZE = 16

Queries = Float[Array, "kv_heads group rows dim"]
Scores = Float[Array, "kv_heads group rows block"]


@dataclass(frozen=True)
class _Block:
    pool: Array
    pages: Int[Array, " pages"]
    written: Bool[Array, " block"]  # the other entries may be NaN, which a weight of 0 would not remove
    spec: AttentionSpec

    @property
    def values_start(self) -> int:
        return 0 if self.spec.latent_dim else self.spec.head_dim


class Gathered(_Block):
    """Copies the pages together, for a matmul."""

    def scores(self, q: Queries) -> Scores:
        return jnp.einsum("hgrd,chd->hgrc", q, self._read(0, self.spec.head_dim), precision="highest")

    def weigh(self, weights: Scores) -> Queries:
        values = jnp.where(self.written[:, None, None], self._read(self.values_start, self.spec.value_dim), 0)
        return jnp.einsum("hgrc,chd->hgrd", weights, values, precision="highest")

    def _read(self, start: int, size: int) -> Float[Array, "block kv_heads size"]:
        entries = self.pool.at[self.pages].get(mode="promise_in_bounds")
        return widen(entries.reshape(len(self.written), self.spec.kv_heads, -1)[..., start : start + size])


class InPlace(_Block):
    """Reads all the pages side by side, where they lie. A CPU takes longer to copy them than to serve one row."""

    @staticmethod
    def suits(rows: int, pool: Array, spec: AttentionSpec) -> bool:
        """The loops over pages and over a page's entries are unrolled, and each query head reads the pages again."""
        return rows == 1 and pool.shape[1] == PAGE_SIZE and spec.heads <= 8 * spec.kv_heads

    def scores(self, q: Queries) -> Scores:
        q = lax.optimization_barrier(q[:, :, 0])
        by_page = sums_in_one_loop([keys * q for keys in self._read(0, self.spec.head_dim)])
        return jnp.concatenate(by_page).transpose(1, 2, 0)[:, :, None]

    def weigh(self, weights: Scores) -> Queries:
        weights = weights[:, :, 0].transpose(2, 0, 1).reshape(len(self.pages), PAGE_SIZE, *weights.shape[:2], 1)
        weights, written = lax.optimization_barrier((weights, self.written.reshape(-1, PAGE_SIZE, 1, 1, 1)))
        pages = zip(self._read(self.values_start, self.spec.value_dim), written, weights, strict=True)
        # Additions of whole arrays, since XLA vectorises a `sum` only along the last axis.
        by_entry = reduce(jnp.add, [jnp.where(kept, values, 0) * weight for values, kept, weight in pages])
        return reduce(jnp.add, lax.optimization_barrier(by_entry))[:, :, None]

    def _read(self, start: int, size: int) -> list[Float[Array, "page_size kv_heads 1 size"]]:
        page_at = partial(lax.dynamic_index_in_dim, self.pool, allow_negative_indices=False)
        pages = map(page_at, lax.optimization_barrier(self.pages))
        return [widen(page.reshape(PAGE_SIZE, self.spec.kv_heads, 1, -1)[..., start : start + size]) for page in pages]
