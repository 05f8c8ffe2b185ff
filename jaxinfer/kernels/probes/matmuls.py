"""Probes of dense matmuls and of experts. A weight is given by its shape and type, or as a `Packed` of those."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.packed import Packed
from jaxtyping import Array, Float

from jaxinfer.kernels import Kernels, linear
from jaxinfer.kernels.experts.weights import Activation, ExpertWeights, activate
from jaxinfer.kernels.probes.base import Cost, Probe, total_bytes
from jaxinfer.kernels.probes.noise import Seed, bits, noise, split
from jaxinfer.kernels.unpacking import dequantize, line_up

Weight = jax.ShapeDtypeStruct | Packed
CODE_DEVIATION = {"int8": 74, "int4": 4.6, "fp8": 100, "fp4": 2.9}  # of the values of random codes


@dataclass(frozen=True)
class MatmulProbe(Probe):
    operation = "matmul"
    tokens: int
    weight: Weight
    out_dtype: DTypeLike | None = None

    @property
    def label(self) -> str:
        return _describe(self.weight)

    def cost(self, kernels: Kernels) -> Cost:
        return Cost(total_bytes(self.weight), 2.0 * self.tokens * math.prod(self.weight.shape))

    def make(self, kernels: Kernels, seed: Seed, given: Any) -> tuple[Any, Any]:
        seeds, inputs = split(seed, 2), self.weight.shape[1]
        x = noise(seeds[0], (self.tokens, inputs), kernels.activation_dtype)
        return (), (x, random_weight(seeds[1], self.weight, inputs))

    def run(self, kernels: Kernels, state: Any, inputs: Any) -> tuple[Array, Any]:
        x, weight = inputs
        return kernels.linear(x, weight, self.out_dtype), state

    def reference(self, inputs: Any, token: Array) -> Array:
        x, weight = inputs
        return _times(weight, x[token])


class ExpertInputs(NamedTuple):
    x: Array
    chosen: Array
    gates: Array
    weights: ExpertWeights


@dataclass(frozen=True)
class ExpertsProbe(Probe):
    operation = "experts"
    tokens: int
    weights: ExpertWeights  # of this device's experts
    activation: Activation
    count: int  # on all devices
    top_k: int

    @property
    def label(self) -> str:
        return f"{self.top_k} of {self.count}, {_describe(self.weights.gate_up)}"

    def cost(self, kernels: Kernels) -> Cost:
        chance = self.top_k / self.count  # that a token takes a given expert
        matrices = self.weights.gate_up, self.weights.down
        size = sum(math.prod(matrix.shape) for matrix in matrices)
        return Cost(total_bytes(matrices) * (1 - (1 - chance) ** self.tokens), 2.0 * self.tokens * chance * size)

    def make(self, kernels: Kernels, seed: Seed, given: Any) -> tuple[Any, ExpertInputs]:
        seeds, shapes = split(seed, 6), self.weights
        hidden, width = shapes.down.shape[1], shapes.gate_up.shape[1] // 2
        biases = (bias and noise(own, bias.shape, bias.dtype) for own, bias in zip(seeds[:2], shapes[2:], strict=True))
        gate_up, down = random_weight(seeds[2], shapes.gate_up, hidden), random_weight(seeds[3], shapes.down, width)
        merit = 2 + noise(seeds[4], (self.tokens, self.count), jnp.float32)
        gates, chosen = lax.top_k(merit.at[0, 0].set(4), self.top_k)  # at least one choice falls to this device
        x = noise(seeds[5], (self.tokens, hidden), kernels.activation_dtype)
        return (), ExpertInputs(x, chosen, gates, ExpertWeights(gate_up, down, *biases))

    def run(self, kernels: Kernels, state: Any, inputs: ExpertInputs) -> tuple[Array, Any]:
        return kernels.experts(*inputs, self.activation, self.count // inputs.weights.down.shape[0]), state

    def reference(self, inputs: ExpertInputs, token: Array) -> Array:
        def output_of(expert: Array) -> Array:
            own = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, expert, keepdims=False), inputs.weights)
            hidden = activate(self.activation, _times(own.gate_up, inputs.x[token], own.gate_up_bias))
            return jnp.where(expert < inputs.weights.down.shape[0], _times(own.down, hidden, own.down_bias), 0)

        return (lax.map(output_of, inputs.chosen[token]) * inputs.gates[token][:, None]).sum(axis=0)


def random_weight(seed: Seed, like: Any, inputs: int, gain: float = 1.0) -> Any:
    """Its outputs are about `gain` times as large as its inputs."""
    deviation = gain * inputs**-0.5
    if not isinstance(like, Packed):
        return random_floats(seed, like, deviation)
    seeds = split(seed, 4)
    codes = bits(seeds[0], like.codes.shape).astype(jnp.int8)
    if like.kind == "fp8":
        codes = jnp.where(codes & 127 == 127, 0, codes)  # which would be NaN
    scale = deviation / CODE_DEVIATION[like.kind]
    scales = random_floats(seeds[1], like.scales, scale / 4, mean=scale)
    zeros = like.zeros and _stored(jnp.round(noise(seeds[2], like.zeros.shape, jnp.float32)), like.zeros.dtype)
    order = None
    if like.order is not None:
        order = (bits(seeds[3], like.order.shape) % (inputs + 1)).astype(jnp.int32) - 1  # -1 is padding
    return replace(like, codes=codes, scales=scales, zeros=zeros, order=order)


def random_floats(seed: Seed, like: jax.ShapeDtypeStruct, deviation: float, mean: float = 0.0) -> Array:
    dtype = jnp.bfloat16 if like.dtype == jnp.uint16 else like.dtype
    return _stored(mean + noise(seed, like.shape, dtype, deviation), like.dtype)


def _stored(values: Array, dtype: DTypeLike) -> Array:
    """A CPU holds bfloat16 as bits."""
    return values.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else values.astype(dtype)


def _times(weight: Array | Packed, x: Float[Array, " in"], bias: Array | None = None) -> Float[Array, " out"]:
    row = x[None].astype(jnp.float32)
    if isinstance(weight, Packed):
        zeros = None if weight.zeros is None else linear.widen(weight.zeros)
        floats = dequantize(replace(weight, scales=linear.widen(weight.scales), zeros=zeros))
        row = line_up(row, weight.order, weight.shape[1])
    else:
        floats = linear.widen(weight)
    return (floats * row).sum(axis=1) + (0 if bias is None else bias)


def _describe(weight: Any) -> str:
    kind = f" in {weight.kind}" if isinstance(weight, Packed) else ""
    return " × ".join(map(str, weight.shape)) + kind
