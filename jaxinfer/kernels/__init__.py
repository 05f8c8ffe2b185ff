"""The operations whose best form depends on the hardware, behind one object that the layers hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import linear
from jaxinfer.kernels.attention import fp8
from jaxinfer.kernels.attention.images import attend_within_images
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.backends import BACKENDS, OPERATIONS, AttentionBackend
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.recurrence import step as recurrence
from jaxinfer.kernels.recurrence.chunked import Tokens, Values
from jaxinfer.kernels.recurrence.state import Chunks, State
from jaxinfer.kernels.routing.spec import Routing, RoutingSpec
from jaxinfer.kernels.tiles import Entries, TileTable


class Choice(NamedTuple):
    """The back end that serves an operation."""

    backend: str
    reason: str | None = None  # why it fell back to XLA


@dataclass(frozen=True)
class Kernels:
    """Shapes are one device's."""

    hardware: Hardware
    dtype: DTypeLike  # of the weights, and of the cache unless that is fp8
    name: str = "xla"  # of the back end
    rejected: Mapping[str, str] = field(default_factory=dict, hash=False)  # operations left to XLA, and why
    fp8_cache: bool = False
    takes_codes: ClassVar[bool] = True  # otherwise quantised weights are read as floats

    @classmethod
    def select(cls, wanted: str, device: Any, dtype: DTypeLike) -> "Kernels":
        """For the `kernels` option, on a `jax.Device` that need not be present."""
        if wanted in ("gpu", "tpu") and device.platform == "cpu":
            return cls(Hardware.interpreted(wanted), dtype, wanted)
        hardware = Hardware.of(device)
        if wanted == "xla" or (wanted == "auto" and hardware.platform not in BACKENDS):
            return cls(hardware, dtype)
        if wanted == "auto":
            rejected = dict.fromkeys(OPERATIONS, hardware.unsupported) if hardware.unsupported else {}
            return cls(hardware, dtype, hardware.platform, rejected)
        if wanted != hardware.platform or hardware.unsupported:
            reason = hardware.unsupported or f"the devices are {hardware.chip}"
            raise InvalidOption(f"kernels={wanted!r} cannot run here: {reason}; use auto or xla")
        return cls(hardware, dtype, wanted)

    def rejecting(self, reasons: Mapping[str, str]) -> "Kernels":
        return replace(self, rejected={**self.rejected, **reasons})

    def with_cache(self, kv_cache_dtype: str) -> "Kernels":
        """For the option of that name."""
        return replace(self, fp8_cache=kv_cache_dtype == "fp8")

    def with_tiles(self, entries: Entries) -> "Kernels":
        return replace(self, hardware=replace(self.hardware, tiles=TileTable(entries)))

    @property
    def native_cpu(self) -> bool:
        """A CPU runs forms and layouts of its own, unless it stands in for an accelerator."""
        return self.hardware.platform == "cpu"

    @property
    def activation_dtype(self) -> DTypeLike:
        """Apart from large matmuls on some of them, CPUs compute in float32 whatever they store."""
        return jnp.float32 if self.native_cpu else self.dtype

    @property
    def cache_dtype(self) -> DTypeLike:
        return fp8.FP8 if self.fp8_cache else self.dtype

    def choice(self, operation: str, spec: AttentionSpec | None = None) -> Choice:
        """Attention is chosen for each `spec`."""
        reason = self.rejected.get(operation)
        if spec and not reason:
            reason = BACKENDS[self.name].attention.unsupported(spec.as_pooled, self.dtype)
        return Choice("xla", reason) if reason else Choice(self.name)

    def embed(self, table: Array, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        return linear.rows(table, ids).astype(self.activation_dtype)

    def linear(
        self, x: Float[Array, "tokens in"], weight: Array | Packed, out_dtype: DTypeLike | None = None
    ) -> Float[Array, "tokens out"]:
        backend = BACKENDS[self.choice("matmul").backend].matmul
        return backend.dense(x, weight, out_dtype or x.dtype, self.hardware)

    def attention_backend(self, spec: AttentionSpec) -> AttentionBackend:
        return BACKENDS[self.choice("attention", spec).backend].attention

    def pool_shape(self, spec: AttentionSpec, pages: int, page_size: int) -> jax.ShapeDtypeStruct:
        return self.attention_backend(spec).pool_shape(spec.as_pooled, pages, page_size, self.cache_dtype)

    def attention(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"] | None,
        v: Float[Array, "tokens kv_heads dim"] | None,
        pool: Array,
        layout: Layout,
        spec: AttentionSpec,
        sinks: Float[Array, " heads"] | None = None,
        scales: fp8.CacheScales = fp8.UNSCALED,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """Write `k` and `v`, if given, to the pool, and attend to it. `scales` are those of an fp8 cache."""
        backend = self.attention_backend(spec)

        def attend(q: Array, k: Array | None, v: Array | None) -> tuple[Array, Array]:
            out, written = backend.attend(q, k, v, pool, layout, spec, sinks, self.hardware)
            if layout.image_ends is not None:
                out = attend_within_images(out, q, written, layout, spec, sinks, backend.read)
            return out, written

        if not self.fp8_cache:
            return attend(q, k, v)
        # A checkpoint with scales was prepared for rounding to the nearest code, and a latent is a value as well.
        to_nearest = scales.keys is not None or spec.latent_dim
        if k is not None:
            k = fp8.quantize(k, scales.keys) if to_nearest else fp8.quantize_for_queries(k, q)
        v = None if v is None else fp8.quantize(v, scales.values)
        out, written = attend(fp8.rescale(q, scales.keys), k, v)
        return fp8.rescale(out, scales.values), written

    def recur(self, tokens: Tokens, state: State, chunks: Chunks) -> tuple[Values, State]:
        backend = BACKENDS[self.choice("recurrence").backend].recurrence
        return recurrence.recur(backend, tokens, state, chunks, self.hardware)

    def route(
        self,
        logits: Float[Array, "tokens experts"],
        selection_bias: Float[Array, " experts"] | None,
        live: Bool[Array, " tokens"],
        spec: RoutingSpec,
    ) -> Routing:
        backend = BACKENDS[self.choice("experts").backend].routing
        return backend.route(logits, selection_bias, live, spec, self.hardware)

    def experts(
        self,
        x: Float[Array, "tokens hidden"],
        chosen: Int[Array, "tokens k"],
        gates: Float[Array, "tokens k"],
        weights: ExpertWeights,
        activation: Activation,
        spread: int = 1,
    ) -> Float[Array, "tokens hidden"]:
        backend = BACKENDS[self.choice("experts").backend].experts
        return backend.experts(x, chosen, gates, weights, activation, self.hardware, spread)
