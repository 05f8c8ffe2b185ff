"""Which back end serves what, and what is said when one cannot."""

import json
import logging
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels, tiles
from jaxinfer.kernels.backends import OPERATIONS
from jaxinfer.kernels.hardware import Hardware

CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0", core_count=132)
H200 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H200", compute_capability="9.0", core_count=132)
T4 = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
AMD = SimpleNamespace(platform="gpu", device_kind="AMD Instinct MI300X", compute_capability="gfx942")
V2, V3, V4 = (SimpleNamespace(platform="tpu", device_kind=f"TPU v{version}") for version in (2, 3, 4))


@pytest.mark.parametrize(
    ("wanted", "device", "backend"),
    [("auto", CPU, "xla"), ("auto", H200, "gpu"), ("auto", V4, "tpu"), ("xla", H100, "xla"), ("tpu", CPU, "tpu")],
)
def test_the_back_end_follows_the_option_and_then_the_device(wanted, device, backend):
    kernels = Kernels.select(wanted, device, "bfloat16")
    assert {kernels.choice(operation) for operation in OPERATIONS} == {(backend, None)}
    assert kernels.hardware.interpret == (device is CPU and backend != "xla")


@pytest.mark.parametrize("device", [T4, AMD, V2, V3], ids=lambda device: device.device_kind)
def test_a_chip_that_cannot_run_the_kernels_gets_xla_unless_they_were_asked_for(device):
    for operation in OPERATIONS:
        backend, reason = Kernels.select("auto", device, "bfloat16").choice(operation)
        assert backend == "xla" and device.device_kind in reason
    with pytest.raises(InvalidOption, match=f"{device.device_kind}; use auto or xla"):
        Kernels.select(device.platform, device, "bfloat16")


def test_another_accelerators_kernels_and_unknown_ones_are_refused():
    with pytest.raises(InvalidOption, match="kernels='tpu' cannot run here: the devices are NVIDIA H100"):
        Kernels.select("tpu", H100, "bfloat16")
    with pytest.raises(InvalidOption, match="kernels='cuda' is not known; use auto, xla, gpu, tpu"):
        EngineOptions(kernels="cuda")


class Block(NamedTuple):
    rows: int
    warps: int


def block_for(device, tokens):
    return Hardware.of(device).tiling("example", {"tokens": tokens}, Block(16, 4), rows=(16, 32, 64), warps=(4, 8))


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiles, "SHIPPED", tmp_path / "shipped")


def test_tuned_tiles_apply_to_their_chip_and_shape_and_the_users_come_first(tables):
    shipped = {"example tokens=1": {"rows": 32}, "example tokens=2": {"rows": 32}}
    tiles.save_entries(H100.device_kind, shipped, tiles.SHIPPED)
    tiles.save_entries(H100.device_kind, {"example tokens=2": {"rows": 64}})
    tiles.save_entries(H100.device_kind, {"example tokens=3": {"warps": 8}})
    assert [block_for(H100, tokens) for tokens in (1, 2, 3, 4)] == [(32, 4), (64, 4), (16, 8), (16, 4)]
    assert block_for(V4, 1) == (16, 4)


@pytest.mark.parametrize("entry", [{"rows": 48}, {"stages": 3}])
def test_tiles_that_the_kernel_does_not_offer_are_not_used(tables, caplog, entry):
    tiles.save_entries(H100.device_kind, {"example tokens=1": entry})
    with caplog.at_level(logging.WARNING):
        assert block_for(H100, 1) == (16, 4)
    assert "doctor --tune" in caplog.text


def test_a_version_1_table_opens_as_an_editor_saves_it(tables):
    path = tiles.save_entries(H100.device_kind, {})
    text = '{"version": 1, "chip": "NVIDIA H100",\r\n"tiles": {"example tokens=1": {"rows": 64, "warps": 8}}}\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    assert path.name == "nvidia-h100.json" and block_for(H100, 1) == (64, 8)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', json.dumps({"version": 2, "tiles": {}})])
def test_a_broken_or_newer_table_is_refused_by_name_and_kept(tables, text):
    path = tiles.save_entries(H100.device_kind, {})
    path.write_text(text)
    for use in (lambda: Hardware.of(H100), lambda: tiles.save_entries(H100.device_kind, {})):
        with pytest.raises(InvalidOption, match=r"nvidia-h100\.json is no tile table"):
            use()
    assert path.read_text() == text
