"""The driver, the plugin, the devices and their memory."""

import platform

import jax

from jaxinfer.doctor.findings import Device, Finding, Machine, Note, Problem
from jaxinfer.engine.drivers import installed_plugins, unused_accelerator, visible_cards
from jaxinfer.engine.memory import device_memories
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.startup import configure_jax


def examine_machine(options: EngineOptions) -> tuple[Machine, list[Finding]]:
    """Starts JAX. Also gives what is amiss."""
    cards = visible_cards()  # before JAX takes its share
    configure_jax(options)
    remarks: list[Finding] = []
    try:
        backend = jax.default_backend()
        memories = zip(jax.local_devices(), device_memories(), strict=True)
        devices = [Device(device.device_kind, *(memory or (None, None))) for device, memory in memories]
    except (RuntimeError, AssertionError) as error:  # the second is JAX's, for a platform whose plugin is absent
        backend, devices = None, []
        remarks.append(Problem(f"JAX does not start. {' '.join(str(error).split()) or 'Check JAX_PLATFORMS.'}"))

    if backend in (None, "cpu") and (idle := unused_accelerator()):
        hidden = jax.config.values["jax_platforms"] == "cpu"
        remarks.append(Note("JAX_PLATFORMS=cpu hides this machine's accelerator.") if hidden else Problem(idle))
    remarks += [Note(card.crowding) for card in cards if card.crowding]
    driver = cards[0].driver if cards else None
    return Machine(platform.python_version(), jax.__version__, installed_plugins(), driver, backend, devices), remarks
