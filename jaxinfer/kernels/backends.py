"""What each operation's back ends implement, and the table of them. A back end is a module."""

from dataclasses import dataclass
from typing import Protocol

import jax
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.attention import gpu as gpu_attention
from jaxinfer.kernels.attention import tpu as tpu_attention
from jaxinfer.kernels.attention import xla as xla_attention
from jaxinfer.kernels.attention.layout import AttentionSpec, Layout
from jaxinfer.kernels.experts import gpu as gpu_experts
from jaxinfer.kernels.experts import tpu as tpu_experts
from jaxinfer.kernels.experts import xla as xla_experts
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.matmul import gpu as gpu_matmul
from jaxinfer.kernels.matmul import tpu as tpu_matmul
from jaxinfer.kernels.matmul import xla as xla_matmul
from jaxinfer.kernels.recurrence import gpu as gpu_recurrence
from jaxinfer.kernels.recurrence import tpu as tpu_recurrence
from jaxinfer.kernels.recurrence import xla as xla_recurrence
from jaxinfer.kernels.recurrence.step import RecurrenceBackend
from jaxinfer.kernels.routing import gpu as gpu_routing
from jaxinfer.kernels.routing import xla as xla_routing
from jaxinfer.kernels.routing.spec import Routing, RoutingSpec


class AttentionBackend(Protocol):
    def unsupported(self, spec: AttentionSpec, dtype: DTypeLike) -> str | None:
        """Why it cannot serve this layer, whose queries are in `dtype`."""

    def page_size(self, max_num_seqs: int, max_model_len: int) -> int:
        """The size that it prefers."""

    def pool_shape(self, spec: AttentionSpec, pages: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """One layer's cache, in the back end's own layout. `dtype` is the cache's, and may be `fp8.FP8`."""

    def write(
        self, k: Array, v: Array | None, pool: Array, cache_indices: Int[Array, " tokens"], spec: AttentionSpec
    ) -> Array:
        """The pool, with each token's key and value in its slot."""

    def read(self, pool: Array, pages: Int[Array, " pages"], spec: AttentionSpec) -> tuple[Array, Array]:
        """The keys and the values in these pages, each float32 [pages, page_size, kv_heads, dim]. No `pool_heads`."""

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"] | None,
        v: Float[Array, "tokens kv_heads dim"] | None,
        pool: Array,
        layout: Layout,
        spec: AttentionSpec,
        sinks: Float[Array, " heads"] | None,
        hardware: Hardware,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """`write`, unless there is no `k`, and then attend to the pool."""


class ExpertsBackend(Protocol):
    def experts(
        self,
        x: Float[Array, "tokens hidden"],
        chosen: Int[Array, "tokens k"],
        gates: Float[Array, "tokens k"],
        weights: ExpertWeights,
        activation: Activation,
        hardware: Hardware,
        spread: int = 1,
    ) -> Float[Array, "tokens hidden"]:
        """Sum the gated outputs of the chosen experts. A number that is no local expert's costs and adds nothing.

        The choices fall on `spread` times as many experts as are here, so each can expect that many fewer rows.
        """


class RoutingBackend(Protocol):
    def route(
        self,
        logits: Float[Array, "tokens experts"],
        selection_bias: Float[Array, " experts"] | None,
        live: Bool[Array, " tokens"],
        spec: RoutingSpec,
        hardware: Hardware,
    ) -> Routing:
        """Choose each live token's experts. The bias affects which are chosen, but not their gates."""


class MatmulBackend(Protocol):
    def dense(
        self,
        x: Float[Array, "tokens in"],
        weight: Float[Array, "out in"] | Packed,
        dtype: DTypeLike,
        hardware: Hardware,
    ) -> Float[Array, "tokens out"]:
        """`x @ weight.T`, summed in float32 and given in `dtype`."""


@dataclass(frozen=True)
class Backend:
    attention: AttentionBackend
    experts: ExpertsBackend
    matmul: MatmulBackend
    routing: RoutingBackend  # chosen, and rejected, together with the experts
    recurrence: RecurrenceBackend


OPERATIONS = ("attention", "experts", "matmul", "recurrence")
BACKENDS = {
    "xla": Backend(xla_attention, xla_experts, xla_matmul, xla_routing, xla_recurrence),
    "gpu": Backend(gpu_attention, gpu_experts, gpu_matmul, gpu_routing, gpu_recurrence),
    "tpu": Backend(tpu_attention, tpu_experts, tpu_matmul, xla_routing, tpu_recurrence),
}
