"""What a token must cost, and what a device can do. Their ratio bounds an engine's speed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jaxinfer_convert.quantized.packed import Packed

from jaxinfer.engine.config import EngineConfig
from jaxinfer.kernels.loops import CPU_OPTIONS


@dataclass(frozen=True)
class Ceilings:
    """Of one device."""

    bandwidth: float  # bytes read a second
    flops: float


class CeilingSizes(NamedTuple):
    """Large enough that a device reaches its ceilings."""

    stream_bytes: int
    matmul_side: int


CPU_SIZES, ACCELERATOR_SIZES = CeilingSizes(2**29, 1536), CeilingSizes(2**31, 8192)


def token_bytes(engine_config: EngineConfig) -> int:
    """The least that the busiest device must read for one token: its dense weights, and its share of the experts."""
    config, model, mesh = engine_config.model_config, engine_config.model, engine_config.mesh
    shares = {"matrix": 1.0, "other": 1.0, "table": float(config.tied), "experts": 0.0}  # a tied table is the head
    if config.experts:
        groups = model.shards.expert_groups
        shares["experts"] = math.ceil(config.experts.top_k / groups) / (config.experts.count / groups)
    parts = jax.tree.leaves([nnx.state(stage) for stage in (model.embed, model.head, *model.layers)])
    if model.embed.per_layer is not None:  # its table is never a head
        looked_up = set(jax.tree.leaves(model.embed.per_layer.table.get_value()))
        parts = [part for part in parts if part not in looked_up]
    sizes = [math.prod(NamedSharding(mesh, part.spec).shard_shape(part.shape)) * part.dtype.itemsize for part in parts]
    return int(sum(shares[part.role] * size for part, size in zip(parts, sizes, strict=True)))


def token_flops(engine_config: EngineConfig) -> int:
    """The matmuls by weights that one token of a prompt needs, over all devices. Attention's own are left out."""
    experts = engine_config.model_config.experts
    shares = {"matrix": 1.0, "other": 0.0, "experts": experts.top_k / experts.count if experts else 0.0}
    weights = jax.tree.leaves(nnx.state(engine_config.model.layers), is_leaf=lambda leaf: isinstance(leaf, Packed))
    return int(2 * sum(shares[jax.tree.leaves(weight)[0].role] * math.prod(weight.shape) for weight in weights))


def measure_ceilings(device: jax.Device, sizes: CeilingSizes) -> Ceilings:
    """The best of several tries at reading a large array, and at a square matmul in the type that steps compute in."""
    stream_bytes, matmul_side = sizes
    on_cpu = device.platform == "cpu"
    options = CPU_OPTIONS if on_cpu else None
    with jax.default_device(device):
        stream = jnp.ones((stream_bytes // 8192, 2048), jnp.float32)
        # Not ones: a chip runs cooler on those, and so faster.
        square = jax.random.normal(jax.random.key(0), (matmul_side,) * 2, jnp.float32 if on_cpu else jnp.bfloat16)
    read = jax.jit(lambda x: x.sum(axis=1), compiler_options=options)
    multiply = jax.jit(jnp.dot, compiler_options=options)
    return Ceilings(
        stream.nbytes / min(seconds(lambda: read(stream), 5) for _ in range(5)),
        2 * matmul_side**3 / min(seconds(lambda: multiply(square, square), 5) for _ in range(5)),
    )


def seconds(call: Callable[[], Any], repeats: int) -> float:
    """The mean of calls made back to back, as the engine makes them, after two that compile and warm up."""
    jax.block_until_ready([call(), call()])
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats
