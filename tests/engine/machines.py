"""A machine with accelerators, as far as nvidia-smi, the PCI bus and JAX's memory statistics tell."""

import os
from types import SimpleNamespace

import pytest

from jaxinfer.engine import drivers, memory

GIB = 2**30


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        kept = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name and "CUDA" not in name}
        monkeypatch.setattr(os, "environ", kept | {"PATH": str(folder)})
        monkeypatch.setattr(drivers, "PCI_DEVICES", folder)
        monkeypatch.setattr(memory, "backends_are_initialized", lambda: False)
        self.plugins()

    def cards(self, *sizes, driver="580.65.06"):
        """Each card's total and free MiB."""
        lines = [f"GPU-{index}abc, NVIDIA L4, {driver}, {size}" for index, size in enumerate(sizes)]
        tool = self.folder / "nvidia-smi"
        tool.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        tool.chmod(0o755)

    def pci(self, alias):
        (self.folder / "0000:01:00.0").mkdir()
        (self.folder / "0000:01:00.0" / "modalias").write_text(alias + "\n")

    def plugins(self, versions=()):
        self.monkeypatch.setattr(drivers, "installed_plugins", lambda: dict(versions))

    def devices(self, platform, *stats):
        found = [
            SimpleNamespace(platform=platform, local_hardware_id=index, memory_stats=lambda each=each: each)
            for index, each in enumerate(stats)
        ]
        self.monkeypatch.setattr(memory.jax, "local_devices", lambda: found)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)
