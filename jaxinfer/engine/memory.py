"""How much of each device's memory an engine may take.

JAX takes a pool of fixed size when it first uses a GPU. That is a share of the whole card, whatever other programs
hold, so the share is worked out here from what the driver says is free.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import psutil
from jax._src.xla_bridge import backends_are_initialized  # no public function tells without opening them

from jaxinfer.engine.config import GPU_MEMORY_SHARE, DoesNotFit
from jaxinfer.engine.drivers import Card, visible_cards
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption

log = logging.getLogger(__name__)

POOL_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses to have both
JAX_POOL_SHARE = 0.75  # if neither is set
OUTSIDE_POOL = 2**29  # the least that CUDA must be left, for loaded kernels and graphs
OUT_OF_MEMORY = (
    "the device ran out of memory; lower memory_fraction, kv_cache_tokens, max_num_seqs or max_step_tokens "
    "(on the command line, --memory-fraction and so on), or try quantize=int8"
)
NO_ROOM_TO_WAKE = "the cache no longer fits, so the engine is still asleep; free some arrays, and call wake() again"


class DeviceMemory(NamedTuple):
    total: int
    free: int  # that JAX could still allocate


def size_gpu_pool(options: EngineOptions) -> None:
    """Unless the user has sized it, or it is too late."""
    if backends_are_initialized() or any(os.environ.get(name) for name in POOL_VARIABLES):
        return
    cards = visible_cards()[: _devices_used(options)]
    for card in cards:
        if card.crowding:
            log.warning(card.crowding)
    free_share = min((card.free_share for card in cards), default=1.0)
    fraction = options.memory_fraction or max(0.01, free_share - (1 - GPU_MEMORY_SHARE))
    os.environ[POOL_VARIABLES[0]] = f"{fraction:.4f}"


def memory_budget(options: EngineOptions) -> int | None:
    """The bytes to use on each local device, if they can be known: `memory_fraction`, or what the fullest has free."""
    fraction, memories = options.memory_fraction, device_memories()[: _devices_used(options)]
    known = [memory for memory in memories if memory]
    if len(known) < len(memories):
        if fraction:
            raise InvalidOption(f"memory_fraction={fraction} needs devices that report their memory")
        return None
    total, free = min(known, key=lambda memory: memory.free)
    if jax.local_devices()[0].platform == "cpu":  # the system makes room, and a CPU's cache is small in any case
        free = total
    if fraction is None:
        return free
    if fraction * total > free + total / 100:
        raise DoesNotFit(
            f"memory_fraction={fraction} asks for {fraction * total / 1e9:.1f} GB of each device, but "
            f"{free / 1e9:.1f} GB are free to this process; lower it. On a GPU, the first engine or array fixes "
            f"JAX's share for the whole process, unless {POOL_VARIABLES[0]} is set"
        )
    return min(free, int(fraction * total))


def device_memories() -> list[DeviceMemory | None]:
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        host = psutil.virtual_memory()
        return [DeviceMemory(host.total // len(devices), host.available // len(devices))] * len(devices)
    cards = dict(enumerate(visible_cards())) if devices[0].platform == "gpu" else {}
    return [_accelerator_memory(device, cards.get(device.local_hardware_id)) for device in devices]


def is_out_of_memory(error: Exception) -> bool:
    """Of a device's main memory. A kernel too large for the memory on the chip is a matter for other options."""
    exhausted = re.search("RESOURCE_EXHAUSTED|CUDA_ERROR_OUT_OF_MEMORY", str(error))
    return bool(exhausted) and not re.search("(?i)shared memory|space[ =][sv]mem|scoped vmem", str(error))


@contextmanager
def explaining_out_of_memory(advice: str = OUT_OF_MEMORY) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # jit's fast path raises the second
        if is_out_of_memory(error):
            raise DoesNotFit(f"{advice}. XLA said: {str(error).splitlines()[0]}") from error
        raise


def _accelerator_memory(device: jax.Device, card: Card | None) -> DeviceMemory | None:
    stats = device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return None
    limit, in_use = stats["bytes_limit"], stats["bytes_in_use"]
    if device.platform != "gpu":
        return DeviceMemory(limit, limit - in_use)
    share = next((float(os.environ[name]) for name in POOL_VARIABLES if os.environ.get(name)), JAX_POOL_SHARE)
    total = int(limit / share)  # CUDA's figure, which is up to 2% below the driver's
    if card and card.free_bytes is not None:  # the pool may never reach its limit
        limit = min(limit, stats.get("pool_bytes", limit) + card.free_bytes - OUTSIDE_POOL)
    return DeviceMemory(total, max(0, limit - in_use))


def _devices_used(options: EngineOptions) -> int | None:
    """A mesh that the options spell out takes the first devices. Any other may take them all."""
    if (options.ep or options.tp) and not jax.distributed.is_initialized():
        return (options.dp or 1) * (options.ep or 1) * (options.tp or 1)
    return None
