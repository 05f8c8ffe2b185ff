"""What the CPU's forms need to know about this host's processor. JAX calls every one of them "cpu"."""

import platform
import re
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__ as FEATURES

CPU_INFO = Path("/proc/cpuinfo")


@cache
def processor_name() -> str:
    """Such as "AMD EPYC 25-1". A virtual machine may name several generations alike, so their numbers follow."""
    text = CPU_INFO.read_text() if CPU_INFO.is_file() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", text, re.MULTILINE))
    name = fields.get("model name") or platform.machine()
    numbers = [fields[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields]
    return f"{name} {'-'.join(numbers)}".strip()


def vector_registers() -> int:
    """x86 has 16 without AVX-512. Arm has 32."""
    return 16 if FEATURES["SSE2"] and not FEATURES["AVX512F"] else 32


def multiplies_bfloat16() -> bool:
    """AMD's do from Zen 4 on, and Intel's Xeons from Sapphire Rapids on."""
    return bool(FEATURES.get("AVX512BF16"))
