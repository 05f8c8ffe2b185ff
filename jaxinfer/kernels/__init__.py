"""The operations whose best form depends on the hardware, behind one object that the layers hold."""

import importlib
import logging
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float, Int

from jaxinfer.kernels import linear
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    """The back end follows `device`, which comes from the mesh and need not be present. Shapes are one device's."""

    device: Any  # a jax.Device
    dtype: DTypeLike  # of the weights and the cache

    @property
    def platform(self) -> str:
        return str(self.device.platform)

    @property
    def activation_dtype(self) -> DTypeLike:
        """CPUs compute in float32 whatever they store, so rounding activations would cost time and gain nothing."""
        return jnp.float32 if self.platform == "cpu" else self.dtype

    def embed(self, table: Array, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        return linear.rows(table, ids).astype(self.activation_dtype)

    def linear(
        self, x: Float[Array, "tokens in"], weight: Array | Packed, out_dtype: DTypeLike | None = None
    ) -> Float[Array, "tokens out"]:
        if isinstance(weight, Packed) and self._has_tuned_kernels:
            packed = importlib.import_module(f"{__name__}.matmul.{self.platform}")
            return packed.dense(x, weight, out_dtype or x.dtype, self.device)
        return linear.matmul(x, weight, self.platform).astype(out_dtype or x.dtype)

    def attention_backend(self, spec: AttentionSpec) -> ModuleType:
        return self._backend("attention", spec, self.dtype)

    def pool_shape(self, spec: AttentionSpec, pages: int, page_size: int) -> jax.ShapeDtypeStruct:
        return self.attention_backend(spec).pool_shape(spec, pages, page_size, self.dtype)

    def attention(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"] | None,
        pool: Array,
        layout: Layout,
        spec: AttentionSpec,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """Write the keys and values into the pool, then attend to it."""
        return self.attention_backend(spec).attend(q, k, v, pool, layout, spec, sinks, self.device)

    def experts(
        self,
        x: Float[Array, "tokens hidden"],
        chosen: Int[Array, "tokens k"],
        gates: Float[Array, "tokens k"],
        weights: ExpertWeights,
        activation: Activation,
    ) -> Float[Array, "tokens hidden"]:
        """Sum the gated outputs of the chosen experts. A number that is no local expert's costs and adds nothing."""
        return self._backend("experts", weights).experts(x, chosen, gates, weights, activation, self.device)

    @property
    def _has_tuned_kernels(self) -> bool:
        return self.platform == "tpu" or (self.platform == "gpu" and _is_ampere_or_later(self.device))

    def _backend(self, op: str, *shapes: Any) -> ModuleType:
        """The tuned module for `op` if it takes these shapes, or else the XLA one."""
        name = self.platform if self.platform in ("gpu", "tpu") else "xla"
        module = importlib.import_module(f"{__name__}.{op}.{name}")
        reason = module.unsupported(*shapes)
        if name == "gpu" and not _is_ampere_or_later(self.device):
            reason = f"the kernel needs an NVIDIA card from Ampere on, not {self.device.device_kind}"
        if reason is None:
            return module
        _warn_once(f"{op} runs on the slower XLA path: {reason}")
        return importlib.import_module(f"{__name__}.{op}.xla")


def _is_ampere_or_later(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "8.0")).split(".")[0]  # a device that is absent may not say
    return major.isdigit() and int(major) >= 8


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
