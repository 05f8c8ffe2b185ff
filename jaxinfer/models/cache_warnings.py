"""What a user who asks for an fp8 cache should be told about this model."""

from dataclasses import replace

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.attention.fp8 import LARGEST
from jaxinfer.kernels.attention.layout import AttentionSpec
from jaxinfer.models.decoder import Decoder


def cache_warnings(model: Decoder, kernels: Kernels) -> list[str]:
    if not kernels.fp8_cache:
        return []
    warnings, layers = [], model.attention_layers
    if unscaled := sum(not layer.attention.has_cache_scales for layer in layers if layer.attention):
        warnings.append(
            f"The checkpoint lacks fp8 cache scales for {unscaled} of its {len(layers)} layers. "
            f"These use 1, so keys and values beyond ±{LARGEST:.0f} are clipped."
        )
    specs, floats = {layer.attention_spec for layer in layers}, replace(kernels, fp8_cache=False)
    if any(_token_bytes(kernels, spec) >= _token_bytes(floats, spec) for spec in specs):
        warnings.append(
            "The fp8 cache saves no memory here, since the TPU kernel pads a device's lone KV head to a pair; "
            "use a smaller tp, kernels=xla, or kv_cache_dtype=auto."
        )
    return warnings


def _token_bytes(kernels: Kernels, spec: AttentionSpec) -> int:
    pool = kernels.pool_shape(spec, 1, 1)
    return pool.size * pool.dtype.itemsize
