"""DeepSeek's multi-head latent attention, in the absorbed form.

Every head's key and value is a linear map of one small latent vector. So the key's map is applied to the query
instead, and the value's to the result: the cache holds only the latent and one rotary key, for all heads.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxinfer.kernels.attention.fp8 import CacheScales
from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.layers.batch import Batch
from jaxinfer.layers.cache_scales import cache_scale
from jaxinfer.layers.config import LatentConfig, ModelConfig
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import RmsNorm
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import MODEL

_NORM_EPS = 1e-6  # of the two inner norms, whatever the config says of the others


class LatentAttention(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, latent: LatentConfig) -> None:
        hidden, rank, query_rank = config.hidden_size, latent.rank, latent.query_rank
        heads = Split.even(config.heads, scope.shards.count)
        self.q_down = Linear.replicated(scope / "q_down", hidden, query_rank, config.qkv_bias) if query_rank else None
        self.q_norm = RmsNorm(scope / "q_norm", query_rank, _NORM_EPS) if query_rank else None
        queries = heads.times(latent.plain_dim + config.head_dim)
        self.q = Linear.split_outputs(scope, query_rank or hidden, {"q": queries}, bias=False)
        self.kv_down = Linear.replicated(scope / "kv_down", hidden, rank + config.head_dim, config.qkv_bias)
        self.kv_norm = RmsNorm(scope / "kv_norm", rank, _NORM_EPS)

        # The checkpoint has each head's key map and value map side by side. Parted now, no step has to slice them.
        both = heads.times(latent.plain_dim + latent.value_dim)
        maps = scope.take("kv_up.weight", both.size, rank)
        rows = both.rows.reshape(scope.shards.count, heads.local, -1)
        self.key_up, self.value_up = (
            scope.param(arrange([(maps, Split(both.size, part.reshape(len(part), -1)))], 0), "other", P(MODEL, None))
            for part in (rows[..., : latent.plain_dim], rows[..., latent.plain_dim :])
        )
        self.out = Linear.split_inputs(scope / "out", heads.times(latent.value_dim), hidden, config.out_bias)
        on_every_shard = Split(1, np.zeros((scope.shards.count, 1), int))
        self.k_scale = cache_scale(scope, "k_scale", on_every_shard)
        scope.find("v_scale")  # of no use: the values are part of the keys, and have their scale
        self.spec = AttentionSpec(heads.local, 1, rank + config.head_dim, config.attention_scale, latent_dim=rank)
        self.latent = latent
        self.kernels = scope.kernels

    @property
    def has_cache_scales(self) -> bool:
        return self.k_scale is not None

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Array, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], Array]:
        """This device's term of the output, and the pool with these tokens written to it."""
        latent, heads, rotation = self.latent, self.spec.heads, batch.rotation
        key_up, value_up = (up[...].reshape(heads, -1, latent.rank) for up in (self.key_up, self.value_up))

        q = self.q(x if self.q_down is None or self.q_norm is None else self.q_norm(self.q_down(x)))
        q_plain, q_rotary = jnp.split(q.reshape(len(x), heads, -1), [latent.plain_dim], axis=-1)
        if len(x) == 1 and self.kernels.hardware.platform == "gpu":  # for a lone row, XLA would transpose the maps
            q_plain = jnp.pad(q_plain, [(0, 7), (0, 0), (0, 0)])
        q_latent = jnp.einsum("thp,hpr->thr", q_plain, key_up, precision="highest")[: len(x)]
        q = jnp.concatenate([q_latent, rotation.apply(q_rotary, latent.interleaved)], axis=-1)

        k_latent, k_rotary = jnp.split(self.kv_down(x)[:, None], [latent.rank], axis=-1)
        k = jnp.concatenate([self.kv_norm(k_latent), rotation.apply(k_rotary, latent.interleaved)], axis=-1)

        scale = None if self.k_scale is None else self.k_scale[...]
        out, pool = self.kernels.attention(q, k, None, pool, batch.layout, self.spec, scales=CacheScales(scale, scale))
        values = jnp.einsum("thr,hvr->thv", out, value_up, precision="highest")
        return self.out(values.reshape(len(x), -1)), pool
