"""A mixture of experts. Every device routes every token, and computes only what falls to its own experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxinfer_convert.tensor import Tensor
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.experts.weights import ExpertWeights
from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.layers.mlp import Mlp
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import EXPERT, TENSOR, check_ep


class Routing(NamedTuple):
    chosen: Int[Array, "tokens k"]
    gates: Float[Array, "tokens k"]


class Router(nnx.Module):
    """In float32 throughout: a rounding error here swaps one expert for another."""

    def __init__(self, scope: Scope, hidden_size: int, config: ExpertsConfig) -> None:
        self.weight = scope.float32(scope.take("weight", config.count, hidden_size))
        self.bias = scope.float32(scope.take("bias", config.count)) if config.bias else None
        self.selection_bias = (
            scope.float32(scope.take("selection_bias", config.count)) if config.selection_bias else None
        )
        self.config = config

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Routing:
        config = self.config
        logits = _project(x, self.weight)
        if self.bias is not None:
            logits += self.bias[...]
        scores = jax.nn.sigmoid(logits) if config.scoring == "sigmoid" else jax.nn.softmax(logits)
        merit = scores if self.selection_bias is None else scores + self.selection_bias[...]
        if config.top_groups < config.groups:
            merit = self._keep_best_groups(merit)
        gates, chosen = lax.top_k(merit, config.top_k)
        if self.selection_bias is not None:
            gates = jnp.take_along_axis(scores, chosen, axis=-1)
        if config.renormalise:
            gates /= gates.sum(axis=-1, keepdims=True) + config.renormalise_eps
        return Routing(chosen, gates * config.scale)

    def _keep_best_groups(self, merit: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        config = self.config
        groups = merit.reshape(len(merit), config.groups, -1)
        _, best = lax.top_k(lax.top_k(groups, config.group_top_k)[0].sum(axis=-1), config.top_groups)
        eligible = (best[:, :, None] == jnp.arange(config.groups)).any(axis=1)
        return jnp.where(eligible[:, :, None], groups, -jnp.inf).reshape(merit.shape)


class Experts(nnx.Module):
    """The experts are split over the `expert` axis, and each one's width over `tensor`."""

    def __init__(self, scope: Scope, config: ModelConfig, experts: ExpertsConfig) -> None:
        count, hidden, ep, tp = experts.count, config.hidden_size, scope.shards.ep, scope.shards.tp
        check_ep(ep, count)
        width = Split.even(experts.width, tp)

        def fused(kind: str, *rest: int) -> Tensor:
            return arrange(
                [(scope.take(f"{name}.{kind}", count, width.size, *rest), width) for name in ("gate", "up")], 1
            )

        self.gate_up = scope.param(fused("weight", hidden), "experts", P(EXPERT, TENSOR, None))
        down = arrange([(scope.take("down.weight", count, hidden, width.size), width)], axis=2)
        self.down = scope.param(down, "experts", P(EXPERT, None, TENSOR))
        gate_up_bias = down_bias = None
        if experts.bias:
            gate_up_bias = scope.float32(fused("bias"), P(EXPERT, TENSOR))
            once = arrange([(scope.take("down.bias", count, hidden), Split.to_first(hidden, tp))], axis=1)
            down_bias = scope.float32(once, P(EXPERT, TENSOR))
        self.gate_up_bias, self.down_bias = gate_up_bias, down_bias
        self.local = count // ep
        self.gate = config.gate
        self.shards = scope.shards
        self.kernels = scope.kernels

    def __call__(
        self, x: Float[Array, "tokens hidden"], routing: Routing, live: Bool[Array, " tokens"]
    ) -> Float[Array, "tokens hidden"]:
        chosen = routing.chosen
        if self.shards.ep > 1:
            chosen -= lax.axis_index(EXPERT) * self.local
        chosen = jnp.where(live[:, None], chosen, -1)  # the kernel skips numbers that are not of a local expert
        biases = (None if bias is None else bias[...] for bias in (self.gate_up_bias, self.down_bias))
        weights = ExpertWeights(self.gate_up.get_value(), self.down.get_value(), *biases)
        return self.kernels.experts(x, chosen, routing.gates, weights, self.gate)


class Moe(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, experts: ExpertsConfig) -> None:
        hidden = config.hidden_size
        self.router = Router(scope / "router", hidden, experts)
        self.experts = Experts(scope / "experts", config, experts)
        self.shared = Mlp(scope / "shared", config, experts.shared_width) if experts.shared_width else None
        self.shared_gate = scope.float32(scope.take("shared_gate.weight", 1, hidden)) if experts.shared_gate else None

    def __call__(self, x: Float[Array, "tokens hidden"], live: Bool[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """This device's term of the output. The shared MLP's term joins it, so that one all-reduce serves both."""
        y = self.experts(x, self.router(x), live)
        if self.shared is None:
            return y
        shared = self.shared(x)
        if self.shared_gate is not None:
            shared *= jax.nn.sigmoid(_project(x, self.shared_gate)).astype(shared.dtype)
        return y + shared


def _project(x: Float[Array, "tokens hidden"], weight: nnx.Param) -> Float[Array, "tokens outputs"]:
    return jnp.einsum("th,oh->to", x.astype(jnp.float32), weight[...], precision="highest")
