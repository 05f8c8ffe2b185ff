"""A process's peak resident memory, on Linux."""

import re
from pathlib import Path


def peak_bytes(process: int | str = "self") -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
