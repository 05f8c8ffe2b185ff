"""The device mesh, the names of its axes, and how one is chosen."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxinfer.errors import InvalidOption

DATA, EXPERT, TENSOR = "data", "expert", "tensor"
MODEL = (EXPERT, TENSOR)
"""The axes that one copy of the model spans. Heads, MLP width and vocabulary split over both."""
ONE_DEVICE = AbstractMesh((1, 1, 1), (DATA, *MODEL))
"""For building a model whose weights lie whole, with no device behind it."""
_ONE_RANK = "dp_attention spreads the experts over data ranks, and there is one; set dp to 2 or more"


class MeshOptions(Protocol):
    """The sizes of the axes that the user asked for, as in the engine's options. None leaves one open."""

    @property
    def dp(self) -> int | None: ...
    @property
    def ep(self) -> int | None: ...
    @property
    def tp(self) -> int | None: ...
    @property
    def dp_attention(self) -> bool | None: ...


class Parallelism(NamedTuple):
    """How a model lies on the devices."""

    mesh: Mesh
    dp_attention: bool

    @property
    def width(self) -> int:
        """The devices of one data rank."""
        return self.mesh.size // self.mesh.shape[DATA]

    def as_options(self) -> dict[str, Any]:
        """The options that ask for just this."""
        dp, ep, tp = (self.mesh.shape[axis] for axis in (DATA, EXPERT, TENSOR))
        return {"dp": dp, "ep": ep, "tp": tp, "dp_attention": self.dp_attention or None}


def make_mesh(devices: Sequence[jax.Device], dp: int = 1, ep: int = 1, tp: int = 1) -> Mesh:
    return Mesh(np.array(devices[: dp * ep * tp]).reshape(dp, ep, tp), (DATA, EXPERT, TENSOR))


def candidate_meshes(
    devices: Sequence[jax.Device], options: MeshOptions, experts: int, cache_heads: int
) -> list[Parallelism]:
    """The meshes that `options` allow, from that with the narrowest ranks to that with the widest.

    A data rank should span as many devices as divide the cache's heads, since more would only repeat the cache.
    The other devices hold further ranks. If those cannot each hold the experts, they share them; then ranks widen.
    """
    if options.dp_attention and not experts:
        raise InvalidOption("dp_attention spreads experts, and this model has none; use dp alone")
    count, dp = len(devices), options.dp
    # On several hosts, a device left out could leave its host with nothing to run.
    several_hosts = len({device.process_index for device in devices}) > 1
    if options.ep or options.tp or (dp or 1) > count:
        return [_as_given(devices, options, experts, several_hosts)]
    if several_hosts and dp and count % dp:
        raise InvalidOption(f"dp={dp} does not divide the {count} devices, and several hosts must use them all")

    candidates = []
    for width in [count // dp] if dp else [n for n in range(1, count + 1) if count % n == 0]:
        ranks = dp or count // width
        if not options.dp_attention:
            ep = math.gcd(width, experts or 1)
            candidates.append(Parallelism(make_mesh(devices, ranks, ep, width // ep), dp_attention=False))
        if options.dp_attention is not False and ranks > 1 and experts and experts % ranks == 0:
            ep = math.gcd(width, experts // ranks)
            candidates.append(Parallelism(make_mesh(devices, ranks, ep, width // ep), dp_attention=True))
    if not candidates:
        check_ep(1, experts, ranks=dp or count)
        raise InvalidOption(_ONE_RANK)
    best = max((each.width for each in candidates if cache_heads % each.width == 0), default=0)
    return [each for each in candidates if each.width >= best]


def _as_given(devices: Sequence[jax.Device], options: MeshOptions, experts: int, several_hosts: bool) -> Parallelism:
    count, ep, tp = len(devices), options.ep or 1, options.tp or 1
    check_ep(ep, experts)
    dp = options.dp or (max(1, count // (ep * tp)) if several_hosts or options.dp_attention else 1)
    if dp * ep * tp > count or (several_hosts and dp * ep * tp < count):
        hint = "; JAX_NUM_CPU_DEVICES sets the number of CPU devices" if devices[0].platform == "cpu" else ""
        raise InvalidOption(f"dp={dp} × ep={ep} × tp={tp} is {dp * ep * tp} devices, but there are {count}{hint}")
    if options.dp_attention and dp == 1:
        raise InvalidOption(_ONE_RANK)
    return Parallelism(make_mesh(devices, dp, ep, tp), bool(options.dp_attention))


def check_ep(ep: int, experts: int, ranks: int = 1) -> None:
    """`ranks` share one copy of the experts."""
    if experts % (ranks * ep):
        sizes = [str(size) for size in range(1, experts) if experts % size == 0]
        choices = f"{', '.join(sizes)} or {experts}" if sizes else "1"
        split = f"with dp_attention, dp={ranks} × ep={ep}" if ranks > 1 else f"ep={ep}"
        raise InvalidOption(f"{split} does not divide {experts} experts; use {choices}")


def describe(mesh: Mesh) -> str:
    sizes = f"dp={mesh.shape[DATA]} ep={mesh.shape[EXPERT]} tp={mesh.shape[TENSOR]}"
    return f"{mesh.size} × {mesh.devices.flat[0].device_kind} ({sizes})"
