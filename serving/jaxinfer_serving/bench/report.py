"""Run the workloads, and set their figures beside the machine's ceilings."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from jaxinfer_serving.bench.workloads import WORKLOADS, Bench, Complete

if TYPE_CHECKING:
    from jaxinfer.engine.blueprint import Blueprint

logger = logging.getLogger(__name__)

Report = dict[str, Any]


def measure(complete: Complete, names: Sequence[str], rounds: int) -> Report:
    bench, workloads = Bench(complete), {}
    for name in names:
        logger.info("Timing %s", name)
        workloads[name] = asdict(bench.measure(WORKLOADS[name], rounds))
    return {"workloads": workloads}


def add_ceilings(report: Report, blueprint: Blueprint) -> None:
    """Call this once the engine has let go of its memory."""
    from jaxinfer.engine import roofline
    from jaxinfer.parallel.mesh import DATA

    mesh, on_cpu = blueprint.mesh, blueprint.kernels.platform == "cpu"
    ceilings = roofline.measure_ceilings(blueprint.kernels.device, *((1 << 29, 1536) if on_cpu else (1 << 31, 8192)))
    width = mesh.size // mesh.shape[DATA]  # a lone request runs on one copy of the model
    sharing = width if on_cpu else 1  # CPU devices all use the same cores
    report["ceilings"] = {"bytes_per_second": ceilings.bandwidth, "flops": ceilings.flops}
    if figures := report["workloads"].get("decode"):
        read = figures["tokens_per_second"] * roofline.token_bytes(blueprint)
        figures["share_of_bandwidth"] = read * sharing / ceilings.bandwidth
    if figures := report["workloads"].get("prefill"):
        done = figures["tokens_per_second"] * roofline.token_flops(blueprint) / width
        figures["share_of_matmul_rate"] = done * sharing / ceilings.flops


def as_table(report: Report) -> str:
    lines = [f"{'':8}{'tokens/s':>10}{'first token':>14}{'between tokens':>17}"]
    for name, figures in report["workloads"].items():
        gap = figures["between_tokens_ms"]
        line = f"{name:8}{figures['tokens_per_second']:10.1f}{figures['first_token_ms']:11.0f} ms"
        line += " " * 17 if gap is None else f"{gap:14.1f} ms"
        for key, words in (("share_of_bandwidth", "bandwidth"), ("share_of_matmul_rate", "the matmul rate")):
            line += f"   {figures[key]:.0%} of {words}" if key in figures else ""
        lines.append(line.rstrip())
    if ceilings := report.get("ceilings"):
        read, rate = ceilings["bytes_per_second"] / 1e9, ceilings["flops"] / 1e9
        lines.append(f"Measured ceilings of a device: {read:,.1f} GB/s read, {rate:,.0f} GFLOP/s")
    return "\n".join(lines)
