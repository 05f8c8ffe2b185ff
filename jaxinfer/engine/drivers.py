"""The accelerators in this machine as its drivers see them, and what to do if JAX does not use them."""

import csv
import os
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_DISPLAY = r"v0*10DEd.*bc03"
GOOGLE_TPU = r"v0*1AE0d0*(27|56|5E|62|63|6F|76|7C|83)sv"
PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu")
CUDA_13_DRIVER, CUDA_12_DRIVER = 580, 525  # the oldest that each runs on
SEE_THE_ERROR = "JAX_PLATFORMS={} python -c 'import jax; jax.devices()' shows why"


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU. One that is partitioned, or shares the host's memory, gives no sizes."""

    uuid: str
    name: str
    driver: str
    total_bytes: int | None
    free_bytes: int | None

    @property
    def free_share(self) -> float:
        return (self.free_bytes or 0) / self.total_bytes if self.total_bytes else 1.0

    @property
    def crowding(self) -> str | None:
        """If more of it is taken than a desktop would take."""
        if self.free_share > 0.8:
            return None
        held = f"Other programs hold {1 - self.free_share:.0%} of {self.name}, {self.uuid}"
        return f"{held}; nvidia-smi lists them, and CUDA_VISIBLE_DEVICES picks other cards."


def visible_cards() -> list[Card]:
    """In CUDA's order, if the cards are alike or CUDA_DEVICE_ORDER=PCI_BUS_ID. Asking opens none of them."""
    query = ["nvidia-smi", "--query-gpu=uuid,name,driver_version,memory.total,memory.free", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for row in csv.reader(answer.splitlines(), skipinitialspace=True) if len(row) == 5]
    cards = [Card(uuid, name, driver, _bytes(total), _bytes(free)) for uuid, name, driver, total, free in rows]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [card for name in names for index, card in enumerate(cards) if name in (str(index), card.uuid[: len(name)])]


def installed_plugins() -> dict[str, str]:
    return {name: found.version for name in PLUGINS for found in metadata.distributions(name=name)}


def has_tpu() -> bool:
    return _on_pci_bus(GOOGLE_TPU)


def unused_accelerator() -> str | None:
    """For a JAX that runs on the CPU: which accelerator is left idle, why, and the remedy."""
    plugins = installed_plugins()
    if cards := visible_cards():
        return f"This machine's {cards[0].name} is not used: {_gpu_remedy(cards[0].driver, plugins)}."
    if _on_pci_bus(NVIDIA_DISPLAY) and "CUDA_VISIBLE_DEVICES" not in os.environ:
        remedy = f"install NVIDIA's driver, {CUDA_13_DRIVER} or later; in a container, run it with --gpus all"
        return f"This machine's NVIDIA GPU is not used, since nvidia-smi gives no answer: {remedy}."
    if has_tpu():
        remedy = f"another process may hold it; {SEE_THE_ERROR.format('tpu')}"
        if "libtpu" not in plugins:
            remedy = "libtpu is missing; pip install '.[tpu]' in the clone"
        return f"This machine's TPU is not used: {remedy}."
    return None


def _gpu_remedy(driver: str, plugins: dict[str, str]) -> str:
    major = int(driver.partition(".")[0])
    extra = "cuda" if major >= CUDA_13_DRIVER else "cuda12"
    install = f"pip install '.[{extra}]' in the clone"
    if major < CUDA_12_DRIVER:
        return f"its driver, {driver}, is too old for JAX; update it to {CUDA_13_DRIVER} or later"
    if major < CUDA_13_DRIVER and "jax-cuda13-plugin" in plugins:
        return (
            f"CUDA 13 needs a driver from {CUDA_13_DRIVER} on, not {driver}; update the driver, or run "
            f"pip uninstall jax-cuda13-plugin jax-cuda13-pjrt && {install}"
        )
    cuda = {name: version for name, version in plugins.items() if "cuda" in name}
    if not cuda:
        return f"JAX's CUDA plugin is missing; {install}"
    if (jaxlib := metadata.version("jaxlib")) not in cuda.values():
        return f"JAX's CUDA plugin is {max(cuda.values())}, but jaxlib is {jaxlib}; {install}"
    return f"JAX's CUDA plugin did not start; {SEE_THE_ERROR.format('cuda')}"


def _on_pci_bus(pattern: str) -> bool:
    return any(re.search(pattern, alias.read_text()) for alias in PCI_DEVICES.glob("*/modalias"))


def _bytes(size: str) -> int | None:
    mebibytes = size.removesuffix(" MiB")
    return int(mebibytes) * 2**20 if mebibytes.isdigit() else None
