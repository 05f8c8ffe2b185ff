"""The device mesh, the names of its axes, and how one is chosen."""

import math
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.errors import InvalidOption

DATA, EXPERT, TENSOR = "data", "expert", "tensor"
MODEL = (EXPERT, TENSOR)
"""The axes that one copy of the model spans. Heads, MLP width and vocabulary split over both."""


class MeshOptions(Protocol):
    """The sizes of the axes that the user asked for, as in the engine's options. None leaves one open."""

    @property
    def dp(self) -> int | None: ...
    @property
    def ep(self) -> int | None: ...
    @property
    def tp(self) -> int | None: ...


def make_mesh(devices: Sequence[jax.Device], dp: int = 1, ep: int = 1, tp: int = 1) -> Mesh:
    return Mesh(np.array(devices[: dp * ep * tp]).reshape(dp, ep, tp), (DATA, EXPERT, TENSOR))


def candidate_meshes(devices: Sequence[jax.Device], options: MeshOptions, experts: int, kv_heads: int) -> list[Mesh]:
    """The meshes that `options` allow, best first.

    A copy of the model should span as many devices as divide its KV heads, since more would only repeat the cache.
    The other devices hold further copies. Wider copies come next, for models that need the memory.
    """
    count, dp = len(devices), options.dp
    # On several hosts, a device left out could leave its host with nothing to run.
    several_hosts = len({device.process_index for device in devices}) > 1
    if options.ep or options.tp or (dp or 1) > count:
        ep, tp = options.ep or 1, options.tp or 1
        check_ep(ep, experts)
        dp = dp or (max(1, count // (ep * tp)) if several_hosts else 1)
        if dp * ep * tp > count or (several_hosts and dp * ep * tp < count):
            hint = "; JAX_NUM_CPU_DEVICES sets the number of CPU devices" if devices[0].platform == "cpu" else ""
            raise InvalidOption(f"dp={dp} × ep={ep} × tp={tp} is {dp * ep * tp} devices, but there are {count}{hint}")
        return [make_mesh(devices, dp, ep, tp)]

    if several_hosts and dp and count % dp:
        raise InvalidOption(f"dp={dp} does not divide the {count} devices, and several hosts must use them all")
    widths = [count // dp] if dp else [n for n in range(1, count + 1) if count % n == 0]
    best = max((width for width in widths if kv_heads % width == 0), default=widths[0])
    splits = [(width, math.gcd(width, experts or 1)) for width in widths if width >= best]
    return [make_mesh(devices, dp or count // width, ep, width // ep) for width, ep in splits]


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
