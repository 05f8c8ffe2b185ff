"""Hardware that can be compiled for without being present. Sizes and speeds are nominal, not measured."""

import math
import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from jax.experimental import topologies

from jaxinfer.engine.config import GPU_MEMORY_SHARE
from jaxinfer.errors import InvalidOption

GIB = 2**30
GPUS_IN_A_HOST = 8
COMPILERS = {"tpu": ("libtpu",), "cuda": ("jax_cuda13_plugin", "jax_cuda12_plugin")}  # the modules of each extra


@dataclass(frozen=True)
class Chip:
    name: str
    memory: int  # bytes, less what the runtime keeps for itself
    bandwidth: float  # bytes a second
    link: float  # bytes a second that it can send to other chips: over ICI, NVLink or PCIe


@dataclass(frozen=True)
class Tpu(Chip):
    kind: str
    topologies: tuple[str, ...]
    cores: int = 1  # v5p slices are named by their cores, two a chip


@dataclass(frozen=True)
class Gpu(Chip):
    kind: str
    capability: str
    multiprocessors: int
    shared_memory: int  # bytes a block
    network: float | None = None  # bytes a second to other hosts, for each card, if clusters are built of it


@dataclass(frozen=True)
class AbsentTpu:
    """A TPU as far as jaxlib alone knows it: enough to lower a program to Mosaic and StableHLO, not to compile it."""

    id: int
    device_kind: str
    platform: str = "tpu"
    process_index: int = 0
    num_cores: int = 1


_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
_HOPPER = "major:9 feature_extension:ACCELERATED_FEATURES"
CHIPS = (
    Tpu("v5e", int(15.75 * GIB), 819e9, 200e9, "TPU v5 lite", _FLAT),
    Tpu("v5p", 95 * GIB, 2765e9, 600e9, "TPU v5p", _CUBIC, cores=2),
    Tpu("v6e", int(31.25 * GIB), 1640e9, 400e9, "TPU v6 lite", _FLAT),
    Gpu("rtx4090", int(23.5 * GIB), 1008e9, 32e9, "NVIDIA GeForce RTX 4090", "major:8 minor:9", 128, 99 * 1024),
    Gpu("a100", 79 * GIB, 2039e9, 300e9, "NVIDIA A100-SXM4-80GB", "major:8", 108, 163 * 1024, network=25e9),
    Gpu("h100", 79 * GIB, 3352e9, 450e9, "NVIDIA H100 80GB HBM3", _HOPPER, 132, 227 * 1024, network=50e9),
    Gpu("h200", 139 * GIB, 4800e9, 450e9, "NVIDIA H200", _HOPPER, 132, 227 * 1024, network=50e9),
)


@dataclass(frozen=True)
class Target:
    name: str
    chip: Tpu | Gpu
    topology: str
    memory_fraction: float | None = None

    @property
    def count(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def memory(self) -> int:
        """The bytes that an engine finds free on each device."""
        default = GPU_MEMORY_SHARE if isinstance(self.chip, Gpu) else 1
        return int(self.chip.memory * (self.memory_fraction or default))

    @property
    def several_hosts(self) -> bool:
        return self.count > (4 if self.chip.name == "v5p" else 8)

    @property
    def linked(self) -> int:
        """How many devices reach each other over the chip's own links. ICI spans a slice, but NVLink only a host."""
        return GPUS_IN_A_HOST if isinstance(self.chip, Gpu) else self.count

    @property
    def network(self) -> float:
        """Bytes a second that a device can send beyond those."""
        return self.chip.network if isinstance(self.chip, Gpu) and self.chip.network else math.inf

    @property
    def has_compiler(self) -> bool:
        return any(map(find_spec, COMPILERS["tpu" if isinstance(self.chip, Tpu) else "cuda"]))

    def absent_tpus(self) -> list[Any]:
        assert isinstance(self.chip, Tpu)
        return [AbsentTpu(index, self.chip.kind) for index in range(self.count)]

    def devices(self) -> list[Any]:
        """Devices that programs can be compiled for, but not run on. Without libtpu, they can only be lowered."""
        _keep_libtpu_offline()  # whatever the target: JAX loads libtpu, if it is installed, when it first seeks devices
        if not self.has_compiler and isinstance(self.chip, Tpu):
            return self.absent_tpus()
        if not self.has_compiler:
            raise InvalidOption(f"planning for {self.name} needs its compiler: pip install '.[cuda]' in the clone")
        if isinstance(self.chip, Gpu):
            config = _describe(self.chip)
            return topologies.get_topology_desc(platform="cuda", target_config=config, topology=self.topology).devices
        host = {"chips_per_host_bounds": (1, 1, 1)} if self.count == 1 else {}  # the default host has four
        return topologies.get_topology_desc(f"{self.chip.name}:{self.topology}", "tpu", **host).devices


def sizes(chip: Tpu | Gpu) -> list[Target]:
    """Every target made of this chip, smallest first."""
    if isinstance(chip, Gpu):
        one_host = [Target(f"{chip.name}x{n}" if n > 1 else chip.name, chip, f"1x1x{n}") for n in (1, 2, 4, 8)]
        hosts = (2, 4, 8) if chip.network else ()
        return one_host + [Target(f"{chip.name}x{n * GPUS_IN_A_HOST}", chip, f"{n}x1x{GPUS_IN_A_HOST}") for n in hosts]
    slices = [Target(chip.name, chip, topology) for topology in chip.topologies]
    return [replace(target, name=f"{chip.name}-{target.count * chip.cores}") for target in slices]


def parse(name: str) -> Target:
    """`v6e-8`, or its topology, `v6e:2x4`; `h100`, or several, `h100x16`."""
    for chip in CHIPS:
        for target in sizes(chip):
            if name.lower() in (target.name, f"{chip.name}:{target.topology}"):
                return target
    alike = [chip for chip in CHIPS if name.lower().startswith(chip.name)] or CHIPS
    known = ", ".join(target.name for chip in alike for target in sizes(chip))
    raise InvalidOption(f"target={name!r} is not known; use one of {known}")


def _keep_libtpu_offline() -> None:
    """As it loads, libtpu asks the cloud's metadata service about the host, unless told not to and given answers."""
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    answers = {"TPU_ACCELERATOR_TYPE": "v6e-8", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
    # Compiling claims no chip, so it need not wait for another process that has libtpu loaded.
    for name, value in (answers | {"TPU_LOG_DIR": "disabled", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}).items():
        os.environ.setdefault(name, value)


def _describe(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text. The figures that do not vary with the card only steer its cost model."""
    limits = {
        "core_count": gpu.multiprocessors,
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,
        "memory_bandwidth": int(gpu.bandwidth),
        "device_memory_size": gpu.memory * 5 // 4,  # XLA budgets for 80% of this, and an engine fills the card
        "shared_memory_per_block": 48 * 1024,
        "l2_cache_size": 40 * 2**20,
        "clock_rate_ghz": 1.8,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    fields = [f"{name}:{value}" for name, value in limits.items()]
    fields += [f'{part}_version:"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")]
    info = f'name:"{gpu.kind}" cuda_compute_capability {{ {gpu.capability} }} {" ".join(fields)}'
    return f'gpu_device_info {{ {info} }} platform_name:"CUDA" device_description_str:"{gpu.kind}"'
