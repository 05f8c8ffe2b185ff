"""What a step's collectives send, read from the traced program, and the least time that sending it takes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxinfer.plan.targets import Target

KINDS = {
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ragged_all_to_all": "ragged-all-to-all",
}


@dataclass(frozen=True)
class Collective:
    kind: str  # as XLA names it
    size: int  # bytes of one device's operand. A ragged one may send less than it has room for
    group: tuple[int, ...]  # the devices that the first one exchanges with, and itself

    @property
    def sent(self) -> int:
        """Bytes that each device sends, in a ring."""
        return round(self._passes * self._whole * (1 - 1 / len(self.group)))

    def seconds(self, target: Target) -> float:
        """At nominal bandwidth, with no latency. A host's devices share what has to cross the network."""
        islands = len({device // target.linked for device in self.group})
        if self.kind.endswith("all-to-all"):
            crossing = self.size * (1 - 1 / islands)
        else:
            crossing = self._passes * self._whole * (1 - 1 / islands) / (len(self.group) / islands)
        return max(self.sent / target.chip.link, crossing / target.network)

    @property
    def _whole(self) -> int:
        return self.size * len(self.group) if self.kind == "all-gather" else self.size

    @property
    def _passes(self) -> int:
        return 2 if self.kind == "all-reduce" else 1  # a reduce-scatter, and then an all-gather


def collectives_of(jaxpr: Jaxpr, mesh_shape: Mapping[str, int]) -> Iterator[Collective]:
    for equation in jaxpr.eqns:
        if kind := KINDS.get(equation.primitive.name):
            operand = equation.invars[0].aval
            if len(group := _group(equation, mesh_shape)) > 1:
                yield Collective(kind, math.prod(operand.shape) * operand.dtype.itemsize, group)  # type: ignore[attr-defined]
        elif equation.primitive.name != "pallas_call":
            for inner in jaxprs_in_params(equation.params):
                yield from collectives_of(inner, mesh_shape)


def _group(equation: JaxprEqn, mesh_shape: Mapping[str, int]) -> tuple[int, ...]:
    named = equation.params.get("axes") or equation.params["axis_name"]
    axes = (named,) if isinstance(named, str) else named
    devices = np.arange(math.prod(mesh_shape.values())).reshape(*mesh_shape.values())
    return tuple(devices[tuple(slice(None) if axis in axes else 0 for axis in mesh_shape)].ravel().tolist())
