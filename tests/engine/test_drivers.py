"""An accelerator that JAX does not use gets a warning with the remedy."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from jaxinfer.engine.drivers import unused_accelerator, visible_cards
from tests.reference import tiny

JAXLIB = version("jaxlib")
CUDA_12, CUDA_13 = {"jax-cuda12-plugin": JAXLIB}, {"jax-cuda13-plugin": JAXLIB}


@pytest.mark.parametrize(
    ("driver", "plugins", "remedy"),
    [
        ("580.65.06", {}, "plugin is missing; pip install '.[cuda]' in the clone"),
        ("550.54.15", {}, "plugin is missing; pip install '.[cuda12]' in the clone"),
        ("550.54.15", CUDA_13, "uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install '.[cuda12]' in the clone"),
        ("470.82", CUDA_12, "its driver, 470.82, is too old"),
        ("590.1", {"jax-cuda13-plugin": "0.7.0"}, f"plugin is 0.7.0, but jaxlib is {JAXLIB}"),
        ("550.54.15", CUDA_12, "did not start; JAX_PLATFORMS=cuda"),
    ],
)
def test_the_remedy_follows_the_driver_and_the_plugin(machine, driver, plugins, remedy):
    machine.cards("23034 MiB, 22000 MiB", driver=driver)
    machine.plugins(plugins)
    assert "NVIDIA L4 is not used" in unused_accelerator() and remedy in unused_accelerator()


@pytest.mark.parametrize(
    ("alias", "plugins", "remedy"),
    [
        ("pci:v000010DEd00002330sv000010DEsd000016C1bc03sc02i00", {}, "install NVIDIA's driver"),
        ("pci:v00001AE0d0000006Fsv00001AE0sd000000D1bcFFsc00i00", {}, "pip install '.[tpu]' in the clone"),
        ("pci:v00001AE0d0000006Fsv00001AE0sd000000D1bcFFsc00i00", {"libtpu": "1"}, "another process may hold it"),
    ],
)
def test_a_chip_on_the_bus_is_noticed_without_its_driver(machine, alias, plugins, remedy):
    machine.pci(alias)
    machine.plugins(plugins)
    assert remedy in unused_accelerator()


def test_googles_network_card_and_hidden_gpus_are_no_cause_for_a_warning(machine):
    machine.pci("pci:v00001AE0d00000042sv00001AE0sd00000058bc02sc00i00")
    machine.cards("23034 MiB, 22000 MiB")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert unused_accelerator() is None


@pytest.mark.parametrize(("visible", "free"), [("2,0", [None, 1]), ("GPU-1a", [2]), ("-1", [])])
def test_cards_are_those_that_cuda_shows(machine, visible, free):
    machine.cards("9 MiB, 1 MiB", "9 MiB, 2 MiB", "[N/A], [N/A]")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert [card.free_bytes and card.free_bytes >> 20 for card in visible_cards()] == free


@pytest.mark.slow
def test_a_library_warns_of_the_idle_gpu_and_leaves_the_process_as_the_user_set_it(machine, tmp_path):
    machine.cards("23034 MiB, 22000 MiB", driver="550.54.15")
    script = f"""
import ctypes, jax, jaxinfer
loader = ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **more: print("libc was opened") if name is None else loader(name, *rest, **more)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 5.0)
jaxinfer.LLM({str(tiny.checkpoint("llama_tied"))!r}, tp=1).close()
print(jax.config.jax_persistent_cache_min_compile_time_secs)
"""
    environment = os.environ | {"JAX_PLATFORMS": "", "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "5.0\n", result.stderr
    assert result.stderr.count("Running on the CPU. This machine's NVIDIA L4 is not used") == 1
