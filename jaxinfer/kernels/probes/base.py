"""What a probe is, and how one is compiled and checked on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import SingleDeviceSharding
from jaxtyping import Array, Int

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.loops import CPU_MATMUL_OPTIONS, INTERPRETER_OPTIONS
from jaxinfer.kernels.probes.noise import Seed

CHECKED_TOKENS = 16
TOLERANCE = {"bfloat16": 2e-2, "float32": 2e-4}  # a few roundings to bfloat16; less than one to TF32


class Cost(NamedTuple):
    """The least that any kernel must do."""

    bytes: float
    flops: float


class Probe(ABC):
    operation: ClassVar[str]
    tokens: int

    @property
    @abstractmethod
    def label(self) -> str:
        """The shape in words, without the tokens."""

    @abstractmethod
    def cost(self, kernels: Kernels) -> Cost: ...

    @abstractmethod
    def make(self, kernels: Kernels, seed: Seed, given: Any) -> tuple[Any, Any]:
        """The state, which `run` updates in place, and the inputs."""

    @abstractmethod
    def run(self, kernels: Kernels, state: Any, inputs: Any) -> tuple[Any, Any]:
        """The output, whose arrays have a row a token, and the new state."""

    @abstractmethod
    def reference(self, inputs: Any, token: Int[Array, ""]) -> Array:
        """One token's output. It uses products and sums alone, which no device rounds below float32."""

    def comparable(self, out: Any) -> Array:
        """The output in the form that `reference` gives."""
        return out

    def backend(self, kernels: Kernels) -> str:
        return kernels.choice(self.operation).backend

    def given(self) -> Any:
        """Arrays for `make` that are easier to work out on the host."""
        return ()

    @property
    def checked_tokens(self) -> np.ndarray:
        return spread(self.tokens)


@dataclass(frozen=True)
class Trial:
    """A probe of one choice of kernels on one device."""

    probe: Probe
    kernels: Kernels
    device: jax.Device

    def prepare(self) -> tuple[Any, Any, Array]:
        """The state, the inputs, and the expected outputs of the checked tokens."""
        return self._prepare(*jax.device_put(self._seed_and_given, self.device))

    def programs(self) -> list[tuple[Any, tuple[Any, ...]]]:
        """What `error` compiles: each function, and abstract arguments for it."""
        return [(self._prepare, self._abstract(self._seed_and_given)), (self._run, self.abstract_arguments)]

    def error(self) -> float:
        """The largest distance of a token's output from the reference, as a share of that output's length."""
        state, inputs, expected = self.prepare()
        out, _ = self._run(state, inputs)
        wanted = np.asarray(expected, np.float64).reshape(len(expected), -1)
        got = np.asarray(out, np.float64).reshape(wanted.shape)
        lengths = np.linalg.norm(wanted, axis=1)
        shares = np.linalg.norm(got - wanted, axis=1) / np.maximum(lengths, lengths.max() / 20)  # some are zero
        return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max())

    @property
    def tolerance(self) -> float:
        return TOLERANCE[jnp.dtype(self.kernels.dtype).name]

    @property
    def has_kernel(self) -> bool:
        """A tuned back end leaves some shapes to XLA."""
        return "pallas_call" in str(self._run.trace(*self.abstract_arguments).jaxpr)

    @cached_property
    def abstract_arguments(self) -> tuple[Any, Any]:
        state, inputs, _ = jax.eval_shape(self._prepare, *self._abstract(self._seed_and_given))
        return self._abstract((state, inputs))

    def jit(self, function: Callable[..., Any]) -> Any:
        """As the engine compiles a layer. The first argument is donated."""
        on_cpu = CPU_MATMUL_OPTIONS if self.kernels.native_cpu else INTERPRETER_OPTIONS
        return jax.jit(
            function, donate_argnums=0, compiler_options=on_cpu if self.kernels.hardware.runs_on_cpu else None
        )

    @cached_property
    def _seed_and_given(self) -> tuple[Any, Any]:
        """The seed is an argument, or XLA would try to fold whole weights into constants."""
        return np.uint32(0), self.probe.given()

    @cached_property
    def _prepare(self) -> Any:
        def prepare(seed: Seed, given: Any) -> tuple[Any, Any, Array]:
            made = self.probe.make(self.kernels, seed, given)
            state, inputs = lax.optimization_barrier(made)  # or the reference could skip their rounding
            return state, inputs, lax.map(partial(self.probe.reference, inputs), self.probe.checked_tokens)

        return jax.jit(prepare)

    @cached_property
    def _run(self) -> Any:
        def run(state: Any, inputs: Any) -> tuple[Array, Any]:
            out, state = self.probe.run(self.kernels, state, inputs)
            checked = jax.tree.map(lambda rows: rows[self.probe.checked_tokens], out)
            return self.probe.comparable(checked), state

        return self.jit(run)

    def _abstract(self, tree: Any) -> Any:
        sharding = SingleDeviceSharding(self.device)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def total_bytes(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def spread(tokens: int) -> np.ndarray:
    """A few of the tokens, the first and the last among them."""
    return np.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS)).astype(np.int32)
