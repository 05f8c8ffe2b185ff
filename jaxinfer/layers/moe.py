"""A mixture of experts. Every device routes its rank's tokens, and computes only what falls to its own experts."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxinfer_convert.tensor import Tensor
from jaxtyping import Array, Bool, Float

from jaxinfer.kernels.experts.weights import ExpertWeights, projections
from jaxinfer.kernels.routing.spec import Routing
from jaxinfer.layers.config import ExpertsConfig, ModelConfig
from jaxinfer.layers.dispatch import choose_dispatcher
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.mlp import Mlp
from jaxinfer.layers.norm import RmsNorm, unit_rms
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import TENSOR, check_ep


class Router(nnx.Module):
    """In float32 throughout: a rounding error here swaps one expert for another."""

    def __init__(self, scope: Scope, hidden_size: int, config: ExpertsConfig) -> None:
        self.weight = scope.float32(scope.take("weight", config.count, hidden_size))
        self.bias = scope.float32(scope.take("bias", config.count)) if config.bias else None
        self.selection_bias = (
            scope.float32(scope.take("selection_bias", config.count)) if config.selection_bias else None
        )
        self.config = config
        self.kernels = scope.kernels

    def __call__(self, x: Float[Array, "tokens hidden"], live: Bool[Array, " tokens"]) -> Routing:
        logits = _project(x, self.weight)
        if self.bias is not None:
            logits += self.bias[...]
        selection_bias = None if self.selection_bias is None else self.selection_bias[...]
        return self.kernels.route(logits, selection_bias, live, self.config)


class ScaledRouter(Router):
    """It normalises and scales its own input, and has a learnt scale for each expert's gate."""

    def __init__(self, scope: Scope, hidden_size: int, config: ExpertsConfig, eps: float) -> None:
        super().__init__(scope, hidden_size, config)
        self.input_scale = scope.float32(scope.take("input_scale", hidden_size))
        self.gate_scale = scope.float32(scope.take("gate_scale", config.count))
        self.eps = eps

    def __call__(self, x: Float[Array, "tokens hidden"], live: Bool[Array, " tokens"]) -> Routing:
        chosen, gates = super().__call__(unit_rms(x, self.eps) * self.input_scale[...] * x.shape[1] ** -0.5, live)
        return Routing(chosen, gates * self.gate_scale[...][chosen])


class Experts(nnx.Module):
    """The experts are split over `Shards.expert_axes`, and each one's width over `tensor`."""

    def __init__(self, scope: Scope, config: ModelConfig, experts: ExpertsConfig) -> None:
        count, axes, tp = experts.count, scope.shards.expert_axes, scope.shards.tp
        hidden, names = experts.latent_size or config.hidden_size, projections(config.gate)
        check_ep(scope.shards.ep, count, scope.shards.ranks)
        width = Split.even(experts.width, tp)

        def fused(kind: str, *rest: int) -> Tensor:
            return arrange([(scope.take(f"{name}.{kind}", count, width.size, *rest), width) for name in names], 1)

        self.gate_up = scope.param(fused("weight", hidden), "experts", P(axes, TENSOR, None))
        down = arrange([(scope.take("down.weight", count, hidden, width.size), width)], axis=2)
        self.down = scope.param(down, "experts", P(axes, None, TENSOR))
        gate_up_bias = down_bias = None
        if experts.bias:
            gate_up_bias = scope.float32(fused("bias"), P(axes, TENSOR))
            once = arrange([(scope.take("down.bias", count, hidden), Split.to_first(hidden, tp))], axis=1)
            down_bias = scope.float32(once, P(axes, TENSOR))
        self.gate_up_bias, self.down_bias = gate_up_bias, down_bias
        self.local = count // scope.shards.expert_groups
        self.gates_scale_input = experts.gates_scale_input
        self.gate = config.gate
        self.shards = scope.shards
        self.kernels = scope.kernels

    def __call__(self, x: Float[Array, "tokens hidden"], routing: Routing) -> Float[Array, "tokens hidden"]:
        top_k, step_bytes = routing.chosen.shape[1], x.size * x.dtype.itemsize
        dispatch = choose_dispatcher(self.shards, self.kernels.hardware, self.local, top_k, step_bytes)
        return dispatch(self._compute, x, routing)

    def _compute(self, x: Float[Array, "rows hidden"], routing: Routing) -> Float[Array, "rows hidden"]:
        chosen = routing.chosen
        biases = (None if bias is None else bias[...] for bias in (self.gate_up_bias, self.down_bias))
        weights = ExpertWeights(self.gate_up.get_value(), self.down.get_value(), *biases)
        experts = partial(self.kernels.experts, weights=weights, activation=self.gate, spread=self.shards.expert_groups)
        if not self.gates_scale_input:
            return experts(x, chosen, routing.gates)
        # Each of a token's choices has an input of its own, and so goes through as a token of its own.
        inputs = (x[:, None] * routing.gates[:, :, None]).astype(x.dtype).reshape(chosen.size, -1)
        y = experts(inputs, chosen.reshape(-1, 1), jnp.ones((chosen.size, 1)))
        return y.reshape(*chosen.shape, -1).sum(axis=1)


class Moe(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, experts: ExpertsConfig) -> None:
        hidden = config.hidden_size
        self.router = (
            ScaledRouter(scope / "router", hidden, experts, config.norm_eps)
            if experts.side_by_side
            else Router(scope / "router", hidden, experts)
        )
        self.experts = Experts(scope / "experts", config, experts)
        latent = experts.latent_size
        self.to_latent = Linear.replicated(scope / "to_latent", hidden, latent, bias=False) if latent else None
        self.from_latent = Linear.replicated(scope / "from_latent", latent, hidden, bias=False) if latent else None
        self.shared = Mlp(scope / "shared", config, experts.shared_width) if experts.shared_width else None
        self.shared_gate = scope.float32(scope.take("shared_gate.weight", 1, hidden)) if experts.shared_gate else None

    def __call__(self, x: Float[Array, "tokens hidden"], routing: Routing) -> Float[Array, "tokens hidden"]:
        """This device's term of the output. The shared MLP's term joins it, so that one all-reduce serves both."""
        y = self.experts(x if self.to_latent is None else self.to_latent(x), routing)
        if self.from_latent is not None:
            y = self.from_latent(y)
        if self.shared is None:
            return y
        shared = self.shared(x)
        if self.shared_gate is not None:
            shared *= jax.nn.sigmoid(_project(x, self.shared_gate)).astype(shared.dtype)
        return y + shared


class SideBySideMoe(Moe):
    """The experts and the shared MLP are each normalised before and after, so it takes the hidden state as it is."""

    def __init__(self, scope: Scope, config: ModelConfig, experts: ExpertsConfig) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(scope / name, config.hidden_size, config.norm_eps)

        super().__init__(scope, config, experts)
        self.experts_norm, self.experts_output_norm = norm("experts_norm"), norm("experts_output_norm")
        self.shared_norm, self.shared_output_norm = norm("shared_norm"), norm("shared_output_norm")
        self.shards = scope.shards

    def __call__(self, x: Float[Array, "tokens hidden"], routing: Routing) -> Float[Array, "tokens hidden"]:
        """The whole output, since a norm needs a whole sum. One all-reduce still serves both."""
        assert self.shared is not None
        terms = self.experts(self.experts_norm(x), routing), self.shared(self.shared_norm(x))
        routed, shared = self.shards.sum(jnp.stack(terms))
        return self.experts_output_norm(routed) + self.shared_output_norm(shared)


def _project(x: Float[Array, "tokens hidden"], weight: nnx.Param) -> Float[Array, "tokens outputs"]:
    return jnp.einsum("th,oh->to", x.astype(jnp.float32), weight[...], precision="highest")
