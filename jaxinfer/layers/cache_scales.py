"""A layer's scales for the 8-bit cache, from the checkpoint."""

import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.quantized.computed import Constant
from jaxinfer_convert.tensor import FLOATS, PAD, Source

from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split
from jaxinfer.parallel.mesh import MODEL


def cache_scale(scope: Scope, name: str, kv_heads: Split) -> nnx.Param | None:
    """A scale for each KV head, dealt out as the heads are. None if the checkpoint has none, or the cache is not fp8.

    It is looked up whatever the cache, so that it counts as used and a converted folder keeps it.
    """
    stored = scope.find(name)
    if stored is None or not scope.kernels.fp8_cache:
        return None
    scales, heads = _read(stored, kv_heads.size), kv_heads.rows.ravel()
    return scope.float32(Constant(np.where(heads == PAD, 1, scales[heads])), P(MODEL))


def _read(stored: Source, kv_heads: int) -> np.ndarray:
    def error(problem: str) -> CheckpointError:
        return CheckpointError(f"the cache scale {stored.name} {problem}; mend it, or use kv_cache_dtype=auto")

    if stored.dtype.name not in FLOATS:
        raise error(f"has the type {stored.dtype}, which is not one of {', '.join(FLOATS)}")
    scales = stored.read(dtype=np.float32).ravel()
    if len(scales) not in (1, kv_heads):
        raise error(f"has {len(scales)} values, but needs one, or one for each of the {kv_heads} cached heads")
    if not (valid := np.isfinite(scales) & (scales > 0)).all():
        raise error(f"holds {scales[~valid][0]}, but must be positive and finite")
    return np.broadcast_to(scales, kv_heads)
