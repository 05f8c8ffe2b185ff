"""A probe of routing, which stands or falls with the experts."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.probes.base import Cost, Probe
from jaxinfer.kernels.probes.noise import Seed, noise, split
from jaxinfer.kernels.routing.spec import Routing, RoutingSpec


@dataclass(frozen=True)
class RoutingProbe(Probe):
    operation = "experts"
    tokens: int
    spec: RoutingSpec
    count: int
    selection_bias: bool

    @property
    def label(self) -> str:
        return f"routing to {self.spec.top_k} of {self.count}"

    def cost(self, kernels: Kernels) -> Cost:
        return Cost(4 * self.tokens * self.count, 0)

    def make(self, kernels: Kernels, seed: Seed, given: Any) -> tuple[Any, Any]:
        seeds = split(seed, 2)
        bias = noise(seeds[0], (self.count,), jnp.float32, 0.1) if self.selection_bias else None
        return (), (noise(seeds[1], (self.tokens, self.count), jnp.float32), bias, jnp.ones(self.tokens, bool))

    def run(self, kernels: Kernels, state: Any, inputs: Any) -> tuple[Routing, Any]:
        logits, bias, live = inputs
        return kernels.route(logits, bias, live, self.spec), state

    def comparable(self, out: Routing) -> Float[Array, "tokens experts"]:
        """Every expert's gate."""
        return (jax.nn.one_hot(out.chosen, self.count) * out.gates[..., None]).sum(axis=1)

    def reference(self, inputs: Any, token: Array) -> Float[Array, " experts"]:
        (logits, bias, _), spec = inputs, self.spec
        scores = (jax.nn.sigmoid if spec.scoring == "sigmoid" else jax.nn.softmax)(logits[token])
        groups = (scores if bias is None else scores + bias).reshape(spec.groups, -1)
        group_merit = jnp.where(_among_best(groups, spec.group_top_k), groups, 0).sum(axis=1)
        merit = jnp.where(_among_best(group_merit, spec.top_groups)[:, None], groups, -jnp.inf).ravel()
        gates = jnp.where(_among_best(merit, spec.top_k), scores, 0)
        return spec.scale * (gates / (gates.sum() + spec.renormalise_eps) if spec.renormalise else gates)


def _among_best(values: Float[Array, "*rows size"], count: int) -> Bool[Array, "*rows size"]:
    return (values[..., None, :] > values[..., :, None]).sum(axis=-1) < count
