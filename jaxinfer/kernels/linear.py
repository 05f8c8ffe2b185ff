"""Dense matmuls and embedding look-ups. Weights are `[out, in]`.

On a CPU, bfloat16 weights are held as their bits, in uint16: XLA would widen a whole bfloat16 array before slicing it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

CPU_COMPILER_OPTIONS = {
    # Both defaults cut a sum off from what feeds it. Without them, slicing a weight, widening it, multiplying and
    # summing are one loop that runs at the speed of memory.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
CPU_BLOCK = 2 << 20  # weights widened at a time, few enough to stay in the last-level cache


def widen(stored: Array) -> Array:
    """The float32 values of an array as it is stored."""
    if stored.dtype == jnp.uint16:
        return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return stored.astype(jnp.float32)


def rows(table: Float[Array, "vocab hidden"], ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    return widen(table.at[ids].get(mode="clip"))


def matmul(x: Float[Array, "tokens in"], weight: Array, platform: str) -> Float[Array, "tokens out"]:
    if platform == "cpu":
        return _cpu_matmul(x.astype(jnp.float32), weight)
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32)


def times_columns(weight: Float[Array, "out in"], columns: Float[Array, "in tokens"]) -> Float[Array, "out tokens"]:
    """`weight @ columns`. This way round, the CPU's matmul repacks the activations and reads the weight in place."""
    if columns.shape[1] == 1:
        return lax.optimization_barrier((weight * columns[:, 0]).sum(axis=-1))[:, None]
    # The barriers keep XLA from folding the callers' transposes into the product.
    return lax.optimization_barrier(jnp.dot(weight, lax.optimization_barrier(columns), precision="highest"))


def _cpu_matmul(x: Float[Array, "tokens in"], weight: Array) -> Float[Array, "tokens out"]:
    out_size, in_size = weight.shape
    blocks = -(-out_size * in_size // CPU_BLOCK)
    columns = x.T
    if blocks == 1 or len(x) == 1 or weight.dtype == jnp.float32:
        return times_columns(widen(weight), columns).T
    size = -(-out_size // blocks)

    def one_block(index: Array, out: Array) -> Array:
        start = index * size  # slices are clamped, so the last block overlaps the one before
        block = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, size), weight)
        return lax.dynamic_update_slice_in_dim(out, times_columns(widen(block), columns), start, 0)

    return lax.fori_loop(0, blocks, one_block, jnp.zeros((out_size, len(x)), jnp.float32)).T
