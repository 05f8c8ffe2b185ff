"""A plan, as data and as text."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the compiler says of a model on a target. Nothing was run, and no figure here is a measurement."""

    target: str
    fits: bool
    mesh: dict[str, int]  # the sizes of `data`, `expert` and `tensor`
    kernels: dict[str, str]  # `attention` and `experts`, each `tpu`, `gpu` or `xla`
    memory_bytes_per_device: int
    weights_bytes_per_device: int
    decode_floor_ms: float  # a bound: the time to read, at nominal bandwidth, the weights that one token needs

    # A model whose weights do not fit is not compiled, and leaves these at zero.
    temp_bytes_per_device: int = 0  # in a decode step of one sequence
    prefill_temp_bytes_per_device: int = 0  # in the longest step
    cache_bytes_per_device: int = 0
    state_bytes_per_device: int = 0  # of recurrent layers: a state for each sequence, and for each snapshot
    max_num_seqs: int = 0
    snapshots: int = 0
    kv_cache_tokens: int = 0  # for each copy of the model
    max_model_len: int = 0
    full_length_sequences: int = 0  # of `max_model_len` tokens, that one copy's cache holds at once
    collectives: dict[str, int]  # how many of each in a decode step, up to the logits

    reason: str | None = None  # why it does not fit
    alternatives: tuple[str, ...] = ()  # flags with which it would

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = {
            "mesh": "dp={data} ep={expert} tp={tensor}".format(**self.mesh),
            "memory a device": _gb(self.memory_bytes_per_device),
            "  weights": _gb(self.weights_bytes_per_device),
        }
        if self.fits:
            decode, prefill = self.temp_bytes_per_device, self.prefill_temp_bytes_per_device
            rows["  cache"] = _gb(self.cache_bytes_per_device)
            if self.state_bytes_per_device:
                holders = f"{self.max_num_seqs:,} sequences and {self.snapshots:,} snapshots"
                rows["  states"] = f"{_gb(self.state_bytes_per_device)}, for {holders}"
            rows |= {
                "  temporaries": f"{decode / 1e6:.1f} MB in decode, {prefill / 1e6:.1f} MB in prefill",
                "cache": f"{self.kv_cache_tokens:,} tokens for each copy, up to {self.max_model_len:,} a sequence",
                "  at full length": f"{self.full_length_sequences:,} sequences at once",
                "kernels": ", ".join(f"{op}: {backend}" for op, backend in self.kernels.items()),
                "collectives": ", ".join(f"{count} {name}" for name, count in self.collectives.items()) or "none",
                "decode step": f"at least {self.decode_floor_ms:.2f} ms (a bound from bandwidth, not a measurement)",
            }
        else:
            rows |= {"why": str(self.reason), "would fit with": ", or ".join(self.alternatives) or "no known target"}
        verdict = f"{'Fits' if self.fits else 'Does not fit'} on {self.target}."
        return "\n".join([verdict, *(f"  {label:<17}{value}" for label, value in rows.items())])


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
