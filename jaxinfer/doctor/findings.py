"""What the doctor finds, as data and as text."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

VERSION = 1  # of the JSON


@dataclass(frozen=True)
class Device:
    kind: str
    total_bytes: int | None
    free_bytes: int | None  # to an engine

    def __str__(self) -> str:
        if self.total_bytes is None or self.free_bytes is None:
            return f"{self.kind}, whose memory is not known"
        return f"{self.kind}, {self.free_bytes / 1e9:.1f} of {self.total_bytes / 1e9:.1f} GB free"


@dataclass(frozen=True)
class Machine:
    python: str
    jax: str
    plugins: dict[str, str]  # the version of each
    driver: str | None  # NVIDIA's
    platform: str | None  # None if JAX does not start
    devices: list[Device]

    def __str__(self) -> str:
        plugins = ", ".join(f"{name} {version}" for name, version in self.plugins.items())
        rows = [("software", f"Python {self.python}, JAX {self.jax}"), ("plugins", plugins or "none")]
        rows += [("driver", f"NVIDIA {self.driver}")] if self.driver else []
        rows += [("device", str(device)) for device in self.devices]
        return "\n".join(f"{label:<10}{value}" for label, value in rows)


@dataclass(frozen=True)
class Problem:
    text: str  # with the remedy

    def __str__(self) -> str:
        return f"PROBLEM   {self.text}"


@dataclass(frozen=True)
class Note:
    text: str

    def __str__(self) -> str:
        return f"note      {self.text}"


@dataclass(frozen=True)
class Rates:
    """The measured ceilings of one device."""

    bytes_per_second: float
    flops: float

    def __str__(self) -> str:
        return f"ceilings  {self.bytes_per_second / 1e9:,.1f} GB/s read, {self.flops / 1e9:,.0f} GFLOP/s in a matmul"


@dataclass(frozen=True)
class Model:
    name: str
    layers: int  # that fit, and are run
    all_layers: int
    dtype: str
    kv_cache_dtype: str
    mesh: dict[str, int]
    kernels: dict[str, str]  # the back end of each operation
    interpreted: bool

    def __str__(self) -> str:
        layers = f"{self.layers} of {self.all_layers} layers" if self.layers < self.all_layers else "all layers"
        mesh = "dp={data} ep={expert} tp={tensor}".format(**self.mesh)
        kernels = ", ".join(f"{operation}: {backend}" for operation, backend in self.kernels.items())
        types = f"{self.dtype}, an fp8 cache" if self.kv_cache_dtype == "fp8" else self.dtype
        return f"model     {self.name}, {layers}, random weights in {types}, {mesh}\nkernels   {kernels}"


@dataclass(frozen=True)
class Speed:
    seconds: float
    share_of_bandwidth: float
    share_of_matmul_rate: float

    @classmethod
    def of(cls, seconds: float, bytes_read: float, flops: float, rates: Rates) -> "Speed":
        return cls(seconds, float(bytes_read / seconds / rates.bytes_per_second), float(flops / seconds / rates.flops))

    def __str__(self) -> str:
        shares = f"{self.share_of_bandwidth:4.0%} of bandwidth {self.share_of_matmul_rate:4.0%} of matmul rate"
        return f"{self.seconds * 1e3:9.3f} ms {shares}"


@dataclass(frozen=True)
class Kernel:
    operation: str
    backend: str
    shape: str
    tokens: int
    ok: bool
    error: float | None  # None if it did not run, or gave NaN
    speed: Speed | None

    def __str__(self) -> str:
        verdict = f"ok {self.error:.0e} {self.speed}" if self.ok else "WRONG"
        return f"{self.operation:<11}{self.backend:<4}{self.tokens:5} × {self.shape:<36} {verdict}"


@dataclass(frozen=True)
class Tuned:
    operation: str
    shape: str
    tokens: int
    earlier_seconds: float | None  # with the tiles that it had before, if those compiled
    seconds: float
    tiles: dict[str, dict[str, Any]]

    def __str__(self) -> str:
        earlier = "failure" if self.earlier_seconds is None else f"{self.earlier_seconds * 1e3:.3f}"
        times = f"{earlier} → {self.seconds * 1e3:.3f} ms"
        changes = " ".join(f"{name}={value}" for entry in self.tiles.values() for name, value in entry.items())
        return f"{'tuned':<15}{self.tokens:5} × {self.shape:<36} {times}  {changes or 'the defaults'}"


@dataclass(frozen=True)
class StepSpeed:
    """Through the whole engine, from token ids to greedy tokens on the host."""

    workload: str  # decode or prefill
    tokens: int  # in a step
    context: int  # cached tokens of each sequence
    tokens_per_second: float
    speed: Speed

    def __str__(self) -> str:
        what = f"{self.tokens_per_second:,.1f} tokens/s" + (f" at a context of {self.context}" if self.context else "")
        return f"{self.workload:<15}{self.tokens:5} × {what:<45} {self.speed}"


Finding = Machine | Problem | Note | Rates | Model | Kernel | Tuned | StepSpeed


def as_report(findings: Iterable[Finding]) -> dict[str, Any]:
    """One JSON object."""
    singles = {Machine: "machine", Rates: "ceilings", Model: "model"}
    lists = {Problem: "problems", Note: "notes", Kernel: "kernels", Tuned: "tuned", StepSpeed: "steps"}
    report: dict[str, Any] = {"version": VERSION, **dict.fromkeys(singles.values())}
    report |= {name: [] for name in lists.values()}
    for finding in findings:
        if type(finding) in singles:
            report[singles[type(finding)]] = asdict(finding)
        else:
            report[lists[type(finding)]].append(
                finding.text if isinstance(finding, Problem | Note) else asdict(finding)
            )
    return report
