"""Run the workloads, and set their figures beside the machine's ceilings."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from jaxinfer_serving.bench.rounds import Bench, Round
from jaxinfer_serving.bench.timing import Client
from jaxinfer_serving.bench.workloads import Workload

if TYPE_CHECKING:
    from jaxinfer.engine.config import EngineConfig

logger = logging.getLogger(__name__)

Report = dict[str, Any]


@dataclass(frozen=True)
class Figures:
    """The speed is a median over the rounds. A time is the median, or the 99th percentile, of all rounds together."""

    tokens_per_second: float
    first_token_ms: float
    between_tokens_ms: float | None
    first_token_p99_ms: float
    between_tokens_p99_ms: float | None


def summarize(workload: Workload, rounds: Sequence[Round]) -> Figures:
    streams = [stream for each in rounds for stream in each]
    waits = [1e3 * (stream.pieces[0].time - stream.sent) for stream in streams]
    gaps = [1e3 * gap for stream in streams for gap in stream.gaps()]
    return Figures(
        tokens_per_second=statistics.median(map(workload.tokens_per_second, rounds)),
        first_token_ms=statistics.median(waits),
        between_tokens_ms=statistics.median(gaps) if gaps else None,
        first_token_p99_ms=_p99(waits),
        between_tokens_p99_ms=_p99(gaps) if gaps else None,
    )


def _p99(values: Sequence[float]) -> float:
    """By nearest rank, so it is the largest of fewer than 100 values."""
    return sorted(values)[math.ceil(99 * len(values) / 100) - 1]


def measure(client: Client, workloads: Sequence[Workload], rounds: int) -> Report:
    bench, measured = Bench(client), {}
    for workload in workloads:
        logger.info("Timing %s", workload.name)
        timed = [bench.run_round(workload) for _ in range(rounds)]
        measured[workload.name] = asdict(summarize(workload, timed))
        if workload.request_rate:
            measured[workload.name] |= {"request_rate": workload.request_rate, "num_prompts": workload.streams}
    return {"workloads": measured}


def add_ceilings(report: Report, engine_config: EngineConfig) -> None:
    """Call this once the engine has let go of its memory."""
    from jaxinfer.engine import roofline
    from jaxinfer.parallel.mesh import DATA

    mesh, on_cpu = engine_config.mesh, engine_config.kernels.hardware.runs_on_cpu
    sizes = roofline.CPU_SIZES if on_cpu else roofline.ACCELERATOR_SIZES
    ceilings = roofline.measure_ceilings(mesh.local_devices[0], sizes)
    width = mesh.size // mesh.shape[DATA]  # a lone request runs on one copy of the model
    sharing = width if on_cpu else 1  # CPU devices all use the same cores
    report["ceilings"] = {"bytes_per_second": ceilings.bandwidth, "flops": ceilings.flops}
    if figures := report["workloads"].get("decode"):
        read = figures["tokens_per_second"] * roofline.token_bytes(engine_config)
        figures["share_of_bandwidth"] = read * sharing / ceilings.bandwidth
    if figures := report["workloads"].get("prefill"):
        done = figures["tokens_per_second"] * roofline.token_flops(engine_config) / width
        figures["share_of_matmul_rate"] = done * sharing / ceilings.flops


def as_table(report: Report) -> str:
    columns = [("first token", "first_token_ms", 14, 0), ("between tokens", "between_tokens_ms", 17, 1)]
    if any("request_rate" in figures for figures in report["workloads"].values()):
        columns.insert(1, ("p99", "first_token_p99_ms", 11, 0))
        columns.append(("p99", "between_tokens_p99_ms", 12, 1))
    lines = [f"{'':8}{'tokens/s':>10}" + "".join(title.rjust(width) for title, _, width, _ in columns)]
    for name, figures in report["workloads"].items():
        line = f"{name:8}{figures['tokens_per_second']:10.1f}"
        for _, key, width, decimals in columns:
            line += ("" if figures[key] is None else f"{figures[key]:.{decimals}f} ms").rjust(width)
        for key, words in (("share_of_bandwidth", "bandwidth"), ("share_of_matmul_rate", "the matmul rate")):
            line += f"   {figures[key]:.0%} of {words}" if key in figures else ""
        lines.append(line.rstrip())
    if ceilings := report.get("ceilings"):
        read, rate = ceilings["bytes_per_second"] / 1e9, ceilings["flops"] / 1e9
        lines.append(f"Measured ceilings of a device: {read:,.1f} GB/s read, {rate:,.0f} GFLOP/s")
    return "\n".join(lines)
