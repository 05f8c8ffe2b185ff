"""What a kernel needs to know about the chip that it is written for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.kernels.processor import multiplies_bfloat16, processor_name, vector_registers
from jaxinfer.kernels.tiles import Shape, TileTable, Tiling, load_table

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the cards that run the GPU kernels
PROCESSOR = "processor"  # the key of the entry that describes a CPU


@dataclass(frozen=True)
class Hardware:
    platform: str  # that the code is written for: cpu, gpu or tpu
    chip: str = "interpreter"  # as JAX names it, such as "NVIDIA H100 80GB HBM3" or "TPU v6 lite"
    interpret: bool = False  # a CPU stands in for that platform, and runs its kernels under Pallas's interpreter
    cores: int = 4  # a GPU's multiprocessors
    shared_memory: int = SMALLEST_SHARED_MEMORY  # bytes that one block of a GPU kernel may use
    compute_capability: tuple[int, int] = (8, 0)  # (0, 0) for a GPU that is not NVIDIA's
    tiles: TileTable = field(default_factory=TileTable)

    @classmethod
    def of(cls, device: Any) -> "Hardware":
        """`device` is a `jax.Device`. It need not be present, and then may say less about itself."""
        if device.platform == "cpu":
            # The features are an entry of the table, so that several hosts agree on their defaults as well.
            features = {"vector_registers": vector_registers(), "multiplies_bfloat16": multiplies_bfloat16()}
            entries = {PROCESSOR: features, **load_table(processor_name()).entries}
            return cls("cpu", processor_name(), tiles=TileTable(entries))
        major, _, minor = str(getattr(device, "compute_capability", "8.0")).partition(".")
        return cls(
            platform=device.platform,
            chip=device.device_kind,
            cores=getattr(device, "core_count", cls.cores),
            shared_memory=getattr(device, "shared_memory_per_block_optin", cls.shared_memory),
            compute_capability=(int(major), int(minor)) if major.isdigit() else (0, 0),
            tiles=load_table(device.device_kind),
        )

    @classmethod
    def interpreted(cls, platform: str) -> "Hardware":
        chip = f"{platform} interpreter"
        return cls(platform, chip, interpret=True, tiles=load_table(chip))

    @property
    def vector_registers(self) -> int:
        """Of a CPU."""
        return self.tiles.entries.get(PROCESSOR, {}).get("vector_registers", 32)

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether a CPU has instructions for that."""
        return self.tiles.entries.get(PROCESSOR, {}).get("multiplies_bfloat16", False)

    @property
    def runs_on_cpu(self) -> bool:
        return self.platform == "cpu" or self.interpret

    @property
    def unsupported(self) -> str | None:
        """Why this chip cannot run its platform's tuned kernels."""
        if self.platform == "gpu" and self.compute_capability < (8, 0):
            return f"the GPU kernels need an NVIDIA card from Ampere on, not {self.chip}"
        if self.chip in ("TPU v2", "TPU v3"):
            return f"the TPU kernels need a v4 or later, not a {self.chip}"
        return None

    def tiling(self, kernel: str, shape: Shape, default: Tiling, **candidates: Sequence[Any]) -> Tiling:
        """`default`, a named tuple, with any values that were tuned for this chip and shape.

        `candidates` lists the values that the tuner may try for each field. All must give right results; one that
        does not fit the chip may fail to compile.
        """
        return self.tiles.choose(kernel, shape, default, candidates)
