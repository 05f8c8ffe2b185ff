"""A plan, as data and as text."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the compiler says of a model on a target. Nothing was run, and no figure here is a measurement."""

    target: str
    fits: bool
    mesh: dict[str, int]  # the sizes of `data`, `expert` and `tensor`
    dp_attention: bool = False
    kernels: dict[str, str]  # `attention` and `experts`, each `tpu`, `gpu` or `xla`
    fallbacks: tuple[str, ...] = ()  # each operation that XLA takes over, and why
    memory_bytes_per_device: int
    weights_bytes_per_device: int
    decode_floor_ms: float  # a bound: the time to read the weights that one token needs, plus `communication_ms`

    # These come from the compiler. Without libtpu, steps for a TPU are only lowered.
    compiled: bool = False
    temp_bytes_per_device: int = 0  # in a decode step of one sequence
    prefill_temp_bytes_per_device: int = 0  # in the longest step
    weight_copies: tuple[str, ...] = ()  # that a decode step makes

    # A model whose weights do not fit leaves these at zero.
    cache_bytes_per_device: int = 0
    state_bytes_per_device: int = 0  # of recurrent layers: a state for each sequence, and for each snapshot
    max_num_seqs: int = 0
    snapshots: int = 0
    kv_cache_tokens: int = 0  # for each copy of the model
    max_model_len: int = 0
    full_length_sequences: int = 0  # of `max_model_len` tokens, that one copy's cache holds at once
    collectives: dict[str, int]  # how many of each in a decode step, up to the logits
    collective_bytes: dict[str, int] = field(default_factory=dict)  # what a device sends in those
    communication_ms: float = 0.0  # the time to send it, at nominal bandwidth
    command: str | None = None  # that serves the model so

    reason: str | None = None  # why it does not fit
    alternatives: tuple[str, ...] = ()  # flags with which it would

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        mesh = "dp={data} ep={expert} tp={tensor}".format(**self.mesh)
        rows = {
            "mesh": f"{mesh}, with dp_attention" if self.dp_attention else mesh,
            "memory a device": _gb(self.memory_bytes_per_device),
            "  weights": _gb(self.weights_bytes_per_device),
        }
        if self.fits:
            rows |= self._memory_rows() | self._step_rows()
        else:
            rows |= {"why": str(self.reason), "would fit with": ", or ".join(self.alternatives) or "no known target"}
        verdict = f"{'Fits' if self.fits else 'Does not fit'} on {self.target}."
        if self.fits and not self.compiled:
            verdict += " Its steps were only lowered: to compile them, pip install '.[tpu]' in the clone."
        return "\n".join([verdict, *(f"  {label:<17}{value}" for label, value in rows.items())])

    def _memory_rows(self) -> dict[str, str]:
        rows = {"  cache": _gb(self.cache_bytes_per_device)}
        if self.state_bytes_per_device:
            holders = f"{self.max_num_seqs:,} sequences and {self.snapshots:,} snapshots"
            rows["  states"] = f"{_gb(self.state_bytes_per_device)}, for {holders}"
        if self.compiled:
            decode, prefill = self.temp_bytes_per_device, self.prefill_temp_bytes_per_device
            rows["  temporaries"] = f"{_mb(decode)} in decode, {_mb(prefill)} in prefill"
        rows["cache"] = f"{self.kv_cache_tokens:,} tokens for each copy, up to {self.max_model_len:,} a sequence"
        rows["  at full length"] = f"{self.full_length_sequences:,} sequences at once"
        if (ranks := self.mesh["data"]) > 1:
            rows["  in all"] = f"{ranks * self.kv_cache_tokens:,} tokens in {ranks} copies"
        return rows

    def _step_rows(self) -> dict[str, str]:
        rows = {
            "kernels": ", ".join(f"{op}: {backend}" for op, backend in self.kernels.items()),
            "  fallbacks": " ".join(self.fallbacks) or "none",
        }
        if self.compiled:
            first = "".join(f", such as {copy}" for copy in self.weight_copies[:1])
            rows["  weights copied"] = f"{len(self.weight_copies) or 'none'}{first}"
        sent = [f"{count} {name} ({_mb(self.collective_bytes[name])})" for name, count in self.collectives.items()]
        rows["collectives"] = ", ".join(sent) or "none"
        rows["decode step"] = f"at least {self.decode_floor_ms:.2f} ms (a bound from bandwidth, not a measurement)"
        if sent:
            rows["  communication"] = f"{self.communication_ms:.3f} ms of that"
        return rows | {"start it with": str(self.command)}


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def _mb(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
