"""Settings for the whole process. The command line owns its process; a library does not, so `LLM` makes none."""

import ctypes
import os
import sys

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h
MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": (M_MMAP_THRESHOLD, 32 << 20),
    "MALLOC_TRIM_THRESHOLD_": (M_TRIM_THRESHOLD, 128 << 20),
    "MALLOC_TOP_PAD_": (M_TOP_PAD, 64 << 20),
}


def set_environment() -> None:
    """Before JAX is imported."""
    os.environ.setdefault("EPATH_USE_TF", "0")  # or etils, which opens URLs for us and for JAX, would import TensorFlow
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def keep_freed_memory() -> None:
    """On a CPU, XLA takes each call's scratch memory from malloc, which by default hands it back and faults it in
    again. Call this once the weights are loaded, so that their temporaries are still handed back."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for variable, (setting, size) in MALLOC_SETTINGS.items():
            if variable not in os.environ:
                mallopt(setting, size)
